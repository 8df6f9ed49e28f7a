"""What every job returns."""

from abc import ABC, abstractmethod
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tracefit.analysis.document.markdown import to_markdown
from tracefit.analysis.document.model import Document
from tracefit.analysis.document.terminal import to_text

if TYPE_CHECKING:
    import polars as pl


class Result(ABC):
    """A job's answer, as data and as one document. Printed or shown in a notebook, it gives the document."""

    @abstractmethod
    def document(self) -> Document:
        """The answer in words, for any renderer."""

    def as_json(self) -> dict[str, Any]:
        """What the command prints with --json. By default, the fields of a dataclass."""
        return asdict(self)  # type: ignore[call-overload, no-any-return]

    @property
    def frames(self) -> dict[str, "pl.DataFrame"]:
        """Each list of rows in the JSON, as a Polars frame."""
        import polars as pl  # `--help` does without it

        return {
            name: pl.DataFrame(rows, infer_schema_length=None)
            for name, rows in self.as_json().items()
            if isinstance(rows, list) and rows and isinstance(rows[0], dict)
        }

    @property
    def exit_status(self) -> int:
        """1 if the job ran and its subject failed, as an invalid run does."""
        return 0

    def __str__(self) -> str:
        return to_text(self.document())

    def _repr_markdown_(self) -> str:
        return to_markdown(self.document(), whole=True)

"""How logs are read. The command line and the flows share this model."""

from datetime import datetime
from typing import Literal
from unicodedata import normalize

from pydantic import Field

from tracefit.replay.core.options import Options


class ReadOptions(Options):
    """Everything is optional: a flag is needed only where a file is ambiguous."""

    format: str | None = None
    """The log's format, if it is not to be detected. An unknown name lists them all."""
    map: list[str] = Field(default=[])
    """FIELD=COLUMN, repeatable, such as prompt_tokens=usage.input. An unknown field lists them all."""
    log_model: list[str] = Field(default=[])
    """Keep only the requests that the log has under this model's name. Repeatable."""
    model: list[str] = Field(default=[])
    """The same as --log-model."""
    tenant: list[str] = Field(default=[])
    """Keep only this tenant's requests. Repeatable."""
    since: str | None = None
    """Read only requests from this time on: a date and time, or an age such as 7d."""
    until: str | None = None
    """Read only requests before this time. With --replace, the trace keeps those outside the period."""
    query: str | None = None
    """For a postgresql:// URL: a SELECT with a row for each request. Default: LiteLLM's spend table."""
    selector: str | None = None
    """For a prometheus+http:// URL: which pods, such as 'namespace="prod"'. If it needs a token, set
    $PROMETHEUS_TOKEN."""
    hash_block_size: int | None = Field(None, gt=0, lt=2**24)
    """Prompt tokens that one of the log's prefix hashes covers: 1 to 16,777,215."""
    time_unit: Literal["s", "ms", "us", "ns", "excel"] | None = None
    """The unit of times that are plain numbers; excel is a spreadsheet's count of days."""
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    """How to read a date such as 03/02/2026."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark, where a number such as 1,500 could be read both ways."""
    timezone: str = "UTC"
    """The zone of times that state none, such as Europe/Paris."""
    sheet: str | None = None
    """The workbook's sheet, where several have different columns."""
    counts: Literal["own", "running"] | None = None
    """Whether a record's counts are its own or running totals, if that is not to be detected."""
    repeats: Literal["keep", "drop"] | None = None
    """Whether rows that repeat another's counts are separate requests or copies, if the log does not show."""
    chars_per_token: float | None = Field(None, ge=0.1, le=20)
    """Estimate tokens from lengths in characters: 0.1 to 20, and about 4 for English."""
    tokenizer: str | None = None
    """Count text with this tokenizer (a Hugging Face id or a tokenizer.json) where the log has no counts."""
    jitter: bool = False
    """Store arrivals spread within the tick of a coarse clock, so that SQL sees them as a run would."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Seed for the jitter: 0 to 2^63 - 1."""
    max_bad_share: float = Field(0.05, ge=0, le=1)
    """Fail, storing nothing, past this share of bad lines (0 to 1). Above 0, a single bad line passes."""

    @property
    def period(self) -> tuple[datetime | None, datetime | None]:
        """`since` and `until`, once the job has written them as dates."""
        since, until = (datetime.fromisoformat(each) if each else None for each in (self.since, self.until))
        return since, until

    @property
    def only(self) -> dict[str, list[str]]:
        """For each column that is filtered, the names that are kept."""
        wanted = {"model": self.log_model + self.model, "tenant": self.tenant}
        return {key: [normalize("NFC", name) for name in names] for key, names in wanted.items() if names}

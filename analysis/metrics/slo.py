"""The latency promise that runs are judged by. `metrics/attainment.py` applies it to requests."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self
from unicodedata import normalize

from pydantic import ConfigDict, Field, ValidationError, field_validator, model_validator

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.options import Options, explain
from tracefit.replay.core.text import read_toml

LIMITS = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "e2e_ms": "end-to-end time", "worst_gap_ms": "worst gap"}
_SERVER_LIMITS = (*LIMITS, "itl_ms")
DEFAULT_CLASS = "default"
_INT32 = 2**31 - 1


class Limits(Options):
    ttft_ms: float | None = Field(None, gt=0, le=1e9)
    """The longest time from arrival to the first token."""
    tpot_ms: float | None = Field(None, gt=0, le=1e9)
    """The longest mean time between a reply's tokens. A one-token reply is not judged on it."""
    e2e_ms: float | None = Field(None, gt=0, le=1e9)
    """The longest time from arrival to the last token."""
    worst_gap_ms: float | None = Field(None, gt=0, le=1e9)
    """The longest pause between two tokens of a reply."""

    @property
    def limits(self) -> dict[str, float]:
        """The limits that are set."""
        return {name: limit for name in LIMITS if (limit := getattr(self, name))}


class SloClass(Limits):
    """`[[slo.class]]`: requests with limits of their own. What it leaves out, it takes from `[slo]`."""

    name: str | None = Field(None, min_length=1, max_length=200)
    """What results call it. Default: its conditions."""
    tenant: tuple[str, ...] | None = Field(None, min_length=1)
    """The class takes only the requests of this tenant, or of this list of tenants."""
    min_prompt_tokens: int | None = Field(None, ge=0, le=_INT32)
    """The class takes only prompts of at least this length."""
    max_prompt_tokens: int | None = Field(None, gt=0, le=_INT32)
    """The class takes only prompts of at most this length."""
    attainment: float | None = Field(None, gt=0, le=1)
    """The share of its requests that must meet its limits."""
    priority: int | None = Field(None, ge=-_INT32, le=_INT32)
    """For vLLM's priority scheduling: lower goes first, and requests without one have 0."""

    @field_validator("tenant", mode="before")
    @classmethod
    def _one_or_more(cls, value: Any) -> Any:
        names = [value] if isinstance(value, str | int) else value
        if not isinstance(names, list):
            return names
        return [normalize("NFC", str(name)) if type(name) in (int, str) else name for name in names]

    @model_validator(mode="after")
    def _can_match(self) -> Self:
        if (self.min_prompt_tokens or 0) > (self.max_prompt_tokens or _INT32):
            raise ValueError("min_prompt_tokens is above max_prompt_tokens, so the class takes no request")
        return self

    @property
    def conditions(self) -> str:
        """The class in words, such as `tenant acme, prompts from 8,000 tokens`. Empty if it has none."""
        least, most = self.min_prompt_tokens, self.max_prompt_tokens
        lengths = " ".join(f"{word} {n:,}" for word, n in (("from", least), ("up to", most)) if n)
        words = (
            self.tenant and f"tenant {' or '.join(self.tenant)}",
            lengths and f"prompts {lengths} tokens",
        )
        return ", ".join(each for each in words if each)


class ServerLimits(Limits):
    """The limits on each request, and one on all the gaps between tokens together."""

    itl_ms: float | None = Field(None, gt=0, le=1e9)
    """The attainment's share of all gaps between tokens must be within this, as in vLLM's ITL histogram."""

    @property
    def all_limits(self) -> dict[str, float]:
        return self.limits | ({"itl_ms": self.itl_ms} if self.itl_ms else {})


class Slo(ServerLimits):
    """A request meets the SLO if it succeeds within every limit of its class.

    Each class must keep the attainment by itself, and so must the requests that no class takes: pooled, a
    small class could miss every time and not show.
    """

    model_config = ConfigDict(populate_by_name=True)

    attainment: float = Field(0.95, gt=0, le=1)
    """The share of requests, failed ones included, that must meet the limits; in each class by itself."""
    classes: tuple[SloClass, ...] = Field((), alias="class", max_length=100)
    """Classes of requests, each a [[slo.class]] table. A request is in the first that takes it."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not (self.itl_ms or any(each.limits for each in self.resolved)):
            raise ValueError("an SLO needs ttft_ms, tpot_ms or both, or itl_ms, e2e_ms or worst_gap_ms")
        if any(not each.conditions for each in self.classes[:-1]):
            raise ValueError("a class with no tenant or prompt length takes every request: put it last")
        names = [each.name for each in self.resolved]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two classes are called {twice!r}: rename one")
        return self

    @property
    def resolved(self) -> list[SloClass]:
        """The classes with their names, limits and attainment filled in. The last takes every request."""
        rest = [] if self.classes and not self.classes[-1].conditions else [SloClass()]
        return [
            each.model_copy(
                update=self.limits
                | each.limits
                | {
                    "name": each.name or each.conditions or DEFAULT_CLASS,
                    "attainment": each.attainment or self.attainment,
                }
            )
            for each in (*self.classes, *rest)
        ]

    def as_columns(self) -> dict[str, Any]:
        """The SLO as the columns in which runs and plans store it."""
        classes = [each.model_dump(mode="json") for each in self.resolved] if self.classes else None
        limits = {f"slo_{name}": getattr(self, name) for name in _SERVER_LIMITS}
        return limits | {"slo_target": self.attainment, "slo_classes": classes}

    @classmethod
    def from_columns(cls, row: Mapping[str, Any]) -> Self | None:
        if not row["slo_target"]:
            return None
        limits = {name: row[f"slo_{name}"] for name in _SERVER_LIMITS}
        return cls.model_validate(
            limits | {"attainment": row["slo_target"], "class": row["slo_classes"] or ()}
        )

    @property
    def digest_text(self) -> str:
        """Stored experiments were digested without the fields that came later, and must still resume."""
        first = f"ttft_ms={self.ttft_ms} tpot_ms={self.tpot_ms} attainment={self.attainment}"
        has_more = self.e2e_ms or self.worst_gap_ms or self.itl_ms or self.classes
        return str(self).replace(" itl_ms=None", "", 1) if has_more else first

    @property
    def words(self) -> str:
        """The SLO in words, such as `TTFT ≤ 500 ms and TPOT ≤ 50 ms for 95% of requests`."""
        parts = [
            " and ".join(f"{LIMITS[name]} ≤ {ms:,.10g} ms" for name, ms in each.limits.items())
            + f"{'' if each.limits else 'success'} for {100 * (each.attainment or 0):g}% of "
            + (f"class {each.name}" if self.classes else "requests")
            for each in self.resolved
            if each.limits or self.classes
        ]
        if self.itl_ms:
            parts.append(
                f"ITL ≤ {self.itl_ms:,.10g} ms for {100 * self.attainment:g}% of the gaps between tokens"
            )
        return "; ".join(parts)


class SloOptions(ServerLimits):
    """How a command is told the SLO."""

    model_config = ConfigDict(populate_by_name=True)

    slo_file: Path | None = Field(None, alias="slo")
    """A TOML file with the SLO, which may have classes by tenant and prompt length. Flags override it."""
    attainment: float = Field(0.95, gt=0, le=1)
    """The share of requests that must keep the limits."""

    @model_validator(mode="before")
    @classmethod
    def _attainment_defaults_to_the_files(cls, given: Any) -> Any:
        """Take the default from the file now, before Prefect fills in every other default."""
        file = isinstance(given, dict) and (given.get("slo") or given.get("slo_file"))
        table = _table(Path(file)) if isinstance(file, str | Path) else {}
        return {"attainment": table["attainment"]} | given if "attainment" in table else given

    def read_slo(self) -> Slo | None:
        if not (self.slo_file or self.all_limits):
            return None
        table = _table(self.slo_file) if self.slo_file else {}
        try:
            return Slo.model_validate(table | self.all_limits | {"attainment": self.attainment})
        except ValidationError as error:
            keys = ", ".join(name for name in SloClass.model_fields if name not in Slo.model_fields)
            raise InputError(
                f"{self.slo_file}: {explain(error)}. [slo] takes {', '.join(LIMITS)} and attainment; each "
                f"[[slo.class]] takes those and {keys}. Only [slo] takes itl_ms."
            ) from None


def _table(path: Path) -> dict[str, Any]:
    """The file's `[slo]`, as in an experiment file, or else the whole of it."""
    content = read_toml(path, "an SLO file")
    if not isinstance(table := content.get("slo"), dict):
        return content
    return {key: content[key] for key in (*_SERVER_LIMITS, "attainment", "class") if key in content} | table

"""The options of a run, and the durations, moments and shares in them, as people type them.

The command line, the experiment file and the Python API all use these models.
"""

import math
import re
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from typing import Literal, Self

from pydantic import Field, model_validator

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.options import Options

MAX_IN_FLIGHT = 1_000_000
MAX_SEED = 2**63 - 1
_WEEK_S = 604_800


class Selection(Options):
    """Which requests are run."""

    since: str | None = None
    """Keep requests from this time on: a date and time (UTC unless it has a zone), or an age such as 1d."""
    until: str | None = None
    """Keep requests before this time, written like since. Default: now, if since is an age."""
    window: str | None = None
    """busiest:10m for the ten minutes with the most token work, or START:LENGTH such as 30m:10m."""
    tenant: str | None = None
    """Keep this tenant's requests, or those of several, such as search,support."""
    log_model: str | None = None
    """Keep the requests that the log has under this model's name, or under several: a,b or '*'. Default: the
    name of the model that is served."""
    growth: float | None = Field(None, ge=0.001, le=1000)
    """This many times the users: sessions like the logged ones are added, at the logged pace."""
    fraction: str | float | None = None
    """A seeded share of whole sessions at their recorded times, such as 1/12 for one replica of twelve."""
    limit: int | None = Field(None, gt=0, le=10**12)
    """Keep only the first K of the chosen requests."""
    lead_in: str | None = None
    """Traffic before the window, such as 60s, that is sent to fill the server and is not measured."""
    prefix_reuse: float | None = Field(None, ge=0, lt=1)
    """The share of prompt tokens that repeat an earlier prefix, for a log that does not say."""
    seed: int = Field(0, ge=0, le=MAX_SEED)
    """Seed for the fraction, the growth and the prompts' token ids."""

    @property
    def grows(self) -> bool:
        """Whether growth changes the requests."""
        return self.growth not in (None, 1)


class Load(Options):
    """How the requests are offered.

    The default is their recorded timing.
    """

    speed: float = Field(1.0, ge=1e-6, le=1e9)
    """Compress the recorded timing by this factor."""
    concurrency: int | None = Field(None, gt=0, le=MAX_IN_FLIGHT)
    """A closed loop: keep this many requests in flight and ignore the recorded times."""
    max_in_flight: int | None = Field(None, gt=0, le=MAX_IN_FLIGHT)
    """With recorded timing, hold requests in the client beyond this many. The wait counts in TTFT."""
    gate: int | None = Field(None, gt=0, le=MAX_IN_FLIGHT)
    """Static batches: hold requests until this many wait, and until the previous batch has finished."""
    gate_timeout_s: float = Field(5.0, gt=0, le=_WEEK_S)
    """Release a batch that is not full once its oldest request has waited this long."""
    wait_for_turns: bool = False
    """A session's turn arrives when the previous reply has ended and the logged think time has passed."""
    too_long: Literal["refuse", "skip", "clip"] = "refuse"
    """What to do with requests that exceed the server's max_model_len."""

    @model_validator(mode="after")
    def _one_way_to_pace(self) -> Self:
        limits = [name for name in ("concurrency", "max_in_flight", "gate") if getattr(self, name)]
        if len(limits) > 1:
            raise ValueError(f"{' and '.join(limits)} each decide when a request is sent: keep one")
        if self.concurrency and (self.speed != 1 or self.wait_for_turns):
            raise ValueError(
                "a closed loop ignores recorded times: drop concurrency, or speed and wait_for_turns"
            )
        return self

    @property
    def label(self) -> str:
        """The `load` column of the store, such as `concurrency=8`."""
        if self.concurrency:
            return f"concurrency={self.concurrency}"
        words = [f"speed={self.speed:g}"]
        if self.max_in_flight:
            words.append(f"max_in_flight={self.max_in_flight}")
        if self.gate:
            words.append(f"gate={self.gate} gate_timeout_s={self.gate_timeout_s:g}")
        if self.wait_for_turns:
            words.append("wait_for_turns")
        return " ".join(words)


class ClientOptions(Options):
    """How the timed client works."""

    cache: Literal["cold", "warm", "disabled"] = "cold"
    """The prefix cache at the start. cold: no earlier prompt can match. warm: the prompts are sent once
    beforehand. disabled: the server must run without one."""
    processes: int = Field(1, ge=1, le=256)
    """Spread the load over this many processes, when one core cannot keep up."""
    stall_timeout_s: float = Field(300, gt=0, le=_WEEK_S)
    """Fail a request that gets no token for this long. It is long, because a queue may be."""


# Durations, moments and shares

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_PART = re.compile(r"(\d{1,12}(?:\.\d+)?|\.\d+)\s*(ms|min|[smhdw])\s*")


def parse_duration(text: str, option: str) -> float:
    """Seconds in `90s`, `10m` or `1h30m`. A bare number is seconds."""
    plain = text.strip().lower()
    if re.fullmatch(r"\d{1,12}(\.\d+)?", plain):
        return float(plain)
    if not plain or _PART.sub("", plain):
        raise InputError(f"{option}: {text!r} is not a duration. Write one such as 90s, 10m, 1h30m or 7d.")
    return sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(plain))


def _is_age(text: str) -> bool:
    return bool(text.strip()) and not _PART.sub("", text.strip().lower())


def parse_period(
    since: str | None, until: str | None, now: datetime
) -> tuple[datetime | None, datetime | None]:
    """The two ends of a period. A period such as the last day ends at `now`, as a backfill needs."""
    end = parse_moment(until, "until", now) if until else now if since and _is_age(since) else None
    return parse_moment(since, "since", now) if since else None, end


def parse_moment(text: str, option: str, now: datetime) -> datetime:
    """A date and time (UTC unless it has a zone), or an age counted back from `now`."""
    try:
        if _is_age(text):
            moment = now - timedelta(seconds=parse_duration(text, option))
        else:
            moment = datetime.fromisoformat(text.strip())
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise InputError(
            f"{option}: {text!r} is not a time. Write one such as 2026-03-02T10:00, or an age such as 1d."
        ) from None


def parse_share(value: str | float, option: str) -> float:
    """A share above 0 and at most 1, written `1/12`, `0.25` or `25%`."""
    text = str(value).strip()
    try:
        number = text.removesuffix("%")
        share = float(Fraction(number) if "/" in number else number) / (100 if text.endswith("%") else 1)
    except (ValueError, ArithmeticError):
        share = 0
    if not 0 < share <= 1:
        raise InputError(f"{option}: {text!r} is not a share above 0 and at most 1, such as 1/12 or 0.25.")
    return share


def duration_text(seconds: float) -> str:
    """A duration in the unit that a person would choose."""
    for unit in "dhm":
        if seconds >= 2 * _SECONDS[unit]:
            return f"{seconds / _SECONDS[unit]:.3g}{unit}"
    return f"{seconds:.3g}s"


MAX_REQUESTS = 20_000_000  # a synthetic trace is built in memory


def check_size(requests: float) -> None:
    """Refuse a synthetic trace that is empty or too large to build."""
    if not 1 <= requests <= MAX_REQUESTS:
        raise InputError(
            f"That makes {requests:,.0f} requests, and a synthetic trace has 1 to {MAX_REQUESTS:,}. "
            "Change the requests, the duration or the rate."
        )


def check_positive(**values: float | None) -> None:
    """Refuse an option that is given and is not a finite number above zero."""
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} must be a number above 0, not {value}.")

"""The Profile: the shape of a trace, with no name, id, date or hash in it, so that it can be shared."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, ValidationError, model_validator

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.options import Options, explain
from tracefit.replay.workload.arrays import Floats, Ints, stratified

Whole = Annotated[int, Field(ge=0, lt=2**31)]


def _ranks(count: int, steps: int) -> Ints:
    """Even steps, and ever finer ones towards the top, where a few values carry much of the mean."""
    even = np.arange(steps + 1) * (count - 1) // steps
    from_top, distance = [], 1
    while distance < min(count, 4 * count // steps):
        from_top.append(count - 1 - distance)
        distance += 1 + distance // 3
    return np.unique(np.concatenate([even, from_top]).astype(np.int64))


class Quantiles(Options):
    """A distribution of whole numbers, as its sorted sample at ranks set by `count` and `steps`."""

    count: int = Field(gt=0, lt=2**40)
    steps: int = Field(gt=0, le=4096)
    values: list[Whole]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.values) != len(_ranks(self.count, self.steps)) or self.values != sorted(self.values):
            raise ValueError("the values do not ascend, or their number does not match count and steps")
        return self

    @classmethod
    def of(cls, sample: NDArray[np.number], steps: int) -> "Quantiles":
        """The table of a sample that is not empty."""
        values = np.sort(sample)[_ranks(len(sample), steps)]
        return cls(
            count=len(sample), steps=steps, values=np.rint(values).clip(0, 2**31 - 1).astype(int).tolist()
        )

    def at(self, levels: Floats) -> Ints:
        """The values at these levels from 0 to 1."""
        ranks = np.floor(levels * self.count)
        return np.rint(np.interp(ranks, _ranks(self.count, self.steps), self.values)).astype(np.int64)

    def draw(self, count: int, rng: np.random.Generator) -> Ints:
        """A sample."""
        return self.at(stratified(count, rng))


PROFILE_VERSION = 2
PARTS = 10_000  # shares of a prompt are kept as whole numbers of these
_MAX_BYTES = 16 << 20


class PromptBin(Options):
    """The requests of one equal share of a segment's prompts, by length."""

    output: Quantiles
    reused: Quantiles | None = None
    """The share of the prompt that repeats an earlier one, in ten-thousandths."""


class Segment(Options):
    """The lengths of a run of consecutive requests."""

    prompt: Quantiles
    bins: list[PromptBin] = Field(min_length=1)


class Arrivals(Options):
    """The count of requests in each window of time that had any."""

    window_s: float = Field(ge=1e-6, le=1e9)
    steps: list[Whole] = Field(min_length=1)
    """From each such window to the next, in windows. The first is 0."""
    counts: list[Annotated[int, Field(gt=0, lt=2**31)]]
    idle: Whole | None = None
    """The windows after the last that had any."""

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        """An earlier release marked a coarse clock with `on_ticks`. Runs now spread its arrivals anyway."""
        return {k: v for k, v in stored.items() if k != "on_ticks"} if isinstance(stored, dict) else stored

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if len(self.steps) != len(self.counts):
            raise ValueError("steps and counts differ in length")
        return self

    @property
    def span_s(self) -> float:
        """The time from the start of the first window to the end of the last."""
        return (sum(self.steps) + 1 + (self.idle or 0)) * self.window_s

    @property
    def rate(self) -> float:
        """Mean requests a second."""
        return sum(self.counts) / self.span_s


class Prefixes(Options):
    """How prompts repeat each other."""

    reuse: float = Field(ge=0, le=1)
    """The share of prompt tokens that an unlimited cache would serve."""
    block_size: int = Field(gt=0, lt=2**24)
    distance: Quantiles | None = None
    """How many requests earlier a repeated prefix was last sent, which decides if a real cache has it."""


class Sessions(Options):
    """How requests follow each other in conversations."""

    share: float = Field(gt=0, le=1)
    """The share of requests that belong to a session."""
    turns: Quantiles
    gap_ms: Quantiles
    """From one turn's arrival to the next."""
    think_ms: Quantiles | None = None
    growing: float = Field(ge=0, le=1)
    """The share of later turns whose prompt is at least as long as the one before."""


class Conversations(Options):
    """Whole sessions like the logged ones. Each list has a number for each request, in order of arrival."""

    starts: Arrivals
    """When sessions began: all, and not only the sampled ones."""
    session: list[Whole] = Field(min_length=1)
    """Numbered from 0, in the order in which they began."""
    prompt: list[Whole]
    output: list[Whole]
    gap_ms: list[Whole]
    """From the arrival of the session's previous turn."""
    think_ms: list[Whole | None] | None = None
    repeats: list[Whole]
    """The leading tokens that an earlier request has too."""
    back: list[Whole]
    """How many requests earlier that one is. These two lists are the prefix tree."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        lists = (self.prompt, self.output, self.gap_ms, self.think_ms or self.back, self.repeats, self.back)
        if any(len(each) != len(self.session) for each in lists):
            raise ValueError("the lists differ in length")
        if max(self.session) >= len(self.session) or any(back > row for row, back in enumerate(self.back)):
            raise ValueError("a session or an earlier request does not exist")
        return self


class Profile(Options):
    """What `fit` learns and `synth` draws from."""

    profile_version: Literal[1, 2] = 1
    """2 if it has `conversations`."""
    segments: list[Segment] = Field(min_length=1)
    arrivals: Arrivals | None = None
    prefixes: Prefixes | None = None
    sessions: Sessions | None = None
    conversations: Conversations | None = None
    """Where it is set, traffic with times is drawn from it, and not from the tables above."""
    characters_per_token: float | None = Field(None, gt=0)
    """Set if the lengths were estimated from characters, at this ratio."""

    @property
    def requests(self) -> int:
        """How many requests were fitted."""
        return sum(segment.prompt.count for segment in self.segments)

    def to_json(self) -> str:
        """The text of a profile file."""
        return self.model_dump_json(exclude_none=True) + "\n"

    @classmethod
    def read(cls, path: Path) -> "Profile":
        """A profile file."""
        remedy = "Make one with `tracefit fit TRACE --out FILE`."
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path} is over {_MAX_BYTES >> 20} MB, so it is not a profile. {remedy}")
        try:
            content = json.loads(path.read_bytes())
            version = content["profile_version"]
        except (ValueError, RecursionError, KeyError, TypeError):
            raise InputError(f"{path} is not a profile. {remedy}") from None
        if version not in (1, PROFILE_VERSION):
            raise InputError(
                f"{path} is a profile of version {version!r}, and this tracefit reads versions "
                f"up to {PROFILE_VERSION}. Upgrade tracefit, or fit the trace again."
            )
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise InputError(f"{path} is a damaged profile ({explain(error)[:300]}). {remedy}") from None

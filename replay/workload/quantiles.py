"""The quantile table: a distribution of whole numbers, kept as some of its order statistics."""

from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from tracefit.replay.core.options import Options
from tracefit.replay.workload.hashes import Ints

Floats = NDArray[np.float64]
Whole = Annotated[int, Field(ge=0, lt=2**31)]


def _ranks(count: int, steps: int) -> Ints:
    """Even steps, and ever finer ones towards the top, where a few values carry much of the mean."""
    even = np.arange(steps + 1) * (count - 1) // steps
    from_top, distance = [], 1
    while distance < min(count, 4 * count // steps):
        from_top.append(count - 1 - distance)
        distance += 1 + distance // 3
    return np.unique(np.concatenate([even, from_top]).astype(np.int64))


def stratified(count: int, rng: np.random.Generator) -> Floats:
    """Uniform draws that cover 0 to 1 evenly, in random order, so that a small sample has the right mean."""
    return np.minimum((rng.permutation(count) + rng.random(count)) / max(count, 1), np.nextafter(1, 0))


class Quantiles(Options):
    """`values` are the sorted sample at ranks that follow from `count` and `steps`."""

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

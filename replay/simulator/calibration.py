"""A calibration: step-time coefficients, their held-out error, and what they were fitted on."""

from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveFloat

from tracefit.replay.core.options import Options
from tracefit.replay.deployment.models.model import Model
from tracefit.replay.simulator.coefficients import Coefficients


class Ranges(Options):
    """Measured ÷ predicted on held-out data: the ends of the range that should hold 80% of cases."""

    tpot: tuple[PositiveFloat, PositiveFloat]
    ttft: tuple[PositiveFloat, PositiveFloat]


class Tested(Options):
    """One model on one kind of GPU, and the conditions under which it was measured."""

    model: str
    gpu: str
    tensor_parallel: tuple[int, ...]
    weight_bits: tuple[float, ...]
    longest_prompt: int
    largest_batch: int
    shape: str | None = None
    """The model's, so that it is known under another name or path."""
    layer_kinds: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    """Such as expert parallelism."""

    def is_of(self, model: Model) -> bool:
        return self.shape == model.shape if self.shape else self.model == model.name


class CacheSize(Options):
    """How much more memory a real server gave its KV cache than the formula does, on each GPU."""

    model: str
    gpu: str
    tensor_parallel: int
    extra_bytes: float


class Calibration(Options):
    """The built-in fit, or one that `tracefit calibrate` wrote."""

    format: Literal[1, 2] = 2
    coefficients: Coefficients
    ranges: Ranges
    farther_ranges: tuple[Ranges, ...] = ()
    """Of the built-in fit: where either the GPU or a kind of layer was not seen, and where neither was."""
    tested: tuple[Tested, ...]
    cache_sizes: tuple[CacheSize, ...] = ()
    held_out: dict[str, float] = Field(default_factory=dict)
    """Median absolute error in percent, by metric."""
    measured: bool = True
    """False if it was fitted to simulated or emulated runs."""

    def write(self, path: Path) -> None:
        path.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")

    def covers(self, model: Model, gpu: str) -> bool:
        """Whether this model was measured on this GPU."""
        return any(tested.gpu == gpu and tested.is_of(model) for tested in self.tested)


@cache
def built_in() -> Calibration:
    """The fit to public measurements; `python -m benchmarks.fit_step_time` reproduces it."""
    return Calibration.model_validate_json(Path(__file__).with_name("coefficients.json").read_bytes())

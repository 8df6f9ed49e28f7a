"""The calibration file: step-time coefficients, their held-out error, and what they were fitted on."""

import json
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveFloat, ValidationError, ValidationInfo, field_validator

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.options import Options, explain
from tracefit.replay.deployment.models.model import Model
from tracefit.replay.simulator.coefficients import Coefficients, Format1Coefficients

FORMAT_VERSION = 2
_LARGEST_BYTES = 2**22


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

    @field_validator("coefficients")
    @classmethod
    def _of_its_format(cls, read: Coefficients, info: ValidationInfo) -> Coefficients:
        return Format1Coefficients(**read.model_dump()) if info.data.get("format") == 1 else read

    def write(self, path: Path) -> None:
        path.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")

    def covers(self, model: Model, gpu: str) -> bool:
        """Whether this model was measured on this GPU."""
        return any(tested.gpu == gpu and tested.is_of(model) for tested in self.tested)


@cache
def built_in() -> Calibration:
    """The fit to public measurements; `python -m benchmarks.fit_step_time` reproduces it."""
    return read_calibration(Path(__file__).with_name("coefficients.json"))


def read_calibration(path: Path) -> Calibration:
    """Read and check a calibration file."""
    remedy = "Write one with `tracefit calibrate`."
    try:
        with path.open("rb") as file:
            content = json.loads(file.read(_LARGEST_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read the calibration file {path}: {error}. {remedy}") from None
    found = content.get("format") if isinstance(content, dict) else None
    if isinstance(found, int) and found > FORMAT_VERSION:
        raise InputError(
            f"The calibration file {path} has format {found}, and this tracefit reads up to format "
            f"{FORMAT_VERSION}. Upgrade tracefit, or write it again with `tracefit calibrate`."
        )
    try:
        return Calibration.model_validate({"format": 1} | content if isinstance(content, dict) else content)
    except ValidationError as error:
        raise InputError(f"{path} is not a calibration file ({explain(error)}). {remedy}") from None

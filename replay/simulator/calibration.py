"""The calibration file: step-time coefficients, their held-out error, and what they were fitted on."""

from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveFloat, ValidationError

from tracefit.replay.errors import InputError
from tracefit.replay.simulator.step_time import Coefficients
from tracefit.replay.workload.options import Options, explain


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


class CacheSize(Options):
    """How much more memory a real server gave its KV cache than the formula does, on each GPU."""

    model: str
    gpu: str
    tensor_parallel: int
    extra_bytes: float


class Calibration(Options):
    """The built-in fit, or one that `tracefit calibrate` wrote."""

    format: Literal[1] = 1
    coefficients: Coefficients
    ranges: Ranges
    tested: tuple[Tested, ...]
    cache_sizes: tuple[CacheSize, ...] = ()
    held_out: dict[str, float] = Field(default_factory=dict)
    """Median absolute error in percent, by metric."""

    def covers(self, model: str, gpu: str) -> bool:
        """Whether this model was measured on this GPU."""
        return any((tested.model, tested.gpu) == (model, gpu) for tested in self.tested)


@cache
def built_in() -> Calibration:
    """The fit to public measurements; `python -m benchmarks.fit_step_time` reproduces it."""
    return read_calibration(Path(__file__).with_name("coefficients.json"))


def read_calibration(path: Path) -> Calibration:
    """Read and check a calibration file."""
    cure = "Write one with `tracefit calibrate`."
    try:
        return Calibration.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read the calibration file {path}: {error}. {cure}") from None
    except ValidationError as error:
        raise InputError(f"{path} is not a calibration file ({explain(error)}). {cure}") from None

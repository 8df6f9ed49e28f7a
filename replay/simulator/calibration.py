"""A calibration: step-time coefficients, their held-out error, and what they were fitted on."""

from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveFloat

from tracefit.replay.core.options import Options
from tracefit.replay.deployment.models.model import Model

RangeEnd = Literal["slow", "expected", "fast"]  # the ends and the middle of a prediction's range


class Coefficients(Options):
    """What neither data sheets nor operator timings tell. The built-in values are in coefficients.json."""

    bandwidth_efficiency: float = Field(ge=1e-5, le=1e3)
    """Scales the share of peak bandwidth that each operator reaches when it is timed alone."""
    flops_efficiency: float = Field(ge=1e-5, le=1e3)
    """Likewise for arithmetic."""
    flops_falloff: float = Field(gt=0, le=1)
    """Faster GPUs are harder to keep full: arithmetic efficiency goes as the peak to minus this power."""
    expert_slowdown: float = Field(ge=1e-3, le=1e3)
    """Scales the time that experts take for each token."""
    layer_us: float = Field(gt=0, le=1e6)
    """The small kernels of a layer, such as norms and position encoding."""
    all_reduce_us: float = Field(gt=0, le=1e6)
    """An all-reduce whose bytes need t on the link takes √(t × this × log2 of the GPUs) longer."""
    sequence_us: float = Field(gt=0, le=1e6)
    """The cost of each request in a step: sampling and bookkeeping."""
    front_end_ms: float = Field(gt=0, le=1e6)
    """The delay of the API server and the network, in and out together."""
    prompt_token_us: float = Field(default=1e-3, gt=0, le=1e4)
    """What each token of the prompt adds to that delay, to be sent and tokenized."""
    kv_read_factor: float = Field(default=1, ge=1e-4, le=1e4)
    """Scales the time to read the KV cache."""
    token_factor: float = Field(default=1, ge=1e-4, le=1e4)
    """Scales the passes over each token's hidden state."""
    launch_factor: float = Field(default=1, ge=1e-4, le=1e4)
    """Scales the fixed time that each operator takes when it is timed alone."""
    expert_evenness: float = Field(default=1, ge=1e-2, le=1e4)
    """The shape of the gamma distribution of the experts' popularity. The larger, the more even."""
    host_layer_us: float = Field(default=1, gt=0, le=1e6)
    """What the host takes to launch a layer without CUDA graphs."""
    piecewise_share: float = Field(default=0.5, gt=0, le=1)
    """What is left of that in a graphed step with a prefill, whose attention runs outside the graphs."""
    scheduling_us: float = Field(default=300, gt=0, le=1e6)
    """The host's work between steps, which async scheduling hides."""
    few_experts_power: float = Field(default=1e-9, gt=0, le=10)
    """Fewer experts are used more evenly: below 128, that shape goes as 128 ÷ their number to this power."""
    host_blackwell_factor: float = Field(default=1, ge=1e-2, le=1e2)
    """Scales the host's time for a layer on Blackwell, where vLLM launches attention through FlashInfer."""
    host_parallel_factor: float = Field(default=1, ge=1e-2, le=1e2)
    """Scales the host's time outside CUDA graphs for a layer that ends in an all-reduce."""
    scheduling_request_us: float = Field(default=1e-9, gt=0, le=1e6)
    """What each request of a step adds to the host's work between steps."""
    piecewise_decode_share: float = Field(default=1e-9, gt=0, le=1)
    """The share that is left in a step that only decodes, where vLLM has no full CUDA graph for it."""
    draft_pass_us: float = Field(default=1e-9, gt=0, le=1e6)
    """What the host adds to each pass of a drafter, and once more to verify the drafts."""
    rocm_slowdown: float = Field(default=1, ge=1e-2, le=1e2)
    """Scales the operators' times on AMD's GPUs, which have no timings of their own."""
    power_limit_slowdown: float = Field(default=1, ge=1e-2, le=1e2)
    """Scales the time of arithmetic on a GPU whose power limit keeps it from its peak clock."""

    def timed_as(self, operator: str) -> str:
        """The operator whose efficiency these coefficients were fitted with, in the place of this one."""
        return operator

    def cannot_price(self, features: tuple[str, ...]) -> tuple[str, ...]:
        """The features of a replica for which these coefficients have no prices."""
        return ()


class Ranges(Options):
    """Measured ÷ predicted on held-out data: the ends of the range that should hold 90% of cases."""

    tpot: tuple[PositiveFloat, PositiveFloat]
    ttft: tuple[PositiveFloat, PositiveFloat]

    def factors(self, end: "RangeEnd") -> tuple[float, float]:
        """What every step is scaled by at this end, as TPOT is, and what is left of TTFT's own factor."""
        if end == "expected":
            return 1.0, 1.0
        step = self.tpot[end == "slow"]
        return step, self.ttft[end == "slow"] / step

    @classmethod
    def around(cls, *ranges: "Ranges") -> "Ranges":
        """The narrowest that holds them all."""
        tpot, ttft = ([end for each in ranges for end in getattr(each, name)] for name in ("tpot", "ttft"))
        return cls(tpot=(min(tpot), max(tpot)), ttft=(min(ttft), max(ttft)))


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


class KnownMiss(Options):
    """Measurements of one model on one GPU that lie outside the usual range, and a range that holds them."""

    model: str
    shape: str
    gpu: str
    ranges: Ranges
    only_in: tuple[str, ...] = ()
    """Its vLLM versions, if weightier measurements of this model on this GPU do not share the miss."""


class CacheSize(Options):
    """How much more memory a real server gave its KV cache than the formula does, on each GPU."""

    model: str
    gpu: str
    tensor_parallel: int
    extra_bytes: float


class Calibration(Options):
    """The built-in fit, or one that `tracefit calibrate` wrote."""

    format: Literal[1, 2, 3] = 3
    coefficients: Coefficients
    ranges: Ranges
    farther_ranges: tuple[Ranges, ...] = ()
    """The built-in fit's ranges at a distance of 1 and of 2 from its evidence."""
    known_misses: tuple[KnownMiss, ...] = ()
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
    """The fit to public measurements; `python -m benchmarks.accuracy` reproduces it."""
    return Calibration.model_validate_json(Path(__file__).with_name("coefficients.json").read_bytes())

"""What a plan is asked. The command line and the flows take the same model."""

import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from tracefit.analysis.slo import Slo
from tracefit.replay.config.flags import normal_flags
from tracefit.replay.config.serve_line import ServeLine, read_line, without_secrets
from tracefit.replay.errors import InputError
from tracefit.replay.workload.options import Options, Selection

_PRICES = re.compile(r"\$?(\d{1,6}(?:\.\d*)?|\.\d+)\s*/\s*\$?(\d{1,6}(?:\.\d*)?|\.\d+)")
_FLEET = re.compile(
    r"\s*(\d{1,4})\s*[xX×]\s*(\S.*?):?(\s+(?:[-\\]|\w+=|\S*/|(?:vllm|export|env|uv|python[\d.]*)\s).*)?\s*",
    re.DOTALL,
)


def read_fleet(text: str) -> tuple[int, str, ServeLine]:
    """The replicas, the GPU and the serve line of --current."""
    if not (match := _FLEET.fullmatch(text)) or not int(match[1]):
        raise InputError('Write --current as REPLICASxGPU and its flags, such as "12xH100 -tp 4".')
    return int(match[1]), match[2].strip(), read_line(match[3] or "")


class PlanOptions(Options):
    """The SLO, the search and the what-ifs."""

    model: str | None = None
    """A built-in name such as llama-3.3-70b, a Hugging Face id, or a config.json."""
    serve: str | None = None
    """Your own "vllm serve MODEL ..." line, for the model and the flags. Each flag pins its value."""
    ttft_ms: float | None = Field(None, gt=0)
    """The SLO's limit on the time to the first token."""
    tpot_ms: float | None = Field(None, gt=0)
    """The SLO's limit on the mean time between a reply's tokens."""
    attainment: float = Field(0.95, gt=0, le=1)
    """The share of requests that must keep both limits."""
    gpu: tuple[str, ...] = ()
    """Search only these GPUs, such as H100,H200. Default: all that have a price of yours, else all."""
    gpu_file: Path | None = None
    """A TOML file with your own GPUs and prices."""
    prices: Literal["runpod"] | None = None
    """Take today's prices from this provider's catalogue. The GPU file overrides them."""
    calibration: tuple[Path, ...] = ()
    """A file from `tracefit calibrate`. Repeat it for several GPUs."""
    lower_precision: bool = False
    """Also try fp8 weights and an fp8 KV cache. Their effect on answers is not tested."""
    disaggregate: bool = False
    """Also try the leading setups with a pool of their own for prefill."""
    search_speculation: bool = False
    """Also try the leading setups with fewer drafted tokens than --speculative-config has, and with none."""
    max_replicas: int = Field(512, gt=0, le=4096)
    """Give up on a candidate that needs more."""
    too_long: Literal["refuse", "skip", "clip"] = "refuse"
    """What to do with requests that exceed max_model_len."""
    current: str | None = None
    """Today's fleet, as REPLICASxGPU and its flags or its whole serve line: "12xH100 -tp 4"."""
    growth: float = Field(1.0, ge=0.001, le=1000)
    """Plan for this many times the logged traffic."""
    spares: int = Field(0, ge=0, le=4096)
    """Pay for this many more replicas, so that the SLO holds while they are down."""
    hourly: bool = False
    """Size the best deployment for each hour of the trace, against a fixed fleet."""
    api_price: str | None = None
    """An API's $ per million input and output tokens, such as 0.60/2.40, for the break-even."""

    @field_validator("gpu")
    @classmethod
    def _commas_part_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name.strip() for text in names for name in text.split(","))

    # A question is a flow's parameter, which Prefect stores. So its lines lose their secrets at once, and
    # take in what their variables and --config files hold.
    @field_validator("serve")
    @classmethod
    def _as_it_is_printed(cls, text: str | None) -> str | None:
        return text and str(read_line(text))

    @field_validator("current")
    @classmethod
    def _fleet_as_it_is_printed(cls, text: str | None) -> str | None:
        return None if text is None else "{}x{} {}".format(*read_fleet(text))

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.ttft_ms is None and self.tpot_ms is None:
            raise ValueError("a plan needs an SLO: give --ttft-ms, --tpot-ms or both")
        if self.api_price is not None and not any(self.api_prices):
            raise ValueError("write api_price as INPUT/OUTPUT in $ per million tokens, such as 0.60/2.40")
        return self

    @property
    def slo(self) -> Slo:
        return Slo(ttft_ms=self.ttft_ms, tpot_ms=self.tpot_ms, attainment=self.attainment)

    @property
    def api_prices(self) -> tuple[float, float]:
        """$ per million input and output tokens."""
        match = _PRICES.fullmatch((self.api_price or "").strip())
        return (float(match[1]), float(match[2])) if match else (0.0, 0.0)


class Question(PlanOptions):
    """All that `tracefit plan` takes."""

    trace: str
    """A stored trace or a log file."""
    selection: Selection = Selection()
    """Which of its requests."""
    flags: dict[str, Any] = {}
    """vLLM's flags, named as in an experiment file. Each pins its value for every candidate."""

    @field_validator("flags")
    @classmethod
    def _keeps_no_secret(cls, flags: dict[str, Any]) -> dict[str, Any]:
        return dict(without_secrets(normal_flags(flags)))

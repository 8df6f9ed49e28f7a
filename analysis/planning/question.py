"""What a plan is asked. The command line and the flows take the same model."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from tracefit.analysis.jobs.job import Request
from tracefit.analysis.jobs.requests import HEADROOM
from tracefit.analysis.metrics.slo import Slo, SloOptions
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.options import Options
from tracefit.replay.deployment.flags import normal_flags
from tracefit.replay.deployment.harmless import harmless_flags
from tracefit.replay.deployment.serve_line import ServeLine, read_line
from tracefit.replay.workload.options import Selection

_PRICE = re.compile(r"\s*\$?(\d{1,6}(?:\.\d*)?|\.\d+)\s*")
_FLEET = re.compile(
    r"\s*(?:(\d{1,4})\s*[xX×]\s*)?(\S.*?):?"
    r"(\s+(?:[-\\]|\w+=|\S*/|(?:vllm|export|env|uv|python[\d.]*)\s).*)?\s*",
    re.DOTALL,
)


def read_fleet(text: str) -> tuple[int | None, str, ServeLine]:
    """The replicas, the GPU and the serve line of --current. The replicas may be left to the trace."""
    if not (match := _FLEET.fullmatch(text)) or (not int(match[1]) if match[1] else " " in match[2]):
        raise InputError('Write --current as REPLICASxGPU and its flags, such as "12xH100 -tp 4".')
    return int(match[1] or 0) or None, match[2].strip(), read_line(match[3] or "")


def fleet_text(replicas: int | None, gpu: str, line: ServeLine) -> str:
    """The reverse of `read_fleet`."""
    return f"{replicas}x{gpu} {line}" if replicas else f"{gpu} {line}"


class ApiPrices(NamedTuple):
    """$ per million tokens."""

    input: float
    output: float
    cached: float | None = None


class PlanOptions(SloOptions):
    """The SLO, the search and the what-ifs."""

    model: str | None = None
    """A built-in name such as llama-3.3-70b, a Hugging Face id, or a config.json."""
    serve: str | None = None
    """Your own "vllm serve MODEL ..." line, for the model and the flags. Each flag pins its value."""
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
    exhaustive: bool = False
    """Also size a grid of configs for every setup, each in full. It takes many times as long."""
    max_replicas: int = Field(512, gt=0, le=4096)
    """Give up on a candidate that needs more."""
    too_long: Literal["refuse", "skip", "clip"] = "refuse"
    """What to do with requests that exceed max_model_len."""
    current: str | None = None
    """Today's fleet, as REPLICASxGPU and its flags or its whole serve line: "12xH100 -tp 4". A trace
    from Prometheus knows the replicas, so "H100 -tp 4" is enough."""
    speed: float = Field(1.0, ge=0.001, le=1000)
    """Compress the log's time by this factor. For more users, whose pace stays as it is, use --growth."""
    spares: int = Field(0, ge=0, le=4096)
    """Pay for this many more replicas, so that the SLO holds while they are down."""
    headroom: float = Field(HEADROOM, ge=0, le=10)
    """The fleet also meets the SLO when the traffic comes this share faster."""
    hourly: bool = False
    """Price autoscaling of the best deployment, by the hour and by its load, against a fixed fleet."""
    cold_start_s: float = Field(300, ge=0, le=3600)
    """With --hourly: from ordering a replica, when billing starts, until it serves."""
    scale_lag_s: float = Field(60, ge=0, le=3600)
    """With --hourly: the autoscaler sees the load averaged over this long."""
    reserved_discount: float = Field(0.3, ge=0, lt=1)
    """With --hourly: the share of a GPU's price that reserving it saves, unless the GPU file says."""
    api_price: str | None = None
    """An API's $ per million input, output and cached tokens, such as 0.60/2.40 or 0.60/2.40/0.06."""

    @field_validator("gpu", mode="before")
    @classmethod
    def _commas_part_names(cls, names: str | Iterable[object]) -> tuple[str, ...]:
        text = names if isinstance(names, str) else ",".join(map(str, names))
        return tuple(name.strip() for name in text.split(",")) if text else ()

    # A question is a flow's parameter, which Prefect stores. So its lines lose their secrets at once, and
    # take in their --config files and the variables that the simulator needs.
    @field_validator("serve")
    @classmethod
    def _as_it_is_printed(cls, text: str | None) -> str | None:
        return text and str(read_line(text))

    @field_validator("current")
    @classmethod
    def _fleet_as_it_is_printed(cls, text: str | None) -> str | None:
        return None if text is None else fleet_text(*read_fleet(text))

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.needs_limits and not (self.all_limits or self.slo_file):
            raise ValueError("a plan needs an SLO: give --ttft-ms, --tpot-ms or --itl-ms, or --slo FILE.toml")
        prices = self.api_prices
        if self.api_price is not None and not (prices and (prices.input or prices.output)):
            raise ValueError(
                "write api_price as INPUT/OUTPUT or INPUT/OUTPUT/CACHED in $ per million tokens, such as "
                "0.60/2.40/0.06"
            )
        if prices and (prices.cached or 0) > prices.input:
            raise ValueError(
                "api_price is INPUT/OUTPUT/CACHED, and cached tokens cannot cost more than input"
            )
        return self

    @property
    def needs_limits(self) -> bool:
        """Whether the SLO has no other source than these options."""
        return True

    @property
    def slo(self) -> Slo:
        slo = self.read_slo()
        assert slo
        return slo

    @property
    def api_prices(self) -> ApiPrices | None:
        parts = (self.api_price or "").split("/")
        prices = [float(match[1]) for part in parts if (match := _PRICE.fullmatch(part))]
        return ApiPrices(*prices) if len(prices) == len(parts) and len(parts) in (2, 3) else None


class Question(PlanOptions):
    """What a plan is asked, apart from how it is checked."""

    trace: str
    """A stored trace or a log file."""
    selection: Selection = Selection()
    """Which of its requests."""
    growth: float = Field(1.0, ge=0.001, le=1000)
    """Plan for this many times the users. The same as the selection's growth."""
    flags: dict[str, Any] = {}
    """vLLM's flags, named as in an experiment file. Each pins its value for every candidate."""

    @model_validator(mode="after")
    def _grows_once(self) -> Self:
        if self.selection.grows and self.growth not in (1, self.selection.growth):
            raise ValueError("growth and selection.growth differ: give one of them")
        return self

    @property
    def users(self) -> float:
        """How many times the logged ones."""
        return (self.selection.growth or 1) if self.growth == 1 else self.growth

    @field_validator("flags")
    @classmethod
    def _keeps_no_secret(cls, flags: dict[str, Any]) -> dict[str, Any]:
        return harmless_flags(normal_flags(flags))


class Checking(Options):
    """Checking the plan on real servers."""

    verify: bool = False
    """Write an experiment file for each finalist, with the requests of its busiest replica."""
    loop: bool = False
    """Also run those files, calibrate on what they measure, and plan again. Needs --server."""
    server: Path | None = None
    """A TOML file whose [server], [protocol] and [budget] say where finalists run. Default: on RunPod."""
    finalists: int = Field(3, ge=1, le=100)
    """How many of the leading setups are verified."""
    out: Path | None = None
    """The folder for experiment and calibration files. Default: plans/ in the store."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.loop and not self.server:
            raise InputError(
                "The loop starts servers and may spend money. Say where, with --server FILE.toml."
            )
        if (self.server or self.out) and not (self.verify or self.loop):
            raise InputError("--server and --out belong to --verify or --loop. Add one, or drop them.")
        return self


class PlanRequest(Question, Request):
    models: Path | None = None
    """A TOML file with a table for each logged model, to plan them all on one stock of GPUs."""
    checking: Checking = Checking()

    @property
    def needs_limits(self) -> bool:
        return not self.models

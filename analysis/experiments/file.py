"""The experiment file. docs/experiments.md shows it in use."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from tracefit.analysis.comparison.metrics import METRICS
from tracefit.analysis.slo import Slo
from tracefit.replay.errors import InputError
from tracefit.replay.servers.engines import Api, EngineName
from tracefit.replay.workload.options import ClientOptions, Load, Options, Selection, explain

_LARGEST_BYTES = 1 << 20
SECRET_NAME = re.compile(r"(env:)?[A-Z_][A-Z0-9_]*|env:[A-Za-z_]\w*|prefect:[a-z0-9-]+")


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


OneOrMore = BeforeValidator(_listed)


class WorkloadSection(Selection):
    """`[workload]`: the LOAD options. A list of speeds, concurrencies or gates makes a cell of each."""

    trace: str | None = None
    """A log file, relative to the experiment file, or a stored trace."""
    shapes: Annotated[list[str], OneOrMore] = []
    """Workloads of forced lengths, such as "chat" or "8000/1000". Each is run and reported by itself."""
    spread: float = Field(0.2, ge=0, lt=1)
    """A shape's lengths vary by this share either way, so that its requests do not move in lockstep."""
    requests: int | None = Field(None, gt=0)
    """Requests of each shape. Default: five for each slot of a closed loop, else 200."""
    rate: float | None = Field(None, gt=0)
    """Requests a second for shapes that run with timing."""
    arrivals: str = "poisson"
    """Their arrivals: poisson, constant or gamma:CV."""
    overlay_only: bool = False
    """With shapes and a trace: lay the trace's share over each shape, and do not replay it."""
    speed: Annotated[list[float], OneOrMore, Field(min_length=1)] = [1.0]
    """Compress the recorded timing by this factor."""
    concurrency: Annotated[list[PositiveInt], OneOrMore] = []
    """A closed loop with this many requests in flight."""
    gate: Annotated[list[int], OneOrMore] = []
    """Static batches of this size; 0 stands for continuous batching."""
    gate_timeout_s: float = Load.model_fields["gate_timeout_s"]  # type: ignore[assignment]
    max_in_flight: int | None = Load.model_fields["max_in_flight"]  # type: ignore[assignment]
    wait_for_turns: bool = Load.model_fields["wait_for_turns"]  # type: ignore[assignment]
    too_long: Literal["refuse", "skip", "clip"] = Load.model_fields["too_long"]  # type: ignore[assignment]

    @field_validator("since", "until", mode="before")
    @classmethod
    def _toml_time_as_text(cls, value: Any) -> Any:
        return value.isoformat() if hasattr(value, "isoformat") else value

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not (self.trace or self.shapes):
            raise ValueError('name a trace, as in trace = "logs/prod.csv", or shapes')
        if self.shapes and not (self.concurrency or self.rate):
            raise ValueError("shapes have no recorded times: give a concurrency or a rate")
        try:
            self.loads()
        except ValidationError as error:
            raise ValueError(explain(error)) from None
        return self

    def selection(self) -> Selection:
        return Selection(**self.model_dump(include=set(Selection.model_fields)))

    def loads(self) -> list[Load]:
        same = self.model_dump(include={"gate_timeout_s", "max_in_flight", "wait_for_turns", "too_long"})
        loads = (
            Load(speed=speed, concurrency=concurrency or None, gate=gate or None, **same)
            for speed in self.speed
            for concurrency in self.concurrency or [0]
            for gate in self.gate or [0]
        )
        return list(dict.fromkeys(loads))


class ConfigKeys(Options):
    """Keys of `[server]` that a config may set for itself. A config's other keys are the engine's flags."""

    model: str | None = None
    """A Hugging Face id or a path. With a URL it may be left out."""
    revision: str | None = None
    """The model's commit. Pin it, or a new upload may change the model between positions."""
    engine: EngineName = "vllm"
    """vllm, transformers or llama.cpp: it sets the default command and how lengths are forced."""
    command: list[str] | None = Field(None, min_length=1)
    """What starts the engine; the model, the address and the flags follow. Default: the engine's own."""
    api: Api | None = None
    """completions or chat. Chat needs the tokenizer extra."""
    force: dict[str, Any] | None = None
    """Request fields that keep the model from ending early, in place of the engine's own."""
    tokenizer: str | None = None
    """A Hugging Face id or tokenizer.json, for an engine that takes only text. Default: the model's."""
    env: dict[str, str] = {}
    """Environment variables for the server. Not for secrets."""
    gpu: str | None = None
    """The kind of GPU, such as H100-SXM."""
    gpu_count: int | None = Field(None, gt=0)
    """How many GPUs the server has. On ssh and runpod, vLLM's tensor_parallel_size follows it unless set."""
    gpu_fallbacks: list[str] = []
    """For kind = "runpod": the kinds of GPU to take, in order, when gpu cannot be had."""
    price_per_hour: float | None = Field(None, gt=0)
    """$ an hour for the whole server. A rented machine's real price replaces it."""
    host: str | None = Field(None, pattern=r"^(ssh://)?([\w.+][\w.+-]*@)?[\w.:\[][\w.:%\[\]-]*$")
    """For kind = "ssh": a name from your ssh config, user@host, or ssh://user@host:port."""
    image: str | None = Field(None, pattern=r"^\w[\w./:@-]*$")
    """A container image. With ssh, the engine then runs in Docker. Default on runpod: vLLM's own, 0.35.0."""
    url: str | None = None
    """For kind = "url": the server's base URL."""
    switch_command: str | Annotated[list[str], Field(min_length=1)] | None = None
    """For kind = "url": brings up a config and returns. {config} and {flags} are filled in."""


class ServerSection(ConfigKeys):
    """`[server]`: where the configs run."""

    kind: Literal["url", "local", "ssh", "runpod", "emulator", "simulator"]
    """url, local, ssh, runpod, emulator or simulator."""
    flags: dict[str, Any] = {}
    """Flags for every config."""
    api_key: str | None = None
    """The name of the server's API key: an environment variable, or prefect:BLOCK for a Secret block."""
    hf_token: str | None = None
    """The name of a Hugging Face token for a gated model, written like api_key."""
    startup_timeout: float = Field(900, gt=0)
    """Seconds to wait for a server. A large model takes minutes to download and load."""
    ssh_config: str | None = None
    """For ssh and runpod: a config file for ssh, in place of your own."""
    python: str = "python3"
    """For ssh and runpod: the Python 3.10 or later on the machine that runs the load generator."""
    provider_key: str | None = None
    """For runpod: the name of the account's API key, written like api_key. Default: RUNPOD_API_KEY."""
    share_provider_key: bool = False
    """For runpod: give the machine that key, so that it can surely delete itself at its deadline."""
    disk_gb: int = Field(100, gt=0)
    """For runpod: the disk, which must hold the model. 70B parameters at 16 bits need 200."""
    boot_timeout: float = Field(900, gt=0)
    """For runpod: seconds after which a machine that has not come up is deleted."""
    min_cuda_version: str | None = Field(None, pattern=r"^\d+\.\d+$")
    """For runpod: the oldest CUDA, such as "12.9", that the machine's driver may have."""
    calibration: str | None = None
    """For the simulator and the emulator: a file from `tracefit calibrate`."""
    gpu_file: str | None = None
    """For the simulator and the emulator: your own GPUs and prices."""

    @field_validator("api_key", "hf_token", "provider_key")
    @classmethod
    def _is_only_a_name(cls, value: str | None) -> str | None:
        if value is not None and not SECRET_NAME.fullmatch(value):
            raise ValueError(
                'write the name of the secret, never its value: "MY_VARIABLE" or "prefect:my-block"'
            )
        return value


class ProtocolSection(ClientOptions):
    """`[protocol]`: how the configs are measured."""

    rounds: int = Field(3, ge=1, le=100)
    """How often each config runs. Three rounds find a 5% change at 1% noise 19 times in 20."""
    warmup: int = Field(3, ge=0, le=10_000)
    """Unmeasured requests after each start."""
    blocks: int = Field(1, ge=1, le=100)
    """Split the requests of a position into this many runs. The position stays one observation."""
    metric: str | None = None
    """The metric that decides. Default: output_tok_s in a closed loop, cost at capacity, else ttft_p95_ms."""
    capacity: bool = False
    """Search for the highest speed-up that meets the SLO, and compare the cost there."""
    capacity_tolerance: float = Field(0.05, ge=0.005, le=1)
    """The search ends when it knows the speed-up within this share. Halving it costs one more probe."""

    @field_validator("metric")
    @classmethod
    def _gets_a_verdict(cls, value: str | None) -> str | None:
        if value is not None and value not in METRICS:
            raise ValueError(f"counts and shares get no verdict; choose one of {', '.join(METRICS)}")
        return value


class BudgetSection(Options):
    """`[budget]`."""

    max_usd: float = Field(gt=0)
    """The most that one execution may cost, over all of its resumes. Renting needs it."""


class ExperimentFile(Options):
    name: str = Field(min_length=1, max_length=200)
    """The `experiment` column of the store. Default: the file's name."""
    workload: WorkloadSection
    server: ServerSection
    configs: dict[str, dict[str, Any]] = {}
    """Flags by config. The first is the baseline."""
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """Values by flag: every combination becomes a config, for each of `configs` if there are any."""
    protocol: ProtocolSection = ProtocolSection()
    slo: Slo | None = None
    budget: BudgetSection | None = None


def read_experiment(path: Path) -> ExperimentFile:
    """The file, checked. A key that is not known is an error that suggests the nearest one."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_BYTES + 1)
        if len(data) > _LARGEST_BYTES:
            raise InputError(f"{path} is over 1 MiB, so it is no experiment file.")
        content = tomllib.loads(
            data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        )
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Give the path of an experiment file."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.") from None
    try:
        return ExperimentFile.model_validate({"name": path.stem} | content)
    except ValidationError as error:
        unknown = [
            _unknown_key(problem["loc"]) for problem in error.errors() if problem["type"] == "extra_forbidden"
        ]
        raise InputError(f"{path}: {' '.join(unknown) or explain(error)}") from None


def sections() -> dict[str, type[BaseModel]]:
    """The model of each table of the file."""
    return {
        name: model
        for name, field in ExperimentFile.model_fields.items()
        for model in (field.annotation, *get_args(field.annotation))
        if isinstance(model, type) and issubclass(model, BaseModel)
    }


def _unknown_key(location: tuple[int | str, ...]) -> str:
    *section, key = map(str, location)
    known = list(sections().get(".".join(section), ExperimentFile).model_fields)
    unknown = f"unknown key {key}" + (f" under [{'.'.join(section)}]" if section else "")
    if home := next((name for name, model in sections().items() if key in model.model_fields), None):
        return f"{unknown}. It belongs under [{home}]."
    if nearest := difflib.get_close_matches(key, known, n=1, cutoff=0.5):
        return f"{unknown}. Did you mean {nearest[0]}?"
    return f"{unknown}. The keys are {', '.join(known)}."

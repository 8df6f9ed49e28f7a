"""The experiment file. docs/experiments.md shows it in use."""

import difflib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    Field,
    PositiveInt,
    ValidationError,
    create_model,
    field_validator,
    model_validator,
)

from tracefit.analysis.comparison.estimates import METRICS
from tracefit.analysis.metrics.slo import Slo, SloClass
from tracefit.replay.backends import backends
from tracefit.replay.backends.backend import OneOrMore, ServerKeys
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.options import Options, explain
from tracefit.replay.core.text import read_toml
from tracefit.replay.workload.options import ClientOptions, Load, Selection


class WorkloadSection(Selection):
    """`[workload]`: the LOAD options. A list of speeds, concurrencies or gates makes a cell of each."""

    trace: str | None = None
    """A log file, relative to the experiment file, or a stored trace."""
    prompts: str | None = None
    """A text or JSON Lines file to cut the prompts from, instead of random tokens. It is never stored."""
    shapes: Annotated[list[str], OneOrMore] = []
    """Workloads of forced lengths, such as "chat" or "8000/1000". Each is run and reported by itself."""
    spread: float = Field(0.2, ge=0, lt=1)
    """A shape's lengths vary by this share either way, so that its requests do not move in lockstep."""
    requests: int | None = Field(None, gt=0, le=10_000_000)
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


if TYPE_CHECKING:
    ServerSection = ServerKeys
else:
    _keys = {n: (f.annotation, f) for each in backends().values() for n, f in each.Keys.model_fields.items()}
    _keys["kind"] = (
        Literal[tuple(backends())],
        Field(description=ServerKeys.model_fields["kind"].description),
    )
    ServerSection = create_model(
        "ServerSection", __base__=ServerKeys, __doc__="`[server]`, with every backend's keys.", **_keys
    )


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

    max_usd: float = Field(gt=0, le=1e9)
    """The most that one execution may cost, over all of its resumes. Renting needs it."""


class ExperimentFile(Options):
    name: str = Field(min_length=1, max_length=200)
    """The `experiment` column of the store. Default: the file's name."""
    workload: WorkloadSection
    server: ServerSection
    server_file: str | None = None
    """A file whose [server] has further keys. `plan --verify` uses it for those that may hold a secret."""
    configs: dict[str, dict[str, Any]] = {}
    """Flags by config. The first is the baseline."""
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """Values by flag: every combination becomes a config, for each of `configs` if there are any."""
    protocol: ProtocolSection = ProtocolSection()
    slo: Slo | None = None
    budget: BudgetSection | None = None


def read_experiment(path: Path) -> ExperimentFile:
    """The file, checked. A key that is not known is an error that suggests the nearest one."""
    content = read_toml(path, "an experiment file")
    if isinstance(content.get("server_file"), str) and isinstance(content.get("server"), dict):
        content["server"] = (
            read_server_file(path.parent / content["server_file"])["server"] | content["server"]
        )
    try:
        return ExperimentFile.model_validate({"name": path.stem} | content)
    except ValidationError as error:
        unknown = [
            _unknown_key(problem["loc"]) for problem in error.errors() if problem["type"] == "extra_forbidden"
        ]
        raise InputError(f"{path}: {' '.join(unknown) or explain(error)}") from None


def read_server_file(path: Path) -> dict[str, dict[str, Any]]:
    """A file's `[server]`, `[protocol]` and `[budget]`, with full paths, for use in another folder."""
    content = read_toml(path, "a TOML file with an experiment's [server] table")
    tables = {name: table for name, table in content.items() if name in ("server", "protocol", "budget")}
    if "server" not in tables or not all(isinstance(table, dict) for table in tables.values()):
        raise InputError(f"{path} has no [server] table. Write one as in an experiment file.")
    server, folder = tables["server"], path.absolute().parent
    for key in ("calibration", "gpu_file", "ssh_config"):
        if key in server:
            server[key] = str(folder / Path(str(server[key])).expanduser())
    for command in (server.get(key) for key in ("command", "exec", "provision", "release", "list_machines")):
        if isinstance(command, list) and command and "/" in str(command[0]):
            command[0] = str(folder / command[0])
    return tables


def sections() -> dict[str, type[BaseModel]]:
    """The model of each table of the file."""
    return {
        name: model
        for name, field in ExperimentFile.model_fields.items()
        for model in (field.annotation, *get_args(field.annotation))
        if isinstance(model, type) and issubclass(model, BaseModel)
    } | {"slo.class": SloClass}


def _unknown_key(location: tuple[int | str, ...]) -> str:
    *section, key = (part for part in location if isinstance(part, str))
    fields = sections().get(".".join(section), ExperimentFile).model_fields
    known = [field.alias or name for name, field in fields.items()]
    unknown = f"unknown key {key}" + (f" under [{'.'.join(section)}]" if section else "")
    if home := next((name for name, model in sections().items() if key in model.model_fields), None):
        return f"{unknown}. It belongs under [{home}]."
    if nearest := difflib.get_close_matches(key, known, n=1, cutoff=0.5):
        return f"{unknown}. Did you mean {nearest[0]}?"
    return f"{unknown}. The keys are {', '.join(known)}."

"""The keys of `[server]`, and the protocol behind which every kind of server hides."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, Literal, Protocol, TypeVar, cast

from pydantic import AfterValidator, BeforeValidator, Field

from tracefit.replay.core.errors import Check, InputError, attempt
from tracefit.replay.core.options import Options
from tracefit.replay.core.prices import usd
from tracefit.replay.deployment.flags import ParallelConfig
from tracefit.replay.deployment.gpus import built_in_name
from tracefit.replay.rental.leases import Allowance, Ledger, over_budget
from tracefit.replay.runs import diagnostics
from tracefit.replay.servers.config import Api, Config, EngineName
from tracefit.replay.servers.endpoint import SECRET_NAME, Endpoint, ReadSecret
from tracefit.replay.servers.launch import MachineFault
from tracefit.replay.workload.options import ClientOptions, Load

if TYPE_CHECKING:
    from tracefit.replay.runs.run import Run
    from tracefit.replay.workload.workload import Workload

WEEK_S = 7 * 86_400
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
CommandKey = Annotated[str, Field(min_length=1)] | Annotated[list[str], Field(min_length=1)]
Serve = Callable[[Config], AbstractContextManager[Endpoint]]


def _only_a_name(value: str) -> str:
    if not SECRET_NAME.fullmatch(value):
        raise ValueError('write the name of the secret, never its value: "MY_VARIABLE" or "prefect:my-block"')
    return value


SecretName = Annotated[str, AfterValidator(_only_a_name)]


class ConfigKeys(Options):
    """The keys that a config may set for itself. A config's other keys are the engine's flags."""

    serve: str | None = None
    """Your own "vllm serve MODEL ..." line. Keys and flags beside it override it, and a config's line
    replaces that of [server]."""
    model: str | None = None
    """A Hugging Face id or a path. With a URL it may be left out."""
    revision: str | None = None
    """The model's commit. Pin it, or a new upload may change the model between positions."""
    engine: EngineName = "vllm"
    """vllm, transformers, llama.cpp, sglang or tensorrt-llm: it sets the default command and how lengths are
    forced."""
    command: CommandKey | None = None
    """What starts the engine; the model, the address and the flags follow. Default: the engine's own."""
    api: Api | None = None
    """completions or chat. Chat needs the tokenizer extra."""
    force: dict[str, Any] | None = None
    """Request fields that keep the model from ending early, instead of the engine's own."""
    tokenizer: str | None = None
    """A Hugging Face id or tokenizer.json, for prompts of text. Default: the model's."""
    env: dict[str, str] = {}
    """Environment variables for the server. "${NAME}" in a value is read from tracefit's own environment."""
    gpu: str | None = None
    """The kind of GPU, such as H100-SXM."""
    gpu_count: int | None = Field(None, gt=0, le=4096)
    """How many GPUs the server has. Except with url and local, tensor_parallel_size follows it unless a
    parallel size is set."""
    price_per_hour: float | None = Field(None, gt=0, le=1e6)
    """$ an hour for the whole server. A rented machine's real price replaces it."""


class ServerKeys(ConfigKeys):
    kind: str
    """The backend: url, local, ssh, exec, runpod, emulator or simulator."""
    flags: dict[str, Any] = {}
    """Flags for every config."""
    api_key: SecretName | None = None
    """The name of the server's API key: an environment variable, or prefect:BLOCK for a Secret block."""
    hf_token: SecretName | None = None
    """The name of a Hugging Face token for a gated model, written like api_key."""
    startup_timeout: float = Field(900, gt=0, le=WEEK_S)
    """Seconds to wait for a server. They start again whenever its download has grown."""


class BackendKeys(Options):
    """A backend's own keys. A file may hold another backend's too, so that it can be tried on that one."""

    per_config: ClassVar[tuple[str, ...]] = ()  # those that a config may set for itself
    exclusive: ClassVar[tuple[str, ...]] = ()  # those that another real backend refuses, since they mislead


S = TypeVar("S", bound=BackendKeys)


class Server(Protocol):
    """A config that is up. A live server and the simulator look the same from here."""

    @property
    def machine(self) -> str | None: ...
    @property
    def price_per_hour(self) -> float | None: ...
    @property
    def cache(self) -> str: ...

    def prepare(self, workload: "Workload", load: Load) -> "Workload":
        """The requests that the server will get. Those that it cannot take are refused before any load."""

    def warm_up(self, workload: "Workload", load: Load, count: int) -> None:
        """Send unmeasured requests, where that makes a difference."""

    def run(self, workload: "Workload", load: Load, folder: Path) -> "Run":
        """Drive a prepared workload. A live run keeps its journal in `folder`."""


@dataclass(frozen=True)
class Session:
    """A backend that has been acquired. `start` raises CannotStart if the fault is the config's."""

    start: Callable[[Config], AbstractContextManager[Server]]
    replace_machine: Callable[[MachineFault], bool] = lambda _: False  # whether `start` may be tried again


@dataclass(frozen=True)
class Booking:
    """What one execution asks of a backend."""

    experiment: str
    execution: int
    configs: Sequence[Config]
    starts: Sequence[tuple[Config, float]]  # those to come, in order, each with its likely seconds
    client: ClientOptions
    max_usd: float | None
    ledger: Ledger
    read_secret: ReadSecret
    spent_usd: float = 0.0  # by earlier attempts, on a machine that is not leased
    measured_on: Mapping[str, str] = field(default_factory=dict)  # the rented GPU of configs that have runs
    resumed: bool = False


class Backend(ABC, Generic[S]):
    """A kind of server. `folder` holds the experiment file, and is where its relative paths start."""

    Keys: ClassVar[type[BackendKeys]] = BackendKeys
    source: ClassVar[Literal["measured", "emulated", "simulated"]] = "measured"
    needs: ClassVar[tuple[str, ...]] = ("model",)  # the keys without which it cannot run
    runs_here: ClassVar[bool] = False  # so a model or a command may be a path beside the file
    fills_gpus: ClassVar[bool] = True  # tensor parallelism follows gpu_count
    states_prices: ClassVar[bool] = False  # otherwise only price_per_hour tells
    lacks_gpus: ClassVar[tuple[str, ...]] = ()  # built-in ones that it is known not to have

    def __init__(self, server: ServerKeys, folder: Path) -> None:
        self.server, self.folder, self.kind = server, folder, server.kind
        self.keys = cast(S, self.Keys(**server.model_dump(include=set(self.Keys.model_fields))))

    @property
    def rents(self) -> bool:
        return False

    def start_s(self, configs: Sequence[Config]) -> float:
        """The likely length of one start."""
        return 120.0

    def keys_of(self, config: Config) -> S:
        """The backend's keys, with what that config sets for itself."""
        return cast(S, config.backend_keys)

    def configure(self, config: Config) -> Config:
        """Complete one config, for example with the tensor parallel size that its GPUs imply."""
        if not self.fills_gpus or config.engine.name != "vllm":
            return config
        parallel = ParallelConfig.of(config.flags, config.gpu_count)
        if parallel == config.parallel:
            return config
        return replace(config, flags={**config.flags, "tensor_parallel_size": parallel.tensor})

    def check(self, configs: Sequence[Config], client: ClientOptions, max_usd: float | None) -> None:
        """Refuse what cannot work, whatever the traffic. It sends nothing and reads no key."""
        if self.rents and not max_usd:
            raise InputError("Renting needs a limit. Add [budget] with max_usd, the most that it may cost.")
        if max_usd and not self.states_prices and not all(config.price_per_hour for config in configs):
            raise InputError("[budget] cannot be kept without a price. Add price_per_hour under [server].")

    def check_this_machine(self, configs: Sequence[Config]) -> None:
        """Refuse at once if this machine cannot bring the configs up."""

    def running(self, config: Config) -> Endpoint | None:
        """The endpoint at which that config is served already, if there is one."""
        return None

    def secret_names(self) -> list[str]:
        """The names of the secrets that a run will read."""
        return []

    def preflight(self, booking: Booking, *, thorough: bool) -> Iterator[Check]:
        """What can be known for free. Without `thorough`, only what would stop the run at once."""
        return iter(())

    @abstractmethod
    def acquire(self, booking: Booking) -> AbstractContextManager[Session]:
        """Hold what the configs run on, with no other load of ours on it, and release it afterwards."""

    def for_a_plan(self, checkpoint_gb: float) -> dict[str, Any]:
        """The keys that a plan adds to `[server]` for a finalist of this size."""
        return {}

    def path(self, name: str | None) -> Path | None:
        return self.folder / Path(name).expanduser() if name else None


class LiveBackend(Backend[S]):
    """What the backends with a real HTTP server share: secrets, the budget, and the checked server."""

    loads_weights: ClassVar[bool] = True  # it starts a real engine

    @property
    def new_disk_gb(self) -> int | None:
        """The disk of a machine that has nothing on it but the image."""
        return None

    def secret_names(self) -> list[str]:
        return [name for name in (self.server.api_key, self.server.hf_token) if name]

    def secret_env(self, booking: Booking) -> dict[str, str]:
        """The secrets that a server gets in its environment."""
        names = {"VLLM_API_KEY": self.server.api_key, "HF_TOKEN": self.server.hf_token}
        return {variable: booking.read_secret(name) for variable, name in names.items() if name}

    def preflight(self, booking: Booking, *, thorough: bool) -> Iterator[Check]:
        from tracefit.replay.backends.preflight import check_configs

        def secret(name: str) -> str:
            booking.read_secret(name)
            return f"{name} is set."

        def token() -> str | None:
            return booking.read_secret(self.server.hf_token) if self.server.hf_token else None

        yield from (attempt("secret", partial(secret, name)) for name in self.secret_names())
        if thorough and self.loads_weights:
            yield from check_configs(
                [*{c.name: c for c, _ in booking.starts}.values()], token, self.new_disk_gb
            )
        if booking.max_usd and booking.starts and self.source == "measured":
            yield attempt("budget", partial(self.afford, booking))

    def afford(self, booking: Booking) -> str:
        """Refuse the starts if they are likely to cost too much."""
        assert booking.max_usd
        planned = sum(usd(config.price_per_hour or 0, seconds) for config, seconds in booking.starts)
        if booking.spent_usd + planned > booking.max_usd:
            raise over_budget(planned, booking.spent_usd, booking.max_usd)
        return f"About ${planned:,.2f}, of ${booking.max_usd - booking.spent_usd:,.2f}."

    def starter(self, booking: Booking, serve: Serve) -> Callable[[Config], AbstractContextManager[Server]]:
        """A session's `start`, from a function that brings a config up. It adds the checks and the budget."""
        # A lease has a meter of its own. Any other machine's time is priced while the experiment uses it.
        metered = self.source == "measured" and not self.rents
        allowance = Allowance(booking.max_usd, booking.spent_usd) if metered and booking.max_usd else None
        return partial(self._start, serve, booking, allowance)

    @contextmanager
    def _start(
        self, serve: Serve, booking: Booking, allowance: Allowance | None, config: Config
    ) -> Iterator[Server]:
        from tracefit.replay.servers.live import LiveServer

        if allowance:
            allowance.switch(config.price_per_hour or 0)
            allowance.check()
        with serve(config) as endpoint:

            def check() -> None:
                endpoint.check()
                if allowance:
                    allowance.check()

            # On another machine the driver's word counts: it may be a fallback, or not what the file says.
            found = endpoint.gpu if endpoint.transport else None
            seen = replace(
                config, model=config.model if self.source == "measured" else None, gpu=found or config.gpu
            )
            server = LiveServer(replace(endpoint, check=check), seen, booking.client)
            facts, warnings = server.checked.facts, server.checked.warnings
            if found and len({built_in_name(found), built_in_name(config.gpu)} - {None}) > 1:
                warnings.append(diagnostics.OTHER_GPU(found=found, wanted=config.gpu))
            revision = str(config.flags.get("revision") or facts.settings.get("revision"))
            pinned = Path(facts.weights).is_absolute() or re.fullmatch(r"[0-9a-f]{7,64}", revision)
            if not (pinned or facts.emulated):
                warnings.append(diagnostics.REVISION_UNPINNED())
            yield server

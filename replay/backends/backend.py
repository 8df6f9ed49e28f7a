"""The protocol behind which every kind of server hides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, Protocol, TypeVar, cast

from tracefit.replay.backends.settings import ServerKeys, Settings
from tracefit.replay.core.checks import Check
from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.flags import ParallelConfig
from tracefit.replay.rental.leases import Ledger
from tracefit.replay.rental.provider import Offer, Provider
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import Endpoint
from tracefit.replay.servers.startup import MachineFault
from tracefit.replay.workload.options import ClientOptions, Load

if TYPE_CHECKING:
    from tracefit.replay.runs.run import Run
    from tracefit.replay.workload.workload import Workload

S = TypeVar("S", bound=Settings)
ReadSecret = Callable[[str], str]


class Server(Protocol):
    """A config that is up. A live server and the simulator look the same from here."""

    @property
    def machine(self) -> str | None: ...
    @property
    def price_per_hour(self) -> float | None: ...
    @property
    def cache(self) -> str: ...

    def prepare(self, workload: "Workload", load: Load) -> "Workload":
        """The requests that it will get; or an error, before any load."""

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
    """`folder` holds the experiment file, and is where its relative paths start."""

    Settings: ClassVar[type[Settings]] = Settings
    source: ClassVar[Literal["measured", "emulated", "simulated"]] = "measured"
    needs: ClassVar[tuple[str, ...]] = ("model",)  # the keys without which it cannot run
    runs_here: ClassVar[bool] = False  # so a model or a command may be a path beside the file
    fills_gpus: ClassVar[bool] = True  # tensor parallelism follows gpu_count
    states_prices: ClassVar[bool] = False  # otherwise only price_per_hour tells
    lacks_gpus: ClassVar[tuple[str, ...]] = ()  # built-in ones that it is known not to have
    key_variable: ClassVar[str | None] = None  # where users keep the key of an account that rents

    def __init__(self, keys: ServerKeys, folder: Path) -> None:
        self.keys, self.folder, self.kind = keys, folder, keys.kind
        self.settings = cast(S, self.Settings(**keys.model_dump(include=set(self.Settings.model_fields))))

    @property
    def rents(self) -> bool:
        return False

    @property
    def boot_s(self) -> float:
        """The likely wait for each machine."""
        return 0.0

    def start_s(self, configs: Sequence[Config]) -> float:
        """The likely length of one start."""
        return 120.0

    def own(self, config: Config) -> S:
        """The settings as that config has them."""
        return cast(S, config.settings)

    def configure(self, config: Config) -> Config:
        """Complete one config."""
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
        """Where that config is served already, if it is."""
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

    @classmethod
    def account(cls, key: str) -> Provider:
        """For `reap`, where there is a `key_variable`."""
        raise NotImplementedError

    @classmethod
    def catalogue(cls, key: str) -> list[Offer]:
        """Today's price of one GPU of each type, where there is a `key_variable`."""
        raise NotImplementedError

    def for_a_plan(self, checkpoint_gb: float) -> dict[str, Any]:
        """The keys that a plan adds to `[server]` for a finalist of this size."""
        return {}

    def path(self, name: str | None) -> Path | None:
        return self.folder / Path(name).expanduser() if name else None

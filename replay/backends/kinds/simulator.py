"""The simulator, as if it were a server."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tracefit.replay.backends.backend import Backend, Booking, Server, Session
from tracefit.replay.backends.settings import Settings
from tracefit.replay.core.errors import InputError
from tracefit.replay.runs import diagnostics
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.startup import CannotStart
from tracefit.replay.simulator.fleet import Deployment, Fleet
from tracefit.replay.workload.options import ClientOptions, Load

if TYPE_CHECKING:
    from tracefit.replay.runs.run import Run
    from tracefit.replay.workload.workload import Workload


class SimulatorSettings(Settings):
    calibration: str | None = None
    """For the simulator and the emulator: a file from `tracefit calibrate`."""
    gpu_file: str | None = None
    """For the simulator and the emulator: your own GPUs and prices."""


def fleet_of(backend: Backend[SimulatorSettings], config: Config) -> Fleet:
    """A config as the simulator sees it, whether or not vLLM would start it."""
    if config.engine.name != "vllm":
        raise InputError(f'The simulator models only vLLM. Run {config.name} with kind = "local".')
    return Deployment.from_flags(
        config.model,
        config.gpu,
        {},
        calibration=backend.path(backend.settings.calibration),
        gpu_file=backend.path(backend.settings.gpu_file),
        check=False,
        serve=config.line,
    )


@dataclass(frozen=True)
class SimulatedServer:
    fleet: Fleet
    given_price_per_hour: float | None
    cache: str
    machine = None

    @property
    def price_per_hour(self) -> float | None:
        return self.given_price_per_hour or self.fleet.price_per_hour

    def prepare(self, workload: "Workload", load: Load) -> "Workload":
        return workload.prepare(load, self.fleet.replica.scheduler.max_model_len)

    def warm_up(self, workload: "Workload", load: Load, count: int) -> None:
        """A simulation has nothing to warm."""

    def run(self, workload: "Workload", load: Load, folder: Path) -> "Run":
        from tracefit.replay.simulator.simulate import simulate

        run, gpu = simulate(workload, load, self.fleet), self.fleet.replica.gpu
        if gpu and self.price_per_hour and not self.given_price_per_hour:
            run.info.warnings.append(
                diagnostics.PRICE_ASSUMED(price_per_hour=self.price_per_hour, source=gpu.price_source)
            )
        return run


class Simulator(Backend[SimulatorSettings]):
    Settings = SimulatorSettings
    source = "simulated"
    runs_here = True
    states_prices = True

    def start_s(self, configs: Sequence[Config]) -> float:
        return 0.0

    def check(self, configs: Sequence[Config], client: ClientOptions, max_usd: float | None) -> None:
        for config in configs:
            fleet_of(self, config).check_runnable()
        if client.cache == "warm":
            raise InputError(
                'The simulator starts with an empty cache. Use cache = "cold" with a lead_in, or the '
                "emulator."
            )

    def acquire(self, booking: Booking) -> AbstractContextManager[Session]:
        return nullcontext(Session(partial(self._start, booking)))

    @contextmanager
    def _start(self, booking: Booking, config: Config) -> Iterator[Server]:
        fleet = fleet_of(self, config)
        if refusal := fleet.refusal():
            raise CannotStart(f"{config.name} would not start. {refusal}")
        yield SimulatedServer(fleet, config.price_per_hour, booking.client.cache)


BACKEND = Simulator

"""The simulator as if it were a server, and the emulator, which runs it in real time behind vLLM's HTTP API.

Run as a module, this is the emulator's process.
"""

import asyncio
import gc
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tracefit.replay.backends.backend import (
    Backend,
    BackendKeys,
    Booking,
    LiveBackend,
    Server,
    Session,
)
from tracefit.replay.core.errors import InputError, TracefitError
from tracefit.replay.deployment.serve_line import read_line
from tracefit.replay.runs import diagnostics
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import Endpoint
from tracefit.replay.servers.launch import CannotStart, LocalHost, serve
from tracefit.replay.simulator.fleet import Deployment, Fleet
from tracefit.replay.workload.options import ClientOptions, Load

if TYPE_CHECKING:
    from tracefit.replay.runs.run import Run
    from tracefit.replay.workload.workload import Workload


class SimulatorKeys(BackendKeys):
    calibration: str | None = None
    """For the simulator and the emulator: a file from `tracefit calibrate`."""
    gpu_file: str | None = None
    """For the simulator and the emulator: your own GPUs and prices."""


def fleet_of(backend: Backend[SimulatorKeys], config: Config) -> Fleet:
    """A config as the simulator sees it, whether or not vLLM would start it."""
    if config.engine.name != "vllm":
        raise InputError(f'The simulator models only vLLM. Run {config.name} with kind = "local".')
    return Deployment.from_flags(
        config.model,
        config.gpu,
        {},
        calibration=backend.path(backend.keys.calibration),
        gpu_file=backend.path(backend.keys.gpu_file),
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


class SimulatorBackend(Backend[SimulatorKeys]):
    Keys = SimulatorKeys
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


class EmulatorBackend(LiveBackend[SimulatorKeys]):
    Keys = SimulatorKeys
    source = "emulated"
    runs_here = True
    states_prices = True
    loads_weights = False

    def start_s(self, configs: Sequence[Config]) -> float:
        return 3.0

    def check(self, configs: Sequence[Config], client: ClientOptions, max_usd: float | None) -> None:
        for config in configs:
            fleet = fleet_of(self, config)
            fleet.check_runnable()
            if fleet.replicas > 1:
                raise InputError(
                    f"The emulator is one server. Drop the replicas of {config.name}, or use the simulator."
                )

    def acquire(self, booking: Booking) -> AbstractContextManager[Session]:
        return nullcontext(Session(self.starter(booking, partial(self._serve, self.secret_env(booking)))))

    def _serve(self, secrets: dict[str, str], config: Config) -> AbstractContextManager[Endpoint]:
        files = (self.path(self.keys.calibration), self.path(self.keys.gpu_file))
        orders = json.dumps([str(config.line), config.gpu, *(file and str(file) for file in files)])
        engine = replace(config.engine, command=(sys.executable, "-P", "-m", __name__, orders), model_flag=())
        as_process = replace(config, flags={}, engine=engine)
        return serve(LocalHost(uses_gpus=False), as_process, self.kind, self.server.startup_timeout, secrets)


def _emulate(orders: str, model: str, port: int) -> None:
    from tracefit.replay.simulator.emulator import server

    text, gpu, *files = json.loads(orders)
    line, (calibration, gpu_file) = read_line(text), (file and Path(file) for file in files)
    fleet = Deployment.from_flags(
        model, gpu, line.flags, calibration=calibration, gpu_file=gpu_file, serve=line
    )
    names = line.flags.get("served_model_name") or fleet.replica.line.model or model
    name = str(names[0] if isinstance(names, list) else names)
    asyncio.run(server.serve(server.Emulator(fleet, name, os.environ.get("VLLM_API_KEY")), port, print))


if __name__ == "__main__":
    gc.set_threshold(100_000, 20, 100)  # a collection would delay the tokens that are due
    try:
        _emulate(sys.argv[1], sys.argv[2], int(sys.argv[-1]))
    except TracefitError as error:
        sys.exit(f"error: {error}")

"""The simulator in real time behind vLLM's HTTP API, as a process on this machine."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from tracefit.replay.backends.backend import Booking
from tracefit.replay.backends.kinds.simulator import SimulatorSettings, fleet_of
from tracefit.replay.backends.live import Launcher, LiveBackend
from tracefit.replay.core.errors import InputError
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.local import LocalServer
from tracefit.replay.workload.options import ClientOptions


class Emulator(LiveBackend[SimulatorSettings]):
    Settings = SimulatorSettings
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

    def launcher(self, booking: Booking) -> AbstractContextManager[Launcher]:
        server = LocalServer(self.kind, self.keys.startup_timeout, self.secret_env(booking), uses_gpus=False)
        return nullcontext(Launcher(lambda config: server.serve(self._as_command(config))))

    def _as_command(self, config: Config) -> Config:
        named = {
            "calibration": self.path(self.settings.calibration),
            "gpu-file": self.path(self.settings.gpu_file),
        }
        options = [f"--{name}={value}" for name, value in (named | {"gpu": config.gpu}).items() if value]
        command = (
            sys.executable,
            "-P",
            "-m",
            "tracefit.flows.cli",
            "emulate",
            f"--serve={config.line}",
            *options,
        )
        return replace(
            config, flags={}, engine=replace(config.engine, command=command, model_flag=("--model",))
        )


BACKEND = Emulator

"""An engine that tracefit starts and stops on this machine."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from tracefit.replay.backends.backend import BackendKeys, Booking, LiveBackend, Session
from tracefit.replay.core.errors import InputError
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.launch import LocalHost, serve
from tracefit.replay.servers.process import server_lock


class LocalBackend(LiveBackend[BackendKeys]):
    runs_here = True
    fills_gpus = False

    def check_this_machine(self, configs: Sequence[Config]) -> None:
        for config in configs:
            if not shutil.which(program := config.engine.command[0], path=config.env.get("PATH")):
                raise InputError(
                    f"There is no program {program}. Install it, or give its path in command under [server]."
                )

    @contextmanager
    def acquire(self, booking: Booking) -> Iterator[Session]:
        visible = ({**os.environ, **c.env}.get("CUDA_VISIBLE_DEVICES") or "0" for c in booking.configs)
        # Slurm numbers each job's GPUs from 0.
        job = f" of job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
        gpus = {f"GPU {index}{job}" for indexes in visible for index in indexes.split(",")}
        with server_lock(booking.ledger.lock_file, *(gpus if shutil.which("nvidia-smi") else ())):
            secrets, timeout_s = self.secret_env(booking), self.server.startup_timeout
            start = partial(serve, LocalHost(), startup_timeout_s=timeout_s, secret_env=secrets)
            yield Session(self.starter(booking, start))

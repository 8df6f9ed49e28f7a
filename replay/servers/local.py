"""Servers that tracefit starts and stops on this machine: vLLM, another engine, or the emulator."""

import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import Endpoint, bearer
from tracefit.replay.servers.process import free_port, guarded
from tracefit.replay.servers.remote.agent import downloaded
from tracefit.replay.servers.startup import Watch

GPU_IDENTITY_COMMAND = ["nvidia-smi", "--query-gpu=name,uuid", "--format=csv,noheader"]


def gpu_identity(listing: str) -> tuple[str | None, str | None]:
    """The GPUs' name and UUIDs, from the output of `GPU_IDENTITY_COMMAND`."""
    rows = [line.rsplit(", ", 1) for line in listing.splitlines() if ", " in line]
    return " + ".join(dict.fromkeys(row[0] for row in rows)) or None, ",".join(row[1] for row in rows) or None


def _local_gpus() -> tuple[str | None, str | None]:
    try:
        return gpu_identity(subprocess.check_output(GPU_IDENTITY_COMMAND, text=True, timeout=20))
    except (OSError, subprocess.SubprocessError):
        return None, None


@dataclass(frozen=True)
class LocalServer:
    """Starts each config afresh on 127.0.0.1."""

    name: str = "local"
    startup_timeout_s: float = 900
    secret_env: Mapping[str, str] = field(default_factory=dict, repr=False)
    uses_gpus: bool = True

    @contextmanager
    def serve(self, config: Config) -> Iterator[Endpoint]:
        port, env = free_port(), {**os.environ, **config.environment(), **self.secret_env}
        # vLLM takes its key from the environment, so a server that we start asks for the one in ours.
        api_key = env.get("VLLM_API_KEY")
        with guarded(config.command(port), env) as process:
            watch = Watch(
                config, process, [*self.secret_env.values(), api_key or "", env.get("HF_TOKEN", "")]
            )
            endpoint = Endpoint(
                f"http://127.0.0.1:{port}", self.name, bearer(api_key), ours=True, check=watch.check
            )
            watch.until_ready(endpoint, lambda: downloaded(str(config.model), env), self.startup_timeout_s)
            gpu, uuid = _local_gpus() if self.uses_gpus else (None, None)
            yield replace(
                endpoint,
                samples_gpus=bool(gpu),
                gpu=gpu,
                gpu_uuid=uuid,
                visible_gpus=env.get("CUDA_VISIBLE_DEVICES"),
            )

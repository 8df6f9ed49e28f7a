"""Servers that tracefit starts and stops on this machine: vLLM, another engine, or the emulator."""

import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from tracefit.replay.errors import RunError
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import CannotStart, Endpoint
from tracefit.replay.servers.probe import is_healthy
from tracefit.replay.servers.process import free_port, guarded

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

    kind: str = "local"
    startup_timeout_s: float = 900
    secret_env: Mapping[str, str] = field(default_factory=dict, repr=False)

    @contextmanager
    def serve(self, config: Config) -> Iterator[Endpoint]:
        port = free_port()
        url = f"http://127.0.0.1:{port}"
        # vLLM takes its key from the environment, so a server that we start asks for the one in ours.
        api_key = self.secret_env.get("VLLM_API_KEY") or os.environ.get("VLLM_API_KEY")
        secrets = [*self.secret_env.values(), api_key or "", os.environ.get("HF_TOKEN", "")]
        with guarded(config.command(port), {**config.environment(), **self.secret_env}, secrets) as server:
            if problem := server.wait_until(lambda: is_healthy(url, api_key), self.startup_timeout_s):
                raise CannotStart(f"The server for {config.name} {problem}")

            def check() -> None:
                if death := server.death():
                    raise RunError(f"The server for {config.name} {death}")

            gpu, uuid = _local_gpus() if self.kind == "local" else (None, None)
            yield Endpoint(
                url, self.kind, api_key, check=check, samples_gpus=bool(gpu), gpu=gpu, gpu_uuid=uuid
            )

"""Starting a config on a host, waiting for it, and telling whose fault it is when it does not come up.

A `Host` runs commands, here or on another machine. The config knows its command line. `serve` joins the two.
"""

import logging
import os
import re
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from tracefit.replay.core.errors import RunError
from tracefit.replay.servers.agent import downloaded, free_port
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import Endpoint, Process, bearer
from tracefit.replay.servers.probe import is_healthy
from tracefit.replay.servers.process import guarded, last_lines

log = logging.getLogger(__name__)

GPU_IDENTITY_COMMAND = ["nvidia-smi", "--query-gpu=name,uuid", "--format=csv,noheader"]


class CannotStart(RunError):
    """A config did not come up. That is a result, and an experiment goes on with its other configs."""


class NotReady(CannotStart):
    """The server neither came up nor gave up, so its log cannot tell a slow machine from a hung config."""


class MachineFault(RunError):
    """The machine failed, so nothing is learnt of the config. Another machine may do."""


class SetupFault(RunError):
    """Something that every machine and config would lack, such as a token."""


# What CUDA, PyTorch, NVIDIA's container runtime and huggingface_hub print. The first that matches decides.
_FAULTS: tuple[tuple[str, type[RunError], str], ...] = (
    (
        r"driver on your system is too old|driver version is insufficient|unsatisfied condition: cuda"
        r"|Error 80[34]\b|compiled with an unsupported toolchain",
        MachineFault,
        "The machine's NVIDIA driver is too old for this build of vLLM. Update it, raise min_cuda_version, "
        "or choose an image for an older CUDA.",
    ),
    (
        r"uncorrectable ECC|uncorrectable NVLink|fallen off the bus|No CUDA GPUs are available"
        r"|busy or unavailable|CUDA unknown error|Found no NVIDIA driver|could not select device driver",
        MachineFault,
        "The machine's GPU does not work. Check it with nvidia-smi, or use another machine.",
    ),
    (
        r"GatedRepoError|access a gated repo|Invalid (user token|credentials in Authorization)"
        r"|Make sure your token has the correct permissions|HfHubHTTPError:.*\b40[13]\b"
        r"|\b40[13] (Forbidden|Unauthorized|Client Error).*(huggingface|hf)\.co"
        r"|RepositoryNotFoundError.*\b401|\b403 Forbidden: .*(token|gated)",
        SetupFault,
        "Hugging Face refused the token, or none was given. Check the model's id, accept its terms, and "
        "name a token that may read it in hf_token under [server].",
    ),
    (r"No space left on device", SetupFault, "The machine's disk is full. Free some, or raise disk_gb."),
    (r"out of memory|KV cache|error: (unrecognized|argument)|validation error", CannotStart, ""),
    (
        r"Error.*(couldn't connect to 'https?://|CAS service error|peer closed connection|IncompleteRead"
        r"|(huggingface|hf)\.co.*(timed out|Max retries))|httpx2?\.(Read|Connect)(Timeout|Error)",
        MachineFault,
        "The machine could not download the model. Check its network, or use another machine.",
    ),
)


def fault_in(output: str) -> tuple[type[RunError], str]:
    """The kind of failure that a log shows, with its remedy. By default it is the config's."""
    return next(((kind, said) for sign, kind, said in _FAULTS if re.search(sign, output)), (CannotStart, ""))


class Host(Protocol):
    """A machine on which engines are started."""

    def free_port(self) -> int: ...

    def run_engine(
        self, config: Config, port: int, secret_env: Mapping[str, str]
    ) -> AbstractContextManager[tuple[Process, Mapping[str, str]]]:
        """Run the config's command for the length of the block. Yield its process and its environment."""

    def downloaded(self, model: str, env: Mapping[str, str]) -> Sequence[int]:
        """The bytes of a model in the Hugging Face cache, and how many of its files are incomplete."""

    def endpoint(self, bare: Endpoint) -> Endpoint:
        """Add this host's GPUs to an endpoint on its loopback, and the way to reach it."""

    def check(self) -> None:
        """Raise if the work must stop, as when the budget is used up."""


def gpu_identity(listing: str) -> tuple[str | None, str | None]:
    """The GPUs' name and UUIDs, from the output of `GPU_IDENTITY_COMMAND`."""
    rows = [line.rsplit(", ", 1) for line in listing.splitlines() if ", " in line]
    return " + ".join(dict.fromkeys(row[0] for row in rows)) or None, ",".join(row[1] for row in rows) or None


@dataclass(frozen=True)
class LocalHost:
    """This machine."""

    uses_gpus: bool = True

    def free_port(self) -> int:
        return free_port()

    @contextmanager
    def run_engine(
        self, config: Config, port: int, secret_env: Mapping[str, str]
    ) -> Iterator[tuple[Process, Mapping[str, str]]]:
        env = {**os.environ, **config.environment(), **secret_env}
        with guarded(config.command(port), env) as process:
            yield process, env

    def downloaded(self, model: str, env: Mapping[str, str]) -> Sequence[int]:
        return downloaded(model, dict(env))

    def endpoint(self, bare: Endpoint) -> Endpoint:
        listing = ""
        if self.uses_gpus:
            with suppress(OSError, subprocess.SubprocessError):
                listing = subprocess.check_output(GPU_IDENTITY_COMMAND, text=True, timeout=20)
        gpu, uuid = gpu_identity(listing)
        return replace(bare, gpu=gpu, gpu_uuid=uuid)

    def check(self) -> None:
        """Nothing is rented, so nothing stops the work."""


@contextmanager
def serve(
    host: Host,
    config: Config,
    name: str = "local",
    startup_timeout_s: float = 900,
    secret_env: Mapping[str, str] | None = None,
) -> Iterator[Endpoint]:
    """Start `config` afresh on the host's loopback, and stop it after the block.

    `name` is the endpoint's in the store. `check` keys its history on it, so it must not vary between runs.
    """
    port, secret_env = host.free_port(), secret_env or {}
    with host.run_engine(config, port, secret_env) as (process, env):
        # vLLM takes its key from the environment, so a server that we start asks for the one there.
        api_key = env.get("VLLM_API_KEY")
        secrets = [*secret_env.values(), api_key or "", env.get("HF_TOKEN", ""), *config.secrets]
        watch = _Watch(host, config, process, secrets)
        url, visible = f"http://127.0.0.1:{port}", env.get("CUDA_VISIBLE_DEVICES")
        endpoint = host.endpoint(
            Endpoint(url, name, bearer(api_key), ours=True, check=watch.check, visible_gpus=visible)
        )
        watch.until_ready(endpoint, env, startup_timeout_s)
        yield endpoint


@dataclass(frozen=True)
class _Watch:
    host: Host
    config: Config
    process: Process
    secrets: Sequence[str]

    def check(self, *, starting: bool = False) -> None:
        """Raise if the server has ended."""
        self.host.check()
        if (status := self.process.wait()) is not None:
            kind, remedy = fault_in(self.process.output())
            kind = RunError if kind is CannotStart and not starting else kind
            raise kind(self._with_log(f"exited with status {status}. {remedy}".strip()))

    def until_ready(self, endpoint: Endpoint, env: Mapping[str, str], timeout_s: float) -> None:
        """Wait for the server. The time starts again whenever the model's download has grown."""
        download = partial(self.host.downloaded, str(self.config.model), env)
        since, (size, _) = time.monotonic(), download()
        while not is_healthy(endpoint):
            self.check(starting=True)
            (now_size, incomplete), before = download(), size
            if (size := now_size) > before:
                since = time.monotonic()
                if size // 10**10 > before // 10**10:
                    log.info("  %.0f GB of the model are downloaded.", size / 1e9)
            elif time.monotonic() - since > timeout_s:
                waited = f"was not ready within startup_timeout ({timeout_s:g} s)"
                if incomplete:
                    stalled = f"{waited}: the download stalled. Check the machine's network."
                    raise MachineFault(self._with_log(stalled))
                raise NotReady(self._with_log(f"{waited}. Raise it, if the model is large."))
            time.sleep(0.25)

    def _with_log(self, problem: str) -> str:
        lines = last_lines(self.process.output(), self.secrets)
        return f"The server for {self.config.name} {problem} Its last lines:\n{lines}"

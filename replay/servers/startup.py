"""Waiting for a server that we started, and telling whose fault it is when it does not come up."""

import logging
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tracefit.replay.core.errors import RunError
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import Endpoint
from tracefit.replay.servers.probe import is_healthy
from tracefit.replay.servers.process import last_lines

log = logging.getLogger(__name__)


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


class Process(Protocol):
    def wait(self, seconds: float = 0) -> int | None: ...
    def output(self) -> str: ...


@dataclass(frozen=True)
class Watch:
    """`interrupt` raises if the work must stop, as when the budget is used up."""

    config: Config
    process: Process
    secrets: Sequence[str]
    interrupt: Callable[[], None] = lambda: None

    def check(self, *, starting: bool = False) -> None:
        """Raise if the server has ended."""
        self.interrupt()
        if (status := self.process.wait()) is not None:
            kind, remedy = fault_in(self.process.output())
            kind = RunError if kind is CannotStart and not starting else kind
            raise kind(self._told(f"exited with status {status}. {remedy}".strip()))

    def until_ready(
        self, endpoint: Endpoint, downloaded: Callable[[], Sequence[int]], timeout_s: float
    ) -> None:
        """The time starts again whenever the model's download has grown."""
        since, (size, _) = time.monotonic(), downloaded()
        while not is_healthy(endpoint):
            self.check(starting=True)
            (now_size, incomplete), before = downloaded(), size
            if (size := now_size) > before:
                since = time.monotonic()
                if size // 10**10 > before // 10**10:
                    log.info("  %.0f GB of the model are downloaded.", size / 1e9)
            elif time.monotonic() - since > timeout_s:
                waited = f"was not ready within startup_timeout ({timeout_s:g} s)"
                if incomplete:
                    raise MachineFault(
                        self._told(f"{waited}: the download stalled. Check the machine's network.")
                    )
                raise NotReady(self._told(f"{waited}. Raise it, if the model is large."))
            time.sleep(0.25)

    def _told(self, problem: str) -> str:
        lines = last_lines(self.process.output(), [*self.secrets, *self.config.secrets])
        return f"The server for {self.config.name} {problem} Its last lines:\n{lines}"

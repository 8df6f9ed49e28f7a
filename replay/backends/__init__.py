"""Where an experiment's configs run: a backend for each `kind` of `[server]`."""

from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tracefit.replay.backends.backend import Backend


@cache
def backends() -> dict[str, type["Backend[Any]"]]:
    """Each backend by its `kind`."""
    from tracefit.replay.backends import local, remote, simulated, url

    return {
        "emulator": simulated.EmulatorBackend,
        "exec": remote.ExecBackend,
        "local": local.LocalBackend,
        "runpod": remote.RunPodBackend,
        "simulator": simulated.SimulatorBackend,
        "ssh": remote.SshBackend,
        "url": url.UrlBackend,
    }

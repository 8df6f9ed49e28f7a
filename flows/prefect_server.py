"""A Prefect API for one command, and the secrets in its blocks. Prefect is imported only where it is needed.

The API is the user's if they have set one, and otherwise a temporary one on 127.0.0.1.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import httpx

from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.servers.agent import free_port
from tracefit.replay.servers.endpoint import SECRET_NAME, checked_key, read_variable
from tracefit.replay.servers.process import guarded, last_lines, poll

log = logging.getLogger(__name__)

_STARTUP_S = 300  # the first start creates Prefect's database


def _answers(api: str) -> bool:
    try:
        return httpx.get(f"{api}/health", trust_env=False, verify=False).is_success  # plain HTTP on loopback
    except httpx.HTTPError:
        return False


@contextmanager
def temporary_server(*, schedules: bool = False) -> Iterator[str]:
    """Run Prefect's server as its own temporary mode does, but so that no kill leaves it behind.

    With `schedules` it also runs the services that start scheduled runs.
    """
    port = free_port()
    app = ["--factory", "prefect.server.api.server:create_app", "--host", "127.0.0.1", "--port", str(port)]
    env = {
        **({} if schedules else {"PREFECT__SERVER_EPHEMERAL": "1"}),
        "PREFECT__SERVER_FINAL": "1",
        "PREFECT_UI_ENABLED": "0",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "DO_NOT_TRACK": "1",
    }
    api = f"http://127.0.0.1:{port}/api"
    with guarded([sys.executable, "-P", "-m", "uvicorn", *app, "--log-level", "error"], env) as server:
        poll(lambda: _answers(api) or server.wait() is not None, _STARTUP_S)
        if not _answers(api):
            raise RunError(
                "Set PREFECT_API_URL to a running Prefect server, because the temporary one did not come "
                f"up. Its last lines:\n{last_lines(server.output())}"
            )
        yield api


def has_prefect_server() -> bool:
    """Whether the user has named one, in the environment or in a profile."""
    if not _may_have_settings():  # importing Prefect takes over a second
        return False
    _keep_prefect_quiet()
    from prefect.settings import get_current_settings

    return bool(get_current_settings().api.url)


def _may_have_settings() -> bool:
    """Whether any of the places from which Prefect reads the URL of its API could name one."""
    env = {name.upper(): value for name, value in os.environ.items()}
    if "prefect" in sys.modules or env.keys() & {"PREFECT_API_URL", "PREFECT_PROFILES_PATH"}:
        return True
    profiles = Path(env.get("PREFECT_HOME") or "~/.prefect", "profiles.toml").expanduser()
    project = Path("pyproject.toml")
    if project.is_file() and b"tool.prefect" in project.read_bytes():
        return True
    return any(os.path.exists(path) for path in (str(profiles), ".env", "prefect.toml"))


def _keep_prefect_quiet() -> None:
    """Prefect reads these when it is first imported."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("DO_NOT_TRACK", "1")


@contextmanager
def prefect_api(*, schedules: bool = False) -> Iterator[None]:
    """Flows that are called within the block have a server, and leave the terminal to tracefit's messages."""
    _keep_prefect_quiet()
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

    if url := get_current_settings().api.url:
        from prefect.client.orchestration import get_client

        with get_client(sync_client=True) as client:
            if error := client.api_healthcheck():
                raise RunError(
                    f"Cannot reach the Prefect server at {url}: {error}. Start it, or unset PREFECT_API_URL."
                )
        yield
        return
    log.info("Starting a temporary Prefect server. Set PREFECT_API_URL to use your own and skip this wait.")
    with temporary_server(schedules=schedules) as api, temporary_settings({PREFECT_API_URL: api}):
        try:
            yield
        finally:
            APILogWorker.drain_all(timeout=10)
            EventsWorker.drain_all(timeout=10)


def read_secret(name: str) -> str:
    """The value of an environment variable, or for `prefect:BLOCK` of a Prefect Secret block."""
    if not (SECRET_NAME.fullmatch(name) and name.startswith("prefect:")):
        return read_variable(name)
    from prefect.blocks.system import Secret

    try:
        block = Secret.load(name.removeprefix("prefect:"), _sync=True)  # type: ignore[call-arg]
    except ValueError:
        raise InputError(
            f"Prefect has no Secret block for {name}. Create it, or name an environment variable."
        ) from None
    return checked_key(str(block.get()), name)  # type: ignore[union-attr]


def read_secret_outside_a_flow(name: str) -> str:
    """Read a secret for a command. A block needs a Prefect API, which is reached or started for it."""
    with prefect_api() if name.startswith("prefect:") else nullcontext():
        return read_secret(name)

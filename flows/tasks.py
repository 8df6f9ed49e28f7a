"""What all flows share: retries, paid work, the scheduled time, the store, and harmless parameters."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar
from uuid import UUID

from prefect import Flow, Task, get_client, runtime, task
from prefect._internal.concurrency.cancellation import shield
from prefect.cache_policies import NO_CACHE

from tracefit.analysis.planning.question import read_fleet
from tracefit.analysis.store import Store, open_store
from tracefit.analysis.store.syncing import attached, sync
from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.flags import normal_flags
from tracefit.replay.deployment.harmless import harmless_flags, harmless_url
from tracefit.replay.deployment.serve_line import read_line
from tracefit.replay.servers.endpoint import SECRET_NAME, base_url

T = TypeVar("T", bound=Task[..., Any])

DELAYS_S: list[float] = [5, 30, 120]

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Flow[Any, Any])
_WITHHELD = "***"


def _may_pass(_task: Any, _run: Any, state: Any) -> bool:
    return not isinstance(state.data, InputError)


def retrying(task: T) -> T:
    """The task, tried again unless its input is at fault. A measurement never is: it would be another."""
    again: Any = task.with_options(
        retries=len(DELAYS_S), retry_delay_seconds=DELAYS_S, retry_condition_fn=_may_pass
    )
    return again  # type: ignore[no-any-return]


def paid_work() -> AbstractContextManager[None]:
    """A block that is seen through even if the run loses its deployment's concurrency lease.

    A user's cancellation comes as a signal, and still stops it at once.
    """
    return shield()


def scheduled_time() -> datetime:
    """When the outermost flow run was meant to start. A subflow's own time is merely when it was called."""
    expected = runtime.flow_run.scheduled_start_time
    if runtime.flow_run.parent_flow_run_id:
        with get_client(sync_client=True) as client:
            expected = client.read_flow_run(UUID(runtime.flow_run.root_flow_run_id)).expected_start_time
    # Prefect's own type loses its zone in arithmetic.
    return datetime.fromtimestamp(expected.timestamp(), UTC)


@task(name="sync", cache_policy=NO_CACHE)
def sync_task(store: Store, remote: str) -> None:
    done = sync(store, remote, everything=False)
    log.info(
        "Synced with %s: %s parts were new there, and %s were sent.", done.remote, done.received, done.sent
    )


@contextmanager
def worker_store(path: Path | None, remote: str | None) -> Iterator[Store]:
    """The flow's store. With a remote it is synced before and after, even if the flow fails."""
    store = open_store(path)
    if not remote:
        yield store
        return
    retrying(sync_task)(store, remote)
    try:
        with attached(store):
            yield store
    finally:
        with paid_work():  # until it is sent, this disk has the only copy
            retrying(sync_task)(store, remote)


def recorded_without_secrets(flow: F) -> F:
    """Decorate a flow, so that its runs show only harmless values. The flow itself gets the exact ones.

    Prefect records the parameters before the flow can refuse or clean them.
    """
    serialize = flow.serialize_parameters
    flow.serialize_parameters = lambda parameters: _harmless("", serialize(parameters))  # type: ignore[method-assign]
    return flow


def _harmless(key: str, value: Any) -> Any:
    try:
        if isinstance(value, list):
            return [_harmless(key, each) for each in value]
        if isinstance(value, dict) and key == "flags":
            return harmless_flags(normal_flags(value))
        if isinstance(value, dict):
            return {name: _harmless(name, each) for name, each in value.items()}
        return _BY_PARAMETER.get(key, _location)(value) if isinstance(value, str) else value
    except InputError:  # the flow refuses it too, and says why
        return _WITHHELD


def _location(text: str) -> str:
    """A path or a bucket stays. A URL loses its user, its password and its query."""
    return re.sub(r"(?<=://).*(?=@)|(?<=\?).*", _WITHHELD, text, flags=re.DOTALL) if "://" in text else text


def _server(url: str) -> str:
    return harmless_url(base_url(url))


def _secret_name(text: str) -> str:
    return text if SECRET_NAME.fullmatch(text.strip()) else _WITHHELD


def _header(text: str, value_of: Callable[[str], str] = lambda _: _WITHHELD) -> str:
    found = re.fullmatch(r"([\w-]+)=([^=].*)", text)
    return f"{found[1]}={value_of(found[2])}" if found else _WITHHELD


_BY_PARAMETER: dict[str, Callable[[str], str]] = {
    "url": _server,
    "metrics_url": _server,
    "api_key": _secret_name,
    "provider_key": _secret_name,
    "header": _header,
    "header_env": lambda text: _header(text, _secret_name),
    "serve": lambda text: str(read_line(text)),
    "current": lambda text: "{}x{} {}".format(*read_fleet(text)),
}

"""What all flows share: artifacts and logs, retries, the scheduled time, the store, and safe parameters."""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, TypeVar
from urllib.parse import quote
from uuid import UUID

import httpx
from prefect import Flow, Task, get_client, get_run_logger, runtime, task
from prefect._internal.concurrency.cancellation import shield
from prefect.artifacts import create_markdown_artifact, create_table_artifact
from prefect.assets import Asset, AssetProperties
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import MissingContextError

from tracefit.analysis.document.model import Document
from tracefit.analysis.document.result import to_markdown
from tracefit.analysis.experiments.compare import Outcome
from tracefit.analysis.planning.question import fleet_text, read_fleet
from tracefit.analysis.store import Store, open_store
from tracefit.analysis.store.syncing import attached, sync
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.progress import handled_by
from tracefit.replay.deployment.flags import normal_flags
from tracefit.replay.deployment.harmless import harmless_flags, harmless_url
from tracefit.replay.deployment.serve_line import read_line
from tracefit.replay.servers.endpoint import SECRET_NAME, base_url

log = logging.getLogger(__name__)

T = TypeVar("T", bound=Task[..., Any])
DELAYS_S: list[float] = [5, 30, 120]
F = TypeVar("F", bound=Flow[Any, Any])
_WITHHELD = "***"


def artifact_key(*words: str) -> str:
    """Prefect allows only lower-case letters, digits and dashes."""
    return re.sub(r"[^a-z0-9]+", "-", "-".join(("tracefit", *words)).lower()).strip("-")


@contextmanager
def unless_prefect_is_down() -> Iterator[None]:
    """Only warn if an artifact cannot be sent, since a rented machine's work must not stop for that."""
    try:
        yield
    except httpx.HTTPError as error:
        log.warning("Prefect did not take an artifact: %s", error)


def publish_table(rows: Sequence[dict[str, Any]], description: str, *key: str) -> None:
    """A table artifact, if there are rows."""
    if rows:
        with unless_prefect_is_down():
            create_table_artifact(json.loads(json.dumps(rows, default=str)), artifact_key(*key), description)


def publish_summary(summary: Document, description: str, *key: str) -> None:
    """What the report says, without its charts."""
    with unless_prefect_is_down():
        create_markdown_artifact(to_markdown(summary, whole=True), artifact_key(*key), description)


def publish_outcome(outcome: Outcome, summary: Document) -> None:
    """The verdict as a Markdown artifact, and its deciding rows as a table."""
    columns = ("config", "baseline", "workload", "load", "source", "metric")
    verdict = ("change_pct", "low_pct", "high_pct", "verdict", "decision_eligible")
    deciding = [
        {name: row[name] for name in (*columns, *verdict)} for row in outcome.comparisons if row["deciding"]
    ]
    publish_table(deciding, "Each config against the baseline", outcome.experiment, "comparisons")
    publish_summary(summary, "The verdict", outcome.experiment)


class _ToFlowRun(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._run_logger = get_run_logger()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            run_logger = get_run_logger()  # the task's, within one
        except MissingContextError:
            run_logger = self._run_logger
        run_logger.log(record.levelno, "%s", record.getMessage())


def logging_to_prefect() -> AbstractContextManager[None]:
    """Copy tracefit's progress and warnings into the log of the task or flow that is running."""
    return handled_by(_ToFlowRun())


def asset(store: Path, kind: Literal["trace", "experiment"], name: str) -> Asset:
    """A trace or an experiment as an asset. A digest tells apart the names that a key cannot hold."""
    plain = quote(name, safe="").replace("%", "-")[:200]
    digest = hashlib.sha256(f"{store} {name if plain != name else ''}".encode()).hexdigest()[:8]
    return Asset(
        key=f"tracefit://{digest}/{kind}s/{plain}", properties=AssetProperties(name=f"{kind} {name}")
    )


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
    "current": lambda text: fleet_text(*read_fleet(text)),
}

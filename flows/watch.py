"""The nightly plan: new traffic, a plan for yesterday, and an event for each thing that needs attention."""

import logging
from pathlib import Path
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.events import emit_event

from tracefit.analysis.planning.question import Question
from tracefit.analysis.store.syncing import checkpoint
from tracefit.analysis.watching.question import HORIZON_DAYS, WatchRequest
from tracefit.analysis.watching.watch import WatchResult, watch_at
from tracefit.flows.nightly import compact_task
from tracefit.flows.tasks import (
    artifact_key,
    logging_to_prefect,
    publish_summary,
    recorded_without_secrets,
    retrying,
    scheduled_time,
    worker_store,
)
from tracefit.flows.traffic import read_into, retention_cutoff, retention_task
from tracefit.replay.traces.options import ReadOptions

log = logging.getLogger(__name__)

EVENT_PREFIX = "tracefit.watch."

watch_task = task(name="plan", cache_policy=NO_CACHE)(watch_at)


@recorded_without_secrets
@flow(name="tracefit-watch")
def watch_flow(
    question: Question,
    logs: list[str] | None = None,
    options: ReadOptions | None = None,
    horizon_days: int = HORIZON_DAYS,
    keep_days: int | None = None,
    store: Path | None = None,
    remote: str | None = None,
) -> dict[str, Any]:
    """Add new traffic, plan for the day before the scheduled time, and emit an event for each alert.

    Args:
        question: The stored trace, the model, the SLO and today's fleet, as for a plan.
        logs: Files, folders, URLs, tables, a database or a Prometheus, whose new requests are appended.
        options: How the logs are read, where that cannot be detected.
        horizon_days: Alert when today's fleet is projected to miss the SLO within this many days.
        keep_days: Erase the trace's requests once they are this many days old. Default: keep them.
        store: The store's folder. Default: $TRACEFIT_STORE, else ./tracefit-store.
        remote: s3://, gs:// or az://BUCKET/PREFIX that keeps the store, if the disk does not last.
    """
    asked = {name: value for name, value in question if name in question.model_fields_set}
    request, cutoff = WatchRequest.of(**asked, horizon_days=horizon_days), retention_cutoff(keep_days)
    with logging_to_prefect(), worker_store(store, remote) as opened:
        ingested = read_into(opened, logs, question.trace, options, "append") if logs else None
        checkpoint(opened)
        result = retrying(watch_task)(opened, request, scheduled_time())
        _announce(result)
        if cutoff:
            retrying(retention_task)(opened, result.trace, cutoff)
        retrying(compact_task)(opened, None)
        return result.as_json() | {"ingest": ingested}


def _announce(result: WatchResult) -> None:
    resource = {
        "prefect.resource.id": f"{EVENT_PREFIX}{artifact_key(result.trace)}",
        "prefect.resource.name": result.trace,
    }
    about = {"trace": result.trace, "day": str(result.day), "plan_id": result.plan and result.plan.plan_id}
    for alert in result.alerts:
        log.warning("%s", alert.summary)
        emit_event(f"{EVENT_PREFIX}{alert.kind}", resource, payload=about | {"summary": alert.summary})
    if not result.alerts:
        log.info("Nothing in the traffic of %s needs attention.", result.day)
    publish_summary(result.document(), f"The plan for {result.day}", "watch", result.trace)

"""The flows that keep a trace and its profile up to date."""

import logging
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import polars as pl
from prefect import flow

from tracefit.analysis.fitting import fit_trace
from tracefit.analysis.store import open_store
from tracefit.analysis.store.traces import ingest, resolve_trace
from tracefit.flows.artifacts import logging_to_prefect, publish_table
from tracefit.flows.clock import scheduled_time
from tracefit.flows.retries import retried
from tracefit.replay.traces.options import ReadOptions
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.drift import drift
from tracefit.replay.workload.select import period
from tracefit.replay.workload.spans import parse_moment

log = logging.getLogger(__name__)


@flow(name="tracefit-ingest")
def ingest_flow(
    logs: list[str],
    name: str,
    options: ReadOptions | None = None,
    if_exists: Literal["append", "replace", "refuse"] = "append",
    store: Path | None = None,
) -> dict[str, Any]:
    """Read logs into a stored trace, and return what `tracefit ingest --json` prints.

    Args:
        logs: Files, folders, globs or s3:// locations.
        name: The trace's name.
        options: How the logs are read, where that cannot be detected.
        if_exists: What to do if the trace has other requests. Appending adds no request twice.
        store: The store's folder. Default: $TRACEFIT_STORE, else ./tracefit-store.
    """
    with logging_to_prefect():
        stored = retried(
            "ingest",
            lambda: ingest(open_store(store), logs, name, options or ReadOptions(), if_exists=if_exists),
        )
        log.info(
            f"{stored.trace}, version {stored.version}: {stored.requests:,} requests, {stored.added:,} new."
        )
        for warning in stored.warnings:
            log.warning("%s", warning)
        result = asdict(stored)
        shown = ("trace", "version", "format", "requests", "added", "prompt_tokens", "output_tokens")
        row = {key: result[key] for key in shown} | {"skipped": sum(stored.skipped.values())}
        publish_table([row], "What was read", stored.trace, "ingest")
        return result


@flow(name="tracefit-fit")
def fit_flow(
    trace: str, since: str | None = None, until: str | None = None, store: Path | None = None
) -> dict[str, Any]:
    """Fit and store a profile. Return its row of `profiles`, and with `since` the drift from the time before.

    Args:
        trace: A stored trace or a log file.
        since: A date and time, or an age such as 1d, counted from the scheduled time.
        until: The end of the period, written like since.
        store: The store's folder. Default: $TRACEFIT_STORE, else ./tracefit-store.
    """
    with logging_to_prefect():
        opened, now = open_store(store), scheduled_time()
        whole = resolve_trace(opened, trace)
        row = retried("fit", lambda: fit_trace(opened, period(whole, since, until, now=now))).row
        publish_table([row], "The profile", whole.name, "profile")
        return row | {"drift": publish_drift(whole, since, until, now) if since else None}


def publish_drift(trace: Trace, since: str, until: str | None, now: datetime) -> dict[str, Any] | None:
    """How a period's traffic differs from that of the equally long one before it, if both have any."""
    start, end = parse_moment(since, "since", now), parse_moment(until, "until", now) if until else now
    before, after = (
        trace.requests.filter(pl.col("arrived_at").is_between(*edges, closed="left"))
        for edges in ((start - (end - start), start), (start, end))
    )
    if before.is_empty() or after.is_empty():
        log.info("%s has no traffic in the period before this one, so its drift is not known.", trace.name)
        return None
    found = drift(before, after)
    log.info(
        f"Against the period before: {after.height:,} requests for {before.height:,}, mean prompts "
        f"{found.prompt_mean_change_pct:+.0f}%, mean outputs {found.output_mean_change_pct:+.0f}%. The "
        f"lengths {'differ by more than' if found.moved else 'are within'} chance."
    )
    row = {"requests_before": before.height, "requests": after.height, **asdict(found)}
    publish_table([row], "The traffic against the period before", trace.name, "drift")
    return row

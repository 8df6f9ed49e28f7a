"""The nightly flow: new logs, their drift, a check on pinned requests, and the experiment. It rents once."""

import logging
from datetime import datetime
from pathlib import Path
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE

from tracefit.analysis.experiments.execution import Execution
from tracefit.analysis.experiments.file import read_experiment
from tracefit.analysis.experiments.nightly import check_baseline, finished_check, nightly_trace
from tracefit.analysis.store import Store
from tracefit.analysis.store.query import export_views
from tracefit.analysis.store.syncing import checkpoint
from tracefit.analysis.store.upkeep import compact
from tracefit.flows.check import announce, fail_unless_passed, with_explanation
from tracefit.flows.experiment import ExperimentFailed, FlowRunner
from tracefit.flows.tasks import (
    logging_to_prefect,
    recorded_without_secrets,
    retrying,
    scheduled_time,
    worker_store,
)
from tracefit.flows.traffic import drift_task, read_into, retention_cutoff, retention_task
from tracefit.replay.backends.backend import Session
from tracefit.replay.traces.options import ReadOptions
from tracefit.replay.workload.options import parse_moment

log = logging.getLogger(__name__)

baseline_task = task(name="check", task_run_name="check {reference}", cache_policy=NO_CACHE, retries=0)(
    check_baseline
)


@task(name="compact", cache_policy=NO_CACHE)
def compact_task(store: Store, drop_tokens_before: datetime | None) -> None:
    before, after = compact(store, drop_tokens_before)
    log.info(f"The store's {before:,} parts became {after:,}.")


@task(name="publish", cache_policy=NO_CACHE)
def publish_task(store: Store, folder: str) -> None:
    checkpoint(store)  # so that the copy has other workers' runs too
    export_views(store, out := f"{folder.rstrip('/')}/tracefit.duckdb", tokens=False)
    log.info("Published %s.", out)


@recorded_without_secrets
@flow(name="tracefit-nightly")
def nightly_flow(
    file: Path,
    logs: list[str] | None = None,
    options: ReadOptions | None = None,
    reference: str | None = None,
    reset: bool = False,
    publish: str | None = None,
    store: Path | None = None,
    remote: str | None = None,
    drop_tokens_before: str | None = None,
    keep_days: int | None = None,
) -> dict[str, Any]:
    """Add new logs, show the traffic's drift, check the baseline on pinned requests, and run the experiment.

    Args:
        file: The experiment file. Its trace is a stored name, and its since counts from the scheduled time.
        logs: Files, folders, globs or URLs to append to that trace.
        options: How the logs are read, where that cannot be detected.
        reference: The stored trace that the check replays. If there is none, tonight's requests become it.
            Default: the experiment's name and -reference.
        reset: Start a new history of checks, after a change that was meant.
        publish: A folder or bucket URL that gets a copy of the store, as tracefit.duckdb.
        store: The store's folder. Default: $TRACEFIT_STORE, else ./tracefit-store.
        remote: s3://, gs:// or az://BUCKET/PREFIX that keeps the store, if the disk does not last.
        drop_tokens_before: An age such as 90d. Older runs lose their token times, and keep all else.
        keep_days: Erase the trace's requests once they are this many days old. Default: keep them.
    """
    cutoff, kept_since = None, retention_cutoff(keep_days)
    if drop_tokens_before:
        cutoff = parse_moment(drop_tokens_before, "drop_tokens_before", scheduled_time())
    with logging_to_prefect(), worker_store(store, remote) as opened:
        trace = nightly_trace(file, logs, publish, opened)
        ingested = read_into(opened, logs, trace, options, "append") if logs else None
        checkpoint(opened)
        reference = reference or f"{read_experiment(file).name}-reference"
        runner = FlowRunner(opened)
        with runner.begin(file, resume=False, extra_start=True) as execution:
            drift = _drift(execution)
            check, failure = finished_check(execution, reference), None

            def run_check(session: Session) -> None:
                nonlocal check
                check = baseline_task(execution, session, reference, reset=reset)
                announce(check)

            try:
                result = runner.result_of(
                    execution, None if check or execution.experiment.simulated else run_check
                )
            except ExperimentFailed as error:  # what it did find is still published
                result, failure = error.result, error
        explained = with_explanation(opened, check) if check else None
        if kept_since:
            retrying(retention_task)(opened, trace, kept_since)
        retrying(compact_task)(opened, cutoff)
        if publish:
            retrying(publish_task)(opened, publish)
        if failure:
            raise failure
        if check:
            fail_unless_passed(check)
        return result | {"ingest": ingested, "drift": drift, "check": explained}


def _drift(execution: Execution) -> dict[str, Any] | None:
    experiment = execution.experiment
    section, traffic = experiment.file.workload, experiment.traffic
    if not (traffic and section.since):
        return None
    return drift_task(
        execution.store, traffic.trace, traffic.trace_version, section.since, section.until, experiment.as_of
    )

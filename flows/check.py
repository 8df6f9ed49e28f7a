"""The check flow, and the event by which automations hear of a regression."""

import logging
import os
from pathlib import Path
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.events import emit_event

from tracefit.analysis.check import Check, run_check
from tracefit.analysis.experiments.targets import url_target
from tracefit.analysis.slo import Slo
from tracefit.analysis.store import open_store
from tracefit.analysis.store.runs import Label
from tracefit.analysis.store.traces import resolve_trace
from tracefit.flows.artifacts import artifact_key, logging_to_prefect, publish_table
from tracefit.flows.clock import scheduled_time
from tracefit.flows.secrets import read_secret
from tracefit.replay.errors import RunError
from tracefit.replay.servers.config import Config
from tracefit.replay.workload.options import ClientOptions, Load, Selection
from tracefit.replay.workload.select import select

log = logging.getLogger(__name__)

REGRESSION_EVENT = "tracefit.check.regression"


@flow(name="tracefit-check")
def check_flow(
    trace: str,
    url: str,
    selection: Selection | None = None,
    load: Load | None = None,
    client: ClientOptions | None = None,
    model: str | None = None,
    api_key: str | None = None,
    price_per_hour: float | None = None,
    slo: Slo | None = None,
    reset: bool = False,
    store: Path | None = None,
) -> dict[str, Any]:
    """Replay a trace on a running vLLM and judge it against earlier runs. A regression fails the run.

    Args:
        trace: A stored trace or a log file. Keep its requests the same, or a new history starts.
        url: The server's base URL.
        selection: Which requests.
        load: How they are offered. Default: their recorded timing.
        client: How the timed client works.
        model: The model to ask for, if the server has several.
        api_key: The NAME of the server's key: an environment variable, or prefect:BLOCK.
        price_per_hour: $ an hour for the whole server.
        slo: The limits by which attainment is counted.
        reset: Start a new history at this run, after a change that was meant.
        store: The store's folder. Default: $TRACEFIT_STORE, else ./tracefit-store.
    """
    with logging_to_prefect():
        opened, now = open_store(store), scheduled_time()
        workload = select(resolve_trace(opened, trace), selection or Selection(), now=now)
        key = read_secret(api_key or "VLLM_API_KEY") if api_key or os.environ.get("VLLM_API_KEY") else None
        label = Label(price_per_hour=price_per_hour, slo=slo)

        @task(name="check", cache_policy=NO_CACHE, retries=0)
        def measure() -> Check:
            with url_target(opened, url, key, Config(model=model), client or ClientOptions()) as target:
                return run_check(opened, target, workload, load or Load(), label, reset=reset)

        result = measure().as_json()
        announce(result)
        fail_unless_passed(result)
        return result


def announce(check: dict[str, Any]) -> None:
    """Show a check's findings, and emit the event if it found a regression."""
    log.info("The check on %s says: %s.", check["trace"], check["verdict"])
    publish_table(check["findings"], f"The check: {check['verdict']}", check["trace"], "check")
    if check["verdict"] == "regression":
        emit_event(
            REGRESSION_EVENT,
            {
                "prefect.resource.id": f"tracefit.check.{artifact_key(check['trace'])}",
                "prefect.resource.name": check["trace"],
            },
            payload={"run_id": check["run_id"], "summary": _summary(check), "findings": check["findings"]},
        )


def fail_unless_passed(check: dict[str, Any]) -> None:
    """As `tracefit check` exits with 1."""
    if check["verdict"] == "regression":
        raise RunError(f"Regression: {_summary(check)}. If the change was meant, run once with reset.")
    if check["verdict"] == "doubtful":
        raise RunError("The check is not judged: the client fell behind, or the server had other traffic.")


def _summary(check: dict[str, Any]) -> str:
    return ", ".join(
        f"{f['metric']} is {f['value']:,.4g} where {f['usual']:,.4g} is usual"
        for f in check["findings"]
        if f["verdict"] == "regression"
    )

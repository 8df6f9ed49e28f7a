"""The check flow, and the event by which automations hear of a regression."""

import logging
from pathlib import Path
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.events import emit_event

from tracefit.analysis.experiments.check import run_check
from tracefit.analysis.experiments.replay import url_target, url_workload
from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.store import Store
from tracefit.analysis.store.runs import Label
from tracefit.flows.artifacts import (
    artifact_key,
    logging_to_prefect,
    publish_summary,
    publish_table,
)
from tracefit.flows.prefect_server import read_secret
from tracefit.flows.tasks import paid_work, recorded_without_secrets, scheduled_time, worker_store
from tracefit.replay.backends.url import UrlKeys
from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import Endpoint
from tracefit.replay.workload.options import ClientOptions, Load, Selection
from tracefit.replay.workload.workload import Workload

log = logging.getLogger(__name__)

REGRESSION_EVENT = "tracefit.check.regression"


@task(name="check", task_run_name="check {workload.trace}", cache_policy=NO_CACHE, retries=0)
def check_task(
    store: Store,
    endpoint: Endpoint,
    config: Config,
    client: ClientOptions,
    workload: Workload,
    load: Load,
    label: Label,
    reset: bool,
) -> dict[str, Any]:
    with url_target(store, endpoint, config, client) as target:
        return run_check(store, target, workload, load, label, reset=reset).as_json()


@recorded_without_secrets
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
    header: list[str] | None = None,
    header_env: list[str] | None = None,
    metrics_url: list[str] | None = None,
    tokenizer: str | None = None,
    prompts: Path | None = None,
    remote: str | None = None,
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
        header: More headers, each as NAME=VALUE. A deployment holds these as they are typed.
        header_env: Secret headers, each as NAME=VARIABLE or NAME=prefect:BLOCK.
        metrics_url: The /metrics of each replica behind a router.
        tokenizer: A Hugging Face id or tokenizer.json, for prompts of text. Default: the model's.
        prompts: A text or JSON Lines file to cut the prompts from.
        remote: s3://, gs:// or az://BUCKET/PREFIX that keeps the store, if the disk does not last.
    """
    with logging_to_prefect(), worker_store(store, remote) as opened:
        front = UrlKeys(
            url=url, header=header or [], header_env=header_env or [], metrics_url=metrics_url or []
        )
        endpoint = front.endpoint(api_key, read_secret)
        config = Config(model=model, tokenizer=tokenizer, prompts=prompts)
        workload = url_workload(opened, trace, selection or Selection(), endpoint, config, scheduled_time())
        with paid_work():
            result = check_task(
                opened,
                endpoint,
                config,
                client or ClientOptions(),
                workload,
                load or Load(),
                Label(price_per_hour=price_per_hour, slo=slo),
                reset,
            )
        announce(result)
        attach_explanation(opened, result)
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


def attach_explanation(store: Store, check: dict[str, Any]) -> None:
    """Give a regression its `explanation`, also as an artifact. It simulates, so rent nothing meanwhile."""
    if check["verdict"] != "regression":
        return
    from tracefit.analysis.explanation.document import incident_document
    from tracefit.analysis.explanation.incidents import explain_regression

    try:
        explanation = explain_regression(store, check)
    except InputError as error:
        log.warning("The regression could not be explained. %s", error)
        return
    check["explanation"] = explanation.as_json()
    publish_summary(incident_document(explanation), "The regression, explained", check["trace"], "explained")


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

"""The check flow, and the event by which automations hear of a regression."""

import logging
from pathlib import Path
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.events import emit_event

from tracefit.analysis.experiments.check import CheckResult, check_url
from tracefit.analysis.jobs.requests import CheckRequest
from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.store import Store
from tracefit.flows.prefect_server import read_secret
from tracefit.flows.tasks import (
    artifact_key,
    logging_to_prefect,
    paid_work,
    publish_summary,
    publish_table,
    recorded_without_secrets,
    scheduled_time,
    worker_store,
)
from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.servers.config import Api, EngineName
from tracefit.replay.workload.options import ClientOptions, Load, Selection

log = logging.getLogger(__name__)

REGRESSION_EVENT = "tracefit.check.regression"

check_task = task(name="check", cache_policy=NO_CACHE, retries=0)(check_url)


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
    engine: EngineName = "vllm",
    api: Api | None = None,
    gpu: str | None = None,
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
        engine: The serving engine, which decides how lengths are forced. One that names itself is recognized.
        api: The route to use. Default: chat for transformers, else completions.
        gpu: The server's kind of GPU, for the record and for calibration.
    """
    server = {"url": url, "model": model, "api_key_env": api_key, "engine": engine, "api": api, "gpu": gpu}
    front = {"header": header or (), "header_env": header_env or (), "metrics_url": metrics_url or ()}
    request = CheckRequest.of(
        trace=trace,
        selection=selection or Selection(),
        load=load or Load(),
        price=price_per_hour,
        reset=reset,
        tokenizer=tokenizer,
        prompts=prompts,
        **dict(client or ()) | server | front,
    )
    with logging_to_prefect(), worker_store(store, remote) as opened:
        with paid_work():
            check = check_task(opened, request, slo, read_secret, scheduled_time())
        announce(check)
        result = with_explanation(opened, check)
        fail_unless_passed(check)
        return result


def announce(check: CheckResult) -> None:
    """Show a check's findings, and emit the event if it found a regression."""
    trace, findings = check.run["trace"], check.as_json()["findings"]
    log.info("The check on %s says: %s.", trace, check.verdict)
    publish_table(findings, f"The check: {check.verdict}", trace, "check")
    if check.verdict == "regression":
        emit_event(
            REGRESSION_EVENT,
            {"prefect.resource.id": f"tracefit.check.{artifact_key(trace)}", "prefect.resource.name": trace},
            payload={"run_id": check.run["run_id"], "summary": check.regressions, "findings": findings},
        )


def with_explanation(store: Store, check: CheckResult) -> dict[str, Any]:
    """The check's JSON. A regression gets an `explanation`, which is simulated, so rent nothing meanwhile."""
    result = check.as_json()
    if check.verdict != "regression":
        return result
    from tracefit.analysis.explanation.document import incident_document
    from tracefit.analysis.explanation.incidents import explain_regression

    try:
        explanation = explain_regression(store, result)
    except InputError as error:
        log.warning("The regression could not be explained. %s", error)
        return result
    publish_summary(incident_document(explanation), "The regression, explained", result["trace"], "explained")
    return result | {"explanation": explanation.as_json()}


def fail_unless_passed(check: CheckResult) -> None:
    """Fail the flow run where `tracefit check` exits with 1."""
    if check.verdict == "regression":
        raise RunError(f"Regression: {check.regressions}. If the change was meant, run once with reset.")
    if check.verdict == "doubtful":
        raise RunError("The check is not judged: the client fell behind, or the server had other traffic.")

"""`tracefit check`."""

from tracefit.flows.cli.app import (
    COMMON,
    EVERY_REQUEST,
    RECORDED_TIMING,
    WATCH,
    Common,
    LoadOptions,
    SelectionOptions,
    app,
)
from tracefit.flows.cli.live import UNJUDGED, JudgingParameters, ServerParameters
from tracefit.flows.cli.output import log_diagnostics, print_json, print_table, say

_ENDINGS = {
    "ok": "No regression.",
    "regression": "REGRESSION. If the change was meant, run the check once with --reset.",
    "doubtful": "Not judged: the client fell behind or the server had other traffic. Run it again.",
    "reset": "The history starts again at this run.",
    "learning": "Not judged yet: a check needs three earlier runs of these requests on this server.",
}


@app.command(group=WATCH)
def check(
    trace: str,
    /,
    *,
    server: ServerParameters,
    share: bool = False,
    reset: bool = False,
    selection: SelectionOptions = EVERY_REQUEST,
    load: LoadOptions = RECORDED_TIMING,
    judging: JudgingParameters = UNJUDGED,
    common: Common = COMMON,
) -> int:
    """Replay a trace and judge it against earlier runs of it on this server. Exits 1 on a regression.

    Example: `tracefit check reference --url http://127.0.0.1:8000 --concurrency 8 --limit 100`

    Parameters
    ----------
    trace
        A stored trace or a log file. Keep it and the options the same, or a new history starts.
    share
        Print a summary that names no URL, host, trace, tenant or key.
    reset
        Start a new history at this run, after a change that was meant.
    """
    from tracefit.analysis.experiments.check import run_check
    from tracefit.analysis.store.runs import Label

    store = common.open()
    workload = server.workload(store, trace, selection)
    label = Label(price_per_hour=judging.price, slo=judging.slo)
    with server.target(store) as target:
        result = run_check(store, target, workload, load, label, reset=reset)
    run = result.run
    log_diagnostics(() if share else run["warnings"])
    if common.json:
        print_json(result.as_json(share=share))
    else:
        where = "" if share else f" Run {run['run_id']} of {run['trace']} ({run['workload']})."
        engine = " ".join(filter(None, (run["engine"], run["engine_version"])))
        say(f"{run['requests']:,} requests at {run['load']} on {engine} ({run['source']}).{where}")
        columns = ("metric", "value", "usual", "change_pct", "limit_pct", "history", "verdict")
        print_table(columns, ([getattr(finding, name) for name in columns] for finding in result.findings))
        say(_ENDINGS[result.verdict])
    return int(result.verdict in ("regression", "doubtful"))

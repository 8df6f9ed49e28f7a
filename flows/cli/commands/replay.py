"""`tracefit replay`."""

from typing import Annotated

from cyclopts import Parameter, validators

from tracefit.flows.cli.app import (
    COMMON,
    EVERY_REQUEST,
    MEASURE,
    RECORDED_TIMING,
    Common,
    LoadOptions,
    SelectionOptions,
    app,
)
from tracefit.flows.cli.live import UNJUDGED, JudgingParameters, ServerParameters


@app.command(group=MEASURE)
def replay(
    trace: str,
    /,
    *,
    server: ServerParameters,
    warmup: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=10_000))] = 0,
    selection: SelectionOptions = EVERY_REQUEST,
    load: LoadOptions = RECORDED_TIMING,
    judging: JudgingParameters = UNJUDGED,
    common: Common = COMMON,
) -> int:
    """Replay a trace once on a live server, and store every token's time.

    Example: `tracefit replay prod.csv --url http://127.0.0.1:8000 --window busiest:10m --price 2.50`

    Parameters
    ----------
    trace
        A stored trace or a log file.
    warmup
        Unmeasured requests to send first.
    """
    from tracefit.analysis.store.runs import Label
    from tracefit.flows.cli.results import show_run

    store = common.open()
    workload = server.workload(store, trace, selection)
    label = Label(price_per_hour=judging.price, slo=judging.slo)
    with server.target(store) as target:
        workload = target.prepare(workload, load)
        target.warm_up(workload, load, warmup)
        run_id = target.measure(store, workload, load, label)
    return show_run(store, run_id, common.json)

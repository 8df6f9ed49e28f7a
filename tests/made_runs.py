"""Runs whose every token time is written by hand."""

import polars as pl

from tracefit.analysis.store.runs import Label, save_run
from tracefit.replay.runs.run import (
    METRIC_SCHEMA,
    PREEMPTION_SCHEMA,
    REQUEST_SCHEMA,
    Run,
    RunInfo,
    Tables,
    conform,
)
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.workload import Workload


def request(arrival_ms, token_ms, **more):
    times = [round(t * 1000) for t in token_ms]
    gaps = [b - a for a, b in zip(times, times[1:], strict=False)]  # noqa: RUF007
    return {
        "status": "ok",
        "prompt_tokens": 100,
        "output_tokens": len(times),
        "arrival_us": round(arrival_ms * 1000),
        "sent_us": round(arrival_ms * 1000),
        "late_us": 0,
        "first_us": min(times, default=None),
        "last_us": max(times, default=None),
        "worst_gap_us": max(gaps, default=None),
        "token_us": times,
        "tenant": None,
    } | more


def made_run(requests, load=None, metrics=None, preemptions=None, **info):
    rows = pl.DataFrame(requests, infer_schema_length=None).with_row_index("request_id")
    asked = rows.select("prompt_tokens", "output_tokens", "tenant", arrival_s=pl.col("arrival_us") / 1e6)
    workload = Workload("made", "all", Trace.from_frame("made", asked).requests.with_columns(lead_in=False))
    tables = Tables(
        conform(rows, REQUEST_SCHEMA),
        conform(pl.DataFrame(metrics or []), METRIC_SCHEMA),
        conform(pl.DataFrame(preemptions or []), PREEMPTION_SCHEMA),
    )
    return Run(RunInfo(**{"source": "measured"} | info), workload, load or Load(), [tables])


def stored_run(store, requests, **label):
    return save_run(store, made_run(requests), Label(**label))

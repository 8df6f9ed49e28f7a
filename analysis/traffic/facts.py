"""What a report says of the traffic, and the summary of a trace."""

import json
import re
from datetime import datetime, timedelta

from tracefit.analysis.document.model import Document, Row, counted, label_words, period
from tracefit.analysis.store import Store
from tracefit.analysis.store.diagnostics import from_columns
from tracefit.analysis.store.loading import why_incomplete
from tracefit.replay.core.sql import literal
from tracefit.replay.workload.options import duration_text


def trace_rows(
    trace: str, version: int | None, since: datetime | None = None, until: datetime | None = None
) -> str:
    """What follows FROM to read the requests of a trace, or those between two times."""
    bounds = (f" AND arrived_at {test} {literal(at)}" for test, at in ((">=", since), ("<", until)) if at)
    return (
        f"trace_version_requests WHERE trace = {literal(trace)} AND version = {version or 0}{''.join(bounds)}"
    )


def _lengths(requests: int, tenants: int, prompt: float, output: float) -> str:
    return (
        counted(requests, "request")
        + (f" of {tenants:,} tenants" if tenants > 1 else "")
        + f", with a mean prompt of {prompt:,.0f} tokens and a mean output of {output:,.0f}"
    )


_WARNINGS = "SELECT warnings, diagnostics FROM parts.traces WHERE trace = ? AND version = ?"
_TOTALS = "count(*), count(DISTINCT tenant), avg(prompt_tokens), avg(output_tokens)"


def trace_traffic(
    store: Store,
    trace: str,
    version: int | None,
    since: datetime | None = None,
    until: datetime | None = None,
) -> str | None:
    """A sentence on the requests between two times, or None if the store lacks some of the trace."""
    if not version or why_incomplete(store, trace, version):
        return None
    rows = trace_rows(trace, version, since, until)
    first_at, span_s, *totals = store.query(
        f"SELECT min(arrived_at), max(arrival_s) - min(arrival_s), {_TOTALS} FROM {rows}"
    ).row(0)
    if not totals[0]:
        return None
    when = f", over {duration_text(span_s)}" if span_s else ""
    when = f", from {period(first_at, first_at + timedelta(seconds=span_s))}" if first_at else when
    return f"{_lengths(*totals)}{when}."


def logged_period(store: Store, run: Row) -> tuple[datetime, datetime] | None:
    """When the log has the run's first and last request, if it has dates."""
    if run.get("period_start"):
        return run["period_start"], run["period_end"]
    ran = f"request_id IN (SELECT request_id FROM requests WHERE run_id = {literal(run['run_id'])})"
    rows = trace_rows(run["trace"] or "", run["trace_version"])
    first_at, last_at = store.query(f"SELECT min(arrived_at), max(arrived_at) FROM {rows} AND {ran}").row(0)
    return (first_at, last_at) if first_at else None


def run_traffic(store: Store, run: Row, load: str) -> str:
    totals = store.query(f"SELECT {_TOTALS} FROM requests WHERE run_id = ?", [run["run_id"]]).row(0)
    logged = logged_period(store, run)
    chosen = re.sub(r"\b(since|until)=\S+", "", run["workload"]).strip() if logged else run["workload"]
    parts = run["trace"], label_words(chosen), logged and period(*logged), label_words(load)
    what = ", ".join(dict.fromkeys(filter(None, parts)))
    return f"{what}: {_lengths(*totals)}." if totals[0] and None not in totals else f"{what}."


def trace_document(store: Store, trace: Row) -> Document:
    """The summary of a trace, from its row of `traces`."""
    count, span_s = trace["requests"], trace["span_s"]
    pace = f" over {duration_text(span_s)}, {count / span_s:.3g} a second" if span_s else ""
    skipped = json.loads(trace["skipped"]) if isinstance(trace["skipped"], str) else trace["skipped"]
    left_out = ", ".join(f"{n:,} {reason}" for reason, n in dict(skipped or {}).items()) or "none"
    traffic = trace_traffic(store, trace["trace"], trace["version"])
    return Document(
        f"Trace {trace['trace']}",
        f"{counted(count, 'request')}{pace}.",
        dated=trace["stored_at"],
        facts={"Traffic": traffic} if traffic else {},
        trust=[f"Version {trace['version']}, read as {trace['format']}. Records skipped: {left_out}."],
        warnings=from_columns(store.query(_WARNINGS, [trace["trace"], trace["version"]]).row(0, named=True)),
        limits=[
            "Cost. `tracefit plan` prices this traffic on each GPU, and `tracefit run` measures it.",
            "Requests that the log left out, or that users never sent because the service was slow.",
        ],
    )

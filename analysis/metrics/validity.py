"""How a run ended: its status, and what a reader of its figures must know."""

from collections.abc import Iterable, Iterator

import polars as pl

from tracefit.analysis.metrics.summary import Summary
from tracefit.replay.core.diagnostic import Diagnostic, as_diagnostic
from tracefit.replay.runs import diagnostics
from tracefit.replay.runs.run import OK

# Lateness below this, or below a fiftieth of the median TTFT, moves no figure that people compare.
LATE_SEND_MS = 10.0
LATE_READ_SHARE = 0.01
# Past this share of failures, the figures describe the survivors and not the traffic.
INVALID_FAILED_SHARE = 0.10
MERGED_SHARE = 0.10
DRAIN_SHARE = 0.10
_INVALIDATING = (diagnostics.OTHER_TRAFFIC.code, diagnostics.SPECULATION_ON_RANDOM_TOKENS.code)


def status_of(summary: Summary, found: Iterable[str]) -> str:
    """The status of a run that reached its end, given its diagnostics."""
    if summary.failed == summary.requests:
        return "failed"
    mostly_served = summary.failed <= INVALID_FAILED_SHARE * summary.requests
    misleads = any(as_diagnostic(each).code in _INVALIDATING for each in found)
    return "complete" if mostly_served and not misleads else "invalid"


def client_lateness(summary: Summary) -> Iterator[Diagnostic]:
    """The ways in which the client itself fell behind."""
    if (summary.late_p99_ms or 0) > max(LATE_SEND_MS, (summary.ttft_p50_ms or 0) / 50):
        yield diagnostics.CLIENT_SENT_LATE(late_p99_ms=summary.late_p99_ms)
    if (summary.late_read_share or 0) > LATE_READ_SHARE:
        yield diagnostics.CLIENT_READ_LATE(share=summary.late_read_share)


def diagnose(
    summary: Summary, statuses: pl.Series, *, timed: bool, lead_in: bool, planned: int
) -> Iterator[Diagnostic]:
    """The diagnostics of a run that set out to measure `planned` requests."""
    if summary.failed:
        failures = sorted(statuses.filter(statuses != OK).value_counts().rows())
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in failures)
        yield diagnostics.REQUESTS_FAILED(failed=summary.failed, requests=summary.requests, reasons=reasons)
    yield from client_lateness(summary)
    if (summary.merged_share or 0) > MERGED_SHARE:
        yield diagnostics.TOKENS_MERGED(share=summary.merged_share)
    if summary.overloaded:
        yield diagnostics.OVERLOADED()
    elif timed and summary.duration_s and summary.span_s:
        drain_s = summary.duration_s - summary.span_s
        if drain_s > DRAIN_SHARE * summary.span_s:
            more = "" if lead_in else " and a --lead-in"
            yield diagnostics.LONG_DRAIN(drain_s=drain_s, span_s=summary.span_s, lead_in=more)
    if 0 < summary.requests < planned:
        yield diagnostics.BROKE_OFF(requests=summary.requests, planned=planned)

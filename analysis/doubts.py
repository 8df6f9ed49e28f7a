"""Every doubt about one run. Each says what was seen and what to do about it."""

from collections.abc import Iterator

from tracefit.analysis.summary import Summary

# Lateness below this, or below a fiftieth of the median TTFT, moves no figure that people compare.
LATE_SEND_MS = 10.0
LATE_READ_SHARE = 0.01
# Past this share of failures, the figures describe the survivors and not the traffic.
INVALID_FAILED_SHARE = 0.10
MERGED_SHARE = 0.10
DRAIN_SHARE = 0.10

_LATE_CURE = "Give the client a core of its own, or spread it over more with --processes N."


def status_of(summary: Summary) -> str:
    """The status of a run that reached its end."""
    if summary.failed == summary.requests:
        return "failed"
    return "invalid" if summary.failed > INVALID_FAILED_SHARE * summary.requests else "complete"


def client_lateness(summary: Summary) -> list[str]:
    """The ways in which the client itself fell behind."""
    doubts = []
    if (summary.late_p99_ms or 0) > max(LATE_SEND_MS, (summary.ttft_p50_ms or 0) / 50):
        doubts.append(
            f"The client sent late: {summary.late_p99_ms:.0f} ms at p99, which TTFT includes. {_LATE_CURE}"
        )
    if (summary.late_read_share or 0) > LATE_READ_SHARE:
        doubts.append(
            f"The client read late: {summary.late_read_share:.1%} of tokens have a blurred time. {_LATE_CURE}"
        )
    return doubts


def doubts(summary: Summary, failures: dict[str, int], *, timed: bool, lead_in: bool) -> Iterator[str]:
    """What a reader of these figures must know. `failures` counts the requests by reason."""
    if failures:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in sorted(failures.items()))
        yield (
            f"{summary.failed:,} of {summary.requests:,} requests failed ({reasons}). They count as SLO "
            "misses and are left out of the percentiles. See `status` in the `requests` view."
        )
    yield from client_lateness(summary)
    if (summary.merged_share or 0) > MERGED_SHARE:
        yield (
            f"{summary.merged_share:.0%} of tokens came merged with others, so single gaps are blurred; TPOT "
            "and throughput hold. Check --stream-interval, buffering proxies and the API server's CPU."
        )
    if summary.overloaded:
        yield (
            "Overloaded: the backlog kept growing, so latency only reflects the run's length. Lower --speed, "
            "or replay one replica's share with --fraction."
        )
    elif timed and summary.duration_s and summary.span_s:
        drain_s = summary.duration_s - summary.span_s
        if drain_s > DRAIN_SHARE * summary.span_s:
            cure = "Use a longer window" if lead_in else "Use a longer window and a --lead-in"
            yield (
                f"The last requests ran on an emptying server for {drain_s:.1f} s, against a window of "
                f"{summary.span_s:.1f} s, which flatters long requests. {cure}."
            )

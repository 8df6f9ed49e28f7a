"""A run's figures, its status and its diagnostics. Runs, searches and plans all take them from here."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from tracefit.analysis.metrics.attainment import RequestLimits
from tracefit.analysis.metrics.definitions import latency, reaches, tpot
from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.metrics.token_times import count_gaps, itl_figures, with_gaps
from tracefit.replay.core.diagnostic import Diagnostic, as_diagnostic
from tracefit.replay.core.errors import InputError
from tracefit.replay.runs import diagnostics
from tracefit.replay.runs.run import OK, Run, Tables
from tracefit.replay.workload.arrays import Ints

# The first chunk counts as one token. Runs from before `first_tokens` was stored are taken to have had one.
_TIMED_TOKENS = pl.col("output_tokens") - pl.col("first_tokens").fill_null(1) + 1
LATENCIES_MS = {
    "ttft": latency(pl.col("arrival_us"), pl.col("first_us")) / 1000,
    "tpot": tpot(pl.col("first_us"), pl.col("last_us"), _TIMED_TOKENS) / 1000,
    "worst_gap": pl.col("worst_gap_us") / 1000,
    "e2e": latency(pl.col("arrival_us"), pl.col("last_us")) / 1000,
    "wait": (pl.col("sent_us") - pl.col("arrival_us")) / 1000,
}
_NEVER_IN_THE_SERVER = ("not_sent", "connect_failed", "never_fits")


@dataclass(frozen=True)
class Summary:
    """The figures of `run_summary`, under the same names. None stands for "not known"."""

    requests: int
    failed: int
    prompt_tokens: int
    output_tokens: int
    overloaded: bool = False
    duration_s: float | None = None
    span_s: float | None = None
    output_tok_s: float | None = None
    input_tok_s: float | None = None
    ttft_mean_ms: float | None = None
    ttft_p50_ms: float | None = None
    ttft_p95_ms: float | None = None
    ttft_p99_ms: float | None = None
    tpot_mean_ms: float | None = None
    tpot_p50_ms: float | None = None
    tpot_p95_ms: float | None = None
    tpot_p99_ms: float | None = None
    worst_gap_mean_ms: float | None = None
    worst_gap_p50_ms: float | None = None
    worst_gap_p95_ms: float | None = None
    worst_gap_p99_ms: float | None = None
    e2e_mean_ms: float | None = None
    e2e_p50_ms: float | None = None
    e2e_p95_ms: float | None = None
    e2e_p99_ms: float | None = None
    wait_mean_ms: float | None = None
    wait_p50_ms: float | None = None
    wait_p95_ms: float | None = None
    wait_p99_ms: float | None = None
    slo_attainment: float | None = None
    late_p99_ms: float | None = None
    late_read_share: float | None = None
    merged_share: float | None = None
    input_share: float | None = None
    preemptions: int | None = None
    recomputed_tokens: int | None = None
    peak_kv_usage: float | None = None
    peak_waiting: int | None = None
    peak_in_flight: int | None = None
    peak_prefill_tokens: int | None = None
    prefix_hit_rate: float | None = None
    acceptance_rate: float | None = None
    slo_classes_short: int | None = None
    itl_mean_ms: float | None = None
    itl_p50_ms: float | None = None
    itl_p95_ms: float | None = None
    itl_p99_ms: float | None = None
    itl_attainment: float | None = None

    def meets(self, slo: Slo) -> bool:
        """Whether a run that was summarized with `slo` keeps it, and could go on keeping it."""
        kept = self.slo_classes_short == 0 if slo.classes else reaches(self.slo_attainment, slo.attainment)
        smooth = self.itl_attainment is None or reaches(self.itl_attainment, slo.attainment)
        return kept and smooth and not self.overloaded


def summarize(run: Run, slo: Slo | None = None) -> Summary:
    """Finish `run` and give its figures. It may be summarized again, such as under another SLO."""
    run.without_tokens = run.without_tokens or _without_tokens(run)
    return summarize_tables(*run.without_tokens, timed=not run.load.concurrency, slo=slo)


def _without_tokens(run: Run) -> tuple[Tables, pl.DataFrame]:
    """Read the run's batches and count their gaps, holding no more token times than one batch has."""
    batches, gaps = [], []
    for batch in itertools.chain([Tables()], run.read()):
        requests = with_gaps(batch.requests)
        gaps.append(count_gaps(requests))
        batches.append(Tables(requests.drop("gap_high", "gap_low"), batch.metrics, batch.preemptions))
    tenants = run.workload.requests.select("request_id", "tenant")
    tables = Tables(
        pl.concat(batch.requests for batch in batches).join(tenants, on="request_id", how="left"),
        pl.concat(batch.metrics for batch in batches),
        pl.concat(batch.preemptions for batch in batches),
    )
    return tables, pl.concat(gaps)


def summarize_tables(tables: Tables, gaps: pl.DataFrame, *, timed: bool, slo: Slo | None) -> Summary:
    """The figures of a run whose requests have their `tenant`, and have been through `with_gaps`.

    `gaps` are those of `count_gaps`.
    """
    rows = tables.requests
    ok = rows.filter(pl.col("status") == OK)
    prompt_tokens, output_tokens = (
        int(ok[c].cast(pl.Int64).sum()) for c in ("prompt_tokens", "output_tokens")
    )
    figures = _server_figures(tables)
    if not rows.is_empty():
        tokens = pl.col("output_tokens").cast(pl.Int64).sum().clip(1)
        figures |= rows.select(
            duration_s=(pl.col("last_us").max() - pl.col("arrival_us").min()) / 1e6,
            span_s=(pl.col("arrival_us").max() - pl.col("arrival_us").min()) / 1e6,
            late_p99_ms=pl.col("late_us").quantile(0.99, "linear") / 1000,
            late_read_share=pl.col("late_tokens").cast(pl.Int64).sum() / tokens,
            merged_share=pl.col("merged_tokens").cast(pl.Int64).sum() / tokens,
        ).row(0, named=True)
        figures |= _peaks(rows)
        if slo:
            figures |= _slo_figures(rows, slo)
    if not ok.is_empty():
        figures |= latency_figures(ok) | itl_figures(gaps, slo.itl_ms if slo else None)
        if slo and slo.itl_ms and gaps.is_empty() and "tpot_mean_ms" in figures:
            raise InputError("A limit on ITL needs the time of each token. Simulate with token_times=True.")
        figures["input_share"] = _input_share(ok)
        figures["overloaded"] = timed and backlog_grows(ok)
        if duration_s := figures["duration_s"]:
            figures |= {"output_tok_s": output_tokens / duration_s, "input_tok_s": prompt_tokens / duration_s}
        if not ok["cached_tokens"].null_count():
            figures["prefix_hit_rate"] = int(ok["cached_tokens"].cast(pl.Int64).sum()) / prompt_tokens
    return Summary(rows.height, rows.height - ok.height, prompt_tokens, output_tokens, **figures)


def _slo_figures(rows: pl.DataFrame, slo: Slo) -> dict[str, Any]:
    limits, latencies = RequestLimits.of(slo, rows), rows.select(**LATENCIES_MS)
    over = limits.exceeded({each.name: each.to_numpy() for each in latencies})
    attained = limits.attained(np.any([(rows["status"] != OK).to_numpy(), *over.values()], axis=0))
    return {
        "slo_attainment": attained.overall,
        "slo_classes_short": len(attained.short) if slo.classes else None,
    }


def latency_figures(ok: pl.DataFrame) -> dict[str, Any]:
    """The mean and the percentiles of each latency, over requests that succeeded."""
    figures: dict[str, Any] = {}
    for name, column in ok.select(**LATENCIES_MS).to_dict().items():
        values = column.drop_nulls().to_numpy()
        if len(values):
            figures[f"{name}_mean_ms"] = float(values.mean())
            for percent, value in zip((50, 95, 99), np.percentile(values, (50, 95, 99)), strict=True):
                figures[f"{name}_p{percent}_ms"] = float(value)
    return figures


def _server_figures(tables: Tables) -> dict[str, Any]:
    each_replica = tables.metrics.group_by("replica").max()

    def total(column: str) -> int | None:
        values = each_replica.get_column(column, default=None)
        return int(values.sum()) if values is not None and values.count() else None

    queries, counted = total("prefix_queries_total"), total("preemptions_total")
    drafted = total("draft_tokens_total")
    exact = tables.preemptions.filter(pl.col("basis") == "exact")
    return {
        "preemptions": exact.height or counted,
        "recomputed_tokens": int(exact["recomputed_tokens"].sum()) if exact.height or counted == 0 else None,
        "peak_kv_usage": each_replica["kv_usage"].max(),
        "peak_waiting": each_replica["waiting"].max(),
        "prefix_hit_rate": (total("prefix_hits_total") or 0) / queries if queries else None,
        "acceptance_rate": (total("accepted_tokens_total") or 0) / drafted if drafted else None,
    }


def backlog_grows(ok: pl.DataFrame) -> bool:
    """Whether median TTFT climbs from each quarter of the arrivals to the next, by more than noise does.

    Beyond capacity the wait grows in step with the clock. The climb must be at least 2% of the time that
    passed, a quarter of where it began, and 250 ms, which the first steps on an empty server do not reach.
    """
    if ok.height < 12:
        return False
    ordered = ok.sort("arrival_us", "request_id").select("arrival_us", ttft_us=LATENCIES_MS["ttft"] * 1000)
    at, ttft = np.array([np.median(part, axis=0) for part in np.array_split(ordered.to_numpy(), 4)]).T
    climb = ttft[3] - ttft[0]
    rises = ttft[0] < ttft[2] and ttft[1] < ttft[2] < ttft[3]
    return bool(rises and climb > max(0.02 * (at[3] - at[0]), 0.25 * ttft[0], 250_000))


def _covered_us(starts: pl.Series, ends: pl.Series) -> int:
    """The length of the union of intervals."""
    start, end = np.sort(starts.to_numpy()), np.sort(ends.to_numpy())
    return int(end[-1] - start[0] - np.maximum(start[1:] - end[:-1], 0).sum())


def _input_share(ok: pl.DataFrame) -> float | None:
    """The share of busy time that went to prompts; docs/method.md gives the rule."""
    busy_us = _covered_us(ok["sent_us"], ok["last_us"])
    if ok["steady_us"].null_count() or not busy_us:
        return None
    streamed_us = int((ok["last_us"] - ok["first_us"]).sum())
    steady = min(int(ok["steady_us"].sum()) / streamed_us, 1) if streamed_us else 0
    return 1 - steady * _covered_us(ok["first_us"], ok["last_us"]) / busy_us


def _peaks(rows: pl.DataFrame) -> dict[str, int]:
    """The peak requests and prefill tokens in flight. A timeout with no known end stays to the last."""
    start, last = pl.col("sent_us"), pl.max_horizontal("sent_us", "last_us")
    seen = pl.col("ended_us") if "ended_us" in rows.columns else None
    failed_end = pl.coalesce(seen, pl.when(pl.col("status") == "timeout").then(last.max() + 1), last + 1)
    sent = rows.filter(start.is_not_null(), ~pl.col("status").is_in(_NEVER_IN_THE_SERVER)).with_columns(
        end=pl.when(pl.col("status") == OK).then("last_us").otherwise(failed_end)
    )
    if sent.is_empty():
        return {}
    starts, prompts = sent["sent_us"].to_numpy(), sent["prompt_tokens"].cast(pl.Int64).to_numpy()

    def peak(ends: pl.Series, weights: Ints) -> int:
        """The greatest total weight of intervals that overlap."""
        order = np.argsort(np.concatenate([ends.to_numpy(), starts]), kind="stable")
        return int(np.concatenate([-weights, weights])[order].cumsum().max())

    return {
        "peak_in_flight": peak(sent["end"], np.ones_like(prompts)),
        "peak_prefill_tokens": peak(sent["first_us"].fill_null(sent["end"]), prompts),
    }


# How a run ended: its status, and what a reader of its figures must know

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

"""What is explained: a stored run, or a log with the deployment that served it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, Literal

import polars as pl

from tracefit.analysis.explanation.outcomes import ARRIVAL, ASKED, PHASE_COLUMNS, simulated
from tracefit.analysis.jobs.requests import PriceAndSlo, ServerDescription
from tracefit.analysis.metrics.attainment import under_slo
from tracefit.analysis.metrics.definitions import tpot
from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.store import Store
from tracefit.analysis.store.damage import require_runs
from tracefit.analysis.store.diagnostics import from_columns
from tracefit.analysis.store.runs import server_flags, stored_runs, with_trace
from tracefit.analysis.store.traces import resolve_workload
from tracefit.replay.core.diagnostic import Rule, as_diagnostic
from tracefit.replay.core.errors import InputError
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.traces.checks import POSSIBLE
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.options import Selection
from tracefit.replay.workload.select import verbatim
from tracefit.replay.workload.workload import WAS_REJECTED, Workload

NOT_SIMULATED = Rule(
    "explained_without_simulation",
    "warning",
    "The run cannot be simulated, so it gets no remedies. {reason}",
    "",
)
LIMITS_NOT_LOGGED = Rule(
    "limits_not_logged",
    "warning",
    "The log does not show {limits} for most requests, so misses of that limit are not seen.",
    "Map the log's TTFT and duration, if it has them: see --map in `tracefit ingest --help`.",
)
ITL_NOT_EXPLAINED = Rule(
    "itl_not_explained",
    "warning",
    "The incidents are those of the limits on each request. The ITL limit is on all gaps together.",
    "Give --worst-gap-ms to find the periods in which replies stalled.",
)
OVER_THE_CONTEXT = Rule(
    "logged_requests_over_the_context",
    "warning",
    "{requests:,} logged requests are longer than the deployment's max_model_len of {limit:,}, and fail in "
    "the simulation.",
    "If they were served, correct --max-model-len.",
)
_RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]+")
_PHASE_SUMS = ", ".join(f"sum(if(phase = '{c.removesuffix('_ms')}', ms, 0)) AS {c}" for c in PHASE_COLUMNS)
_REQUESTS = f"""
SELECT request_id, arrival_ms / 1000 AS arrival_s, tenant, prompt_tokens, output_tokens, cached_tokens,
    status <> 'ok' AS failed, ttft_ms, tpot_ms, e2e_ms, worst_gap_ms, {", ".join(PHASE_COLUMNS)}
FROM (FROM requests WHERE run_id = $1 AND arrival_ms IS NOT NULL)
LEFT JOIN (
    SELECT request_id, {_PHASE_SUMS} FROM request_phases WHERE run_id = $1
    GROUP BY request_id HAVING NOT bool_or(phase = 'queue_or_prefill')
) USING (request_id)
ORDER BY arrival_ms, request_id
"""


@dataclass(frozen=True)
class Subject:
    name: str
    # Where its latencies come from. A log that has none is simulated.
    source: Literal["measured", "emulated", "simulated", "logged"]
    slo: Slo
    workload: Workload
    outcomes: pl.DataFrame  # a row for each measured request of the workload
    fleet: Fleet | None  # None where it cannot be simulated
    price_per_hour: float | None
    warnings: list[str]
    run_id: str | None = None
    kv_tokens: int | None = None  # as a real server stated it
    began_at: datetime | None = None  # in the log
    speed: float = 1.0  # seconds of the log for each of the run

    def clock(self, t_s: float) -> datetime | None:
        return self.began_at and self.began_at + timedelta(seconds=t_s * self.speed)


def read_subject(
    store: Store, name: str, described: ServerDescription, limits: PriceAndSlo, chosen: Selection
) -> Subject:
    """`name` is a run id, a stored trace or a log file."""
    runs = stored_runs(store, "run_id = ?", [name])
    if runs.height and chosen != Selection():
        raise InputError(
            "A run's requests are already chosen. Drop the selection, and pick a time with --at."
        )
    if runs.height:
        return run_subject(store, runs.row(0, named=True), described, limits.slo, limits.price)
    if _RUN_ID.fullmatch(name):
        raise InputError(f"The store has no run {name}. `tracefit list` shows those that it has.")
    if not (slo := limits.read_slo()):
        raise InputError("A log has no SLO of its own. Give one, such as --ttft-ms 500 or --slo FILE.")
    fleet = described.fleet()
    fleet.check_runnable()
    workload = under_slo(resolve_workload(store, name, chosen, served=fleet.replica.log_names), slo)
    as_logged = not (
        chosen.grows or chosen.fraction or chosen.tenant
    )  # else the latencies are of other traffic
    return log_subject(workload, fleet, slo, limits.price, as_logged=as_logged)


def _about_itl(slo: Slo) -> list[str]:
    """An incident is made of requests that missed, and no one request misses a limit on all gaps together."""
    if not any(each.limits for each in slo.resolved):
        raise InputError(
            "An ITL limit is on all gaps together, so no one request misses it and it has no incidents. "
            "Give --worst-gap-ms to find the periods in which replies stalled."
        )
    return [ITL_NOT_EXPLAINED()] if slo.itl_ms else []


def log_subject(
    workload: Workload,
    fleet: Fleet,
    slo: Slo,
    price: float | None = None,
    *,
    as_logged: bool = True,
) -> Subject:
    if workload.requests["arrival_s"].null_count():
        raise InputError(f"{workload.trace} has no arrival times, so nothing in it has a time to explain.")
    warnings = [*workload.warnings, *fleet.warnings, *_about_itl(slo)]
    ttft, e2e = (pl.sql_expr(POSSIBLE[f"logged_{name}_ms"]) for name in ("ttft", "e2e"))
    logged = workload.measured.select(
        *ASKED,
        "cached_tokens",
        *(pl.lit(None, pl.Float64).alias(name) for name in ("worst_gap_ms", *PHASE_COLUMNS)),
        failed=WAS_REJECTED,
        ttft_ms=ttft,
        tpot_ms=tpot(ttft, e2e, pl.col("output_tokens")),
        e2e_ms=e2e,
    )
    limited = {name for each in slo.resolved for name in each.limits}
    unknown = {name for name in limited if logged[name].count() < (~logged["failed"]).sum() / 2}
    is_logged = as_logged and unknown != limited
    if is_logged and unknown:
        warnings.append(LIMITS_NOT_LOGGED(limits=", ".join(sorted(unknown))))
    total = pl.col("prompt_tokens") + pl.col("output_tokens")
    if over := logged.filter(total > fleet.replica.scheduler.max_model_len).height:
        warnings.append(OVER_THE_CONTEXT(requests=over, limit=fleet.replica.scheduler.max_model_len))
    if not is_logged:
        logged = simulated(workload, fleet).with_columns(pl.col("failed") | logged["failed"])
    return Subject(
        workload.trace,
        "logged" if is_logged else "simulated",
        slo,
        workload,
        logged,
        fleet,
        price or fleet.price_per_hour,
        warnings,
        began_at=workload.measured["arrived_at"][0],
    )


def run_subject(
    store: Store,
    run: Mapping[str, Any],
    described: ServerDescription,
    slo: Slo | None,
    price: float | None = None,
) -> Subject:
    """`run` is a row of `stored_runs`, and `slo` replaces its own."""
    run_id = run["run_id"]
    if not (slo := slo or Slo.from_columns(_start(store, run_id))):
        raise InputError(f"The run {run_id} has no SLO. Give one, such as --ttft-ms 500 or --slo FILE.")
    require_runs(store, [run_id])
    if (outcomes := store.query(_REQUESTS, [run_id])).is_empty():
        raise InputError(f"The run {run_id} sent no request. Name another; `tracefit list` shows them.")
    warnings: list[str] = [
        w for w in from_columns(_end(store, run_id)) if as_diagnostic(w).severity != "info"
    ]
    warnings += _about_itl(slo)
    workload = under_slo(_workload(store, run, outcomes), slo)
    fleet, is_simulated = None, run["source"] == "simulated"
    try:
        if run["concurrency"]:
            raise InputError("It used a closed loop. Replay it with the log's own timing.")
        if run["engine"] != "vllm":
            raise InputError(f"It ran on {run['engine']}, and only vLLM is simulated.")
        flags = json.loads(run["requested_config"]) if is_simulated else server_flags(run)
        found = described.fleet(run["model"], run["gpu"], flags)
        found.check_runnable()
        fleet = found
    except InputError as error:
        warnings.append(NOT_SIMULATED(reason=str(error)))
    if is_simulated and fleet and outcomes["decode_ms"].count() == 0:  # it is older than phases
        outcomes = simulated(workload, fleet)
    first = workload.requests.row(0, named=True)
    speed = run["speed"] or 1.0
    dated = first["arrived_at"] and not run["concurrency"]
    return Subject(
        f"run {run_id}",
        run["source"],
        slo,
        workload,
        outcomes,
        fleet,
        price or run["price_per_hour"] or (fleet.price_per_hour if fleet else None),
        warnings,
        run_id=run_id,
        kv_tokens=None if is_simulated else run["kv_tokens"],
        began_at=first["arrived_at"] - timedelta(seconds=first["arrival_s"] * speed) if dated else None,
        speed=speed,
    )


def _start(store: Store, run_id: str) -> dict[str, Any]:
    return store.query("FROM parts.run_starts WHERE run_id = ?", [run_id]).row(0, named=True)


def _end(store: Store, run_id: str) -> dict[str, Any]:
    ends = store.query("FROM parts.run_ends WHERE run_id = ?", [run_id])
    return ends.row(0, named=True) if ends.height else _start(store, run_id)


def _workload(store: Store, run: Mapping[str, Any], outcomes: pl.DataFrame) -> Workload:
    """The requests at the times that they arrived, sharing prefixes as they did."""
    rows = outcomes.select("request_id", *ASKED, "cached_tokens")
    block_size = None
    if run["trace_version"]:
        rows = rows.drop("cached_tokens").rename({"output_tokens": "came"})
        logged = ("hash_ids", "session", "cached_tokens", "arrived_at", "output_tokens")
        rows, block_size = with_trace(store, run, rows, *logged)
        rows = rows.with_columns(
            output_tokens=pl.when(outcomes["failed"]).then("output_tokens").otherwise("came")
        )
    reuse = re.search(r"\bprefix_reuse=([\d.]+)", run["workload"])
    workload = verbatim(
        Trace.from_frame(run["trace"] or "", rows, block_size), float(reuse[1]) if reuse else None
    )
    return replace(workload, requests=workload.requests.with_columns(ARRIVAL + outcomes["arrival_s"][0]))

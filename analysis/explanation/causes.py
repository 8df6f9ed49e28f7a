"""What the requests that missed lost their time to, and whose load changed."""

from dataclasses import dataclass
from typing import Literal

import polars as pl

from tracefit.analysis.explanation.outcomes import ARRIVAL, END, PHASE_COLUMNS, Period

Cause = Literal["sequence_slots", "kv_cache", "prefill", "decode", "unexplained"]

_PROMPT, _OUTPUT = pl.col("prompt_tokens").cast(pl.Float64), pl.col("output_tokens").cast(pl.Float64)
_UNCACHED = _PROMPT - pl.col("cached_tokens").fill_null(0)
# What a request takes of each resource. It holds its slot and its blocks for as many steps as it has tokens.
_LOAD: dict[Cause, pl.Expr] = {
    "sequence_slots": _OUTPUT,
    "kv_cache": (_PROMPT + _OUTPUT / 2) * _OUTPUT,
    "prefill": _UNCACHED,
    "decode": _OUTPUT,
    "unexplained": _UNCACHED + 10 * _OUTPUT,
}
_ROSE = 1.25  # a smaller factor is taken for chance


@dataclass(frozen=True)
class LoadChange:
    """A tenant's traffic in the period, or everyone's, over what is usual. None where nothing is usual."""

    share: float  # of the load on the resource that ran out
    load: float | None = None
    requests: float | None = None
    prompt_tokens: float | None = None
    output_tokens: float | None = None
    uncached_share: float | None = None
    is_new: bool = False

    @property
    def rose(self) -> bool:
        return self.is_new or (self.load or 0) >= _ROSE


def cause_of(missed: pl.DataFrame, calm: pl.DataFrame) -> Cause:
    """Each request votes for the phase that did most to put it over its limits."""
    ms = {name.removesuffix("_ms"): pl.col(name) for name in PHASE_COLUMNS}
    first = pl.col("over_ttft_ms") | pl.col("over_e2e_ms")
    later = pl.any_horizontal(pl.col("over_tpot_ms", "over_e2e_ms", "over_worst_gap_ms"))
    streaming = pl.col("e2e_ms") - pl.col("ttft_ms")
    queued = ms["client"] + ms["sequence_slots"] + ms["kv_cache"] + ms["token_budget"]
    slowed = pl.min_horizontal(ms["other_prefills"], (streaming - ms["decode"]).clip(0))  # while it streamed
    # Decoding counts beyond its usual pace, and never makes one long gap.
    usual_ms = calm.select((ms["decode"] / (_OUTPUT - 1)).filter(_OUTPUT > 1).median()).item() or 0
    steady = pl.col("over_tpot_ms") | pl.col("over_e2e_ms")
    lost: dict[Cause, pl.Expr] = {
        "unexplained": first * ms["client"],
        "sequence_slots": first * ms["sequence_slots"],
        "kv_cache": first * ms["kv_cache"] + (later | first) * ms["preempted"],
        "prefill": first
        * (
            ms["token_budget"]
            + pl.min_horizontal(pl.col("ttft_ms") - queued, ms["prefill"] + ms["other_prefills"] - slowed)
        )
        + later * slowed,
        "decode": steady * (ms["decode"] - usual_ms * (_OUTPUT - 1)),
    }
    # A request that failed, or whose phases are not known, explains nothing.
    vote = pl.concat_list(each.fill_null(0) for each in lost.values()).list.arg_max()
    return list(lost)[int(missed.select(vote.mode().min()).item())]


def phase_shares(missed: pl.DataFrame) -> dict[str, float]:
    """Each phase's share of these requests' time, the largest first."""
    sums = missed.select(pl.col(PHASE_COLUMNS).sum()).row(0, named=True)
    total = sum(sums.values())
    ordered = sorted(sums.items(), key=lambda item: -item[1])
    return {name.removesuffix("_ms"): ms / total for name, ms in ordered if ms > 0}


def whose_load(
    outcomes: pl.DataFrame, period: Period, cause: Cause, calm: pl.DataFrame, calm_s: float
) -> tuple[str | None, LoadChange]:
    """The tenant behind most of the rise in load, if one is. `calm` came in `calm_s` seconds, or is empty.

    Requests that came before the period and were still running count too.
    """
    load = _LOAD[cause]
    present = outcomes.filter(period.end_s >= ARRIVAL, period.start_s <= END)
    during = present.group_by("tenant").agg(now=load.sum())
    total = during["now"].sum() or 1
    if calm.is_empty():
        tenant, most = during.sort("now", "tenant").row(-1)
        return (tenant, LoadChange(most / total)) if most > total / 2 else (None, LoadChange(1.0))
    # How many calm requests would be present in a period of this length.
    expected = calm.with_columns(weight=(period.end_s - period.start_s + END - ARRIVAL) / calm_s)
    usual = expected.group_by("tenant").agg(usual=(load * pl.col("weight")).sum())
    both = during.join(usual, "tenant", "full", coalesce=True, nulls_equal=True).fill_null(0)
    both = both.with_columns(rise=(pl.col("now") - pl.col("usual")).clip(0)).sort("rise", "tenant")
    tenant, now, before, rise = both.row(-1)
    others_now, others_before = total - now, both["usual"].sum() - before
    stands_out = now >= _ROSE * before * max(1, others_now / others_before if others_before else 1)
    if tenant is None or not stands_out or rise < both["rise"].sum() / 2:
        return None, _change(present, expected, load, 1.0)
    return tenant, _change(present.filter(tenant=tenant), expected.filter(tenant=tenant), load, now / total)


def _change(present: pl.DataFrame, expected: pl.DataFrame, load: pl.Expr, share: float) -> LoadChange:
    if expected.is_empty():
        return LoadChange(share, is_new=True)

    def figures(rows: pl.DataFrame, weight: pl.Expr) -> tuple[float, ...]:
        return rows.select(
            a=(load * weight).sum(),
            b=weight.sum(),
            c=_PROMPT.mean(),
            d=_OUTPUT.mean(),
            e=_UNCACHED.sum() / _PROMPT.sum(),
        ).row(0)

    pairs = zip(figures(present, ARRIVAL * 0 + 1), figures(expected, pl.col("weight")), strict=True)
    load_ratio, requests, prompts, outputs, uncached = (
        now / usual if usual else None for now, usual in pairs
    )
    return LoadChange(share, load_ratio, requests, prompts, outputs, uncached)

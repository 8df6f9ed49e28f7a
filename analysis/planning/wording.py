"""A plan in words, for the terminal, the report and Prefect's artifact alike."""

from collections.abc import Sequence
from typing import Any

from tracefit.analysis.document.model import counted

Row = dict[str, Any]

TABLE_COLUMNS = (
    "rank", "setup", "replicas", "GPUs", "router", "$/month", "$/M output", "p95 TTFT ms", "p95 TPOT ms",
    "SLO met, peak", "worst hour", "cache hits", "KV used", "headroom", "limited by", "note",
)  # fmt: skip
TABLE_KEY = (
    "Each row is a setup's best config. Replicas and costs hold at the slow end of the simulator's range; "
    "the other figures are for the expected step time."
)


def setup_of(row: Row) -> str:
    """Such as `H100-SXM TP4 fp8`. A star marks a precision whose effect on answers was not tested."""
    words = [row["gpu"], f"TP{row['tensor_parallel_size']}"]
    sizes = {"PP": row["pipeline_parallel_size"], "DP": row["data_parallel_size"]}
    words += [f"{name}{size}" for name, size in sizes.items() if size > 1]
    words += [
        "EP" * row["expert_parallel"],
        row["quantization"],
        "disaggregated" if row["prefill_replicas"] else "",
    ]
    words += [f"draft-{row['speculative_tokens']}"] if row["speculative_tokens"] else []
    words += ["fp8-KV"] * row["kv_cache_dtype"].startswith("fp8")
    return " ".join(filter(None, words)) + ("*" if row["quality_untested"] else "")


def best_of_each_setup(rows: Sequence[Row]) -> list[Row]:
    best: dict[str, Row] = {}
    for row in rows:
        best.setdefault(setup_of(row), row)
    return [*best.values()]


def table(rows: Sequence[Row], most: int | None = None) -> list[tuple[Any, ...]]:
    """Rows for `TABLE_COLUMNS`, from ranked candidates: the `most` best setups, and each GPU's best."""
    setups = best_of_each_setup(rows)
    costs = [row["usd_per_hour"] for row in setups if not row["held_back"]]
    leaders = {row["gpu"]: number for number, row in reversed([*enumerate(setups)])}.values()

    def note(row: Row) -> str:
        if row["held_back"]:
            return "GPU not measured"
        if row["could_be_cheapest"] and row["usd_per_hour"] > costs[0]:
            return "could be cheapest"
        return "tie" if costs.count(row["usd_per_hour"]) > 1 else ""

    def share(row: Row, name: str, digits: int) -> str | None:
        return None if row[name] is None else f"{row[name]:.{digits}%}"

    return [
        (
            None if row["held_back"] else costs.index(row["usd_per_hour"]) + 1,
            setup_of(row),
            row["replicas"],
            row["gpu_count"],
            row["routing"] if row["replicas"] > 1 else None,
            f"{row['usd_per_month']:,.0f}",
            f"{row['usd_per_m_output']:,.2f}",
            row["ttft_p95_ms"],
            row["tpot_p95_ms"],
            share(row, "slo_attainment", 1),
            share(row, "worst_hour_attainment", 1),
            share(row, "prefix_hit_rate", 0),
            share(row, "peak_kv_usage", 0),
            f"{row['headroom']:.2f}×" if row["headroom"] else None,
            row["limited_by"],
            note(row),
        )
        for number, row in enumerate(setups)
        if most is None or number < most or number in leaders
    ]


def fleet_of(row: Row, count: int) -> str:
    prefill = row["prefill_replicas"]
    gpus = (count + prefill) * (row["gpus_per_replica"] or row["tensor_parallel_size"])
    pool = f" and {prefill:,} more for prefill" if prefill else ""
    return f"{counted(count, 'replica')} of {setup_of(row)}{pool}, {counted(gpus, 'GPU')} in all"


def ruled_out(plan: Row) -> list[tuple[str, str]]:
    """Each setup of a stored plan that misses the SLO or cannot win, closest first, with the reason."""
    met = {setup_of(row) for row in plan["candidates"]}
    return [
        (setup_of(row), row["reason"])
        for row in best_of_each_setup(plan["rejected"])
        if setup_of(row) not in met
    ]

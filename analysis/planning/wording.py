"""A plan in words, for the terminal, the report and Prefect's artifact alike."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from tracefit.replay.config.serve_line import to_words
from tracefit.replay.simulator.deployment import Deployment

Row = dict[str, Any]

TABLE_COLUMNS = (
    "rank", "setup", "replicas", "GPUs", "expected", "seqs", "budget", "$/hour", "$/month", "$/M out",
    "meets", "if slow", "headroom", "KV peak", "preempted", "limited by",
)  # fmt: skip
TABLE_KEY = (
    "The table has each setup's best config. Replicas and the costs hold at the slow end of the "
    "simulator's range, "
    "and expected at its middle. = marks a tie, and ~ a setup that could be the cheapest within the range. "
    "? marks a GPU on which nothing was measured."
)


def dollars(amount: float) -> str:
    return f"{'-' if amount < 0 else ''}${abs(amount):,.{0 if abs(amount) >= 100 or not amount else 2}f}"


def fleet_words(fleet: Deployment) -> str:
    """As --current takes it."""
    assert fleet.gpu
    flags = {**fleet.with_flags(replicas=None).flags.given, **fleet.line.flags}
    return shlex.join([f"{fleet.replicas}x{fleet.gpu.name}", *to_words(flags)])


def setup_of(row: Row) -> str:
    """Such as `H100-SXM TP4 fp8`. A star marks a precision whose effect on answers was not tested."""
    words = [row["gpu"], f"TP{row['tensor_parallel_size']}"]
    sizes = {"PP": row["pipeline_parallel_size"], "DP": row["data_parallel_size"]}
    words += [f"{name}{size}" for name, size in sizes.items() if size > 1]
    words += [
        "EP" * row["expert_parallel"],
        row["quantization"],
        "disaggregated" * bool(row["prefill_replicas"]),
    ]
    words += [f"draft-{row['speculative_tokens']}"] * bool(row["speculative_tokens"])
    words += ["fp8-KV"] * row["kv_cache_dtype"].startswith("fp8")
    return " ".join(filter(None, words)) + ("*" if row["quality_untested"] else "")


def best_of_each_setup(rows: Sequence[Row]) -> list[Row]:
    best: dict[str, Row] = {}
    for row in rows:
        best.setdefault(setup_of(row), row)
    return [*best.values()]


def table(rows: Sequence[Row]) -> list[tuple[Any, ...]]:
    """Rows for `TABLE_COLUMNS`, from the candidates that meet the SLO."""
    shown = best_of_each_setup(rows)
    costs = [row["usd_per_hour"] for row in shown if not row["held_back"]]

    def rank(row: Row) -> str:
        if row["held_back"]:
            return "?"
        tied, first = costs.count(row["usd_per_hour"]) > 1, costs.index(row["usd_per_hour"]) + 1
        return f"{first}{'=' * tied}{'~' * (first > 1 and row['could_be_cheapest'])}"

    return [
        (
            rank(row),
            setup_of(row),
            *(
                row[name]
                for name in (
                    "replicas",
                    "gpu_count",
                    "replicas_expected",
                    "max_num_seqs",
                    "max_num_batched_tokens",
                )
            ),
            f"{row['usd_per_hour']:,.2f}",
            f"{row['usd_per_month']:,.0f}",
            f"{row['usd_per_m_output']:,.3f}",
            *(f"{row[name]:.1%}" for name in ("slo_attainment", "slo_attainment_slow")),
            f"{row['headroom']:.2f}×" if row["headroom"] else None,
            f"{row['peak_kv_usage']:.0%}",
            row["preemptions"],
            row["limited_by"],
        )
        for row in shown
    ]


def _fleet(row: Row, count: int) -> str:
    prefill = row["prefill_replicas"]
    gpus = (count + prefill) * (row["gpus_per_replica"] or row["tensor_parallel_size"])
    pool = f" and {prefill:,} more for prefill" * bool(prefill)
    replicas = f"{count:,} replica{'s' * (count > 1)} of {setup_of(row)}{pool}"
    return f"{replicas}, {gpus:,} GPU{'s' * (gpus > 1)} in all"


def answers(plan: Row, rows: Sequence[Row]) -> list[str]:
    """The first sentence is the answer; each what-if adds its own."""
    best = rows[0]
    found = [*(_cheapest(plan, rows) if best["rank"] else _closest(best))]
    found += _held_back(rows)
    if plan["current_fleet"]:
        found += _against_today(plan, best)
    if hourly := plan.get("hourly_replicas"):
        span = " to ".join(f"{count:,}" for count in sorted({min(hourly), max(hourly)}))
        found.append(
            f"Scaled hour by hour ({span} replicas), it costs "
            f"{dollars(plan['hourly_usd_per_month'])} a month against {dollars(best['usd_per_month'])} for "
            "a fixed fleet, if replicas start in time and are billed only while they serve."
        )
    if (api := plan.get("api_usd_per_month")) is not None:
        found.append(f"The API costs {dollars(api)} a month for this traffic.")
        if ratio := plan["api_break_even"]:
            beyond = ", which is more than that fleet is shown to carry" * (ratio > (best["headroom"] or 1))
            found[-1] += (
                f" The {'fleet' if ratio < 1 else 'API'} is cheaper: they break even at {ratio:,.2f}× the "
                f"traffic{beyond}."
            )
    return found


def _cheapest(plan: Row, rows: Sequence[Row]) -> Iterator[str]:
    best = rows[0]
    grown = f" at {plan['growth']:g}× the traffic" * (plan["growth"] != 1)
    spares = f" ({best['spares']:,} of them spare)" * bool(best["spares"])
    spread = "The same number is needed across the simulator's range."
    if best["replicas_fast"] != best["replicas"]:
        spread = (
            f"That is the slow end of the simulator's range: {best['replicas_expected']:,} at its middle "
            f"({dollars(best['usd_per_month_expected'])}), {best['replicas_fast']:,} at its fast end "
            f"({dollars(best['usd_per_month_fast'])})."
        )
    yield (
        f"The cheapest deployment that meets the SLO{grown} is {_fleet(best, best['replicas'])}{spares}, at "
        f"{dollars(best['usd_per_month'])} a month (${best['usd_per_hour']:,.2f} an hour). {spread}"
    )
    if best["slow_factor"] != 1:
        yield f"At the slow end a step takes {best['slow_factor']:.2f} times as long: {best['evidence']}."
    low, high = plan["safe_max_num_seqs_low"], plan["safe_max_num_seqs_high"]
    safe = f"it meets the SLO with any from {low:,} to {high:,}"
    if low == high:
        safe = "the next values tried on either side miss the SLO, so the margin is thin"
    yield f"Run it with max_num_seqs {best['max_num_seqs']:,}; {safe}."
    rivals = [
        row for row in best_of_each_setup(rows)[1:] if row["could_be_cheapest"] and not row["held_back"]
    ]
    if tied := [setup_of(row) for row in rivals if row["rank"] == 1]:
        yield f"It ties with {', '.join(tied)} at the same cost."
    if close := [setup_of(row) for row in rivals if row["rank"] > 1]:
        yield (
            f"Within the range, {', '.join(close)} could be cheaper. Only a measurement can tell: see "
            "--verify."
        )


def _held_back(rows: Sequence[Row]) -> Iterator[str]:
    row = next((row for row in rows if row["held_back"] and row["rank"]), None)
    if row and row["could_be_cheapest"]:
        yield (
            f"By its data sheet alone, {_fleet(row, row['replicas'])}, would cost "
            f"{dollars(row['usd_per_month'])} a month. Nothing was measured on that GPU, so it is not the "
            f"answer. Calibrate it, or ask for it with --gpu {row['gpu']}."
        )


def _closest(row: Row) -> Iterator[str]:
    if row["limited_by"] == "start-up":
        yield f"Nothing meets the SLO, because vLLM would start no candidate. {row['reason']}"
        return
    count, remedy = row["replicas_expected"], "Loosen the SLO, or try other GPUs or --lower-precision."
    what = (
        f"{_fleet(row, count)}, at {dollars(row['usd_per_month_expected'])} a month"
        if count
        else setup_of(row)
    )
    yield (
        f"Nothing {'is sure to meet' if count else 'meets'} the SLO. Closest is {what}, limited by "
        f"{row['limited_by']}. {row['reason']}"
    )
    yield from [] if count else [remedy]


def _against_today(plan: Row, best: Row) -> Iterator[str]:
    state = "meets" if plan["current_meets_slo"] else "MISSES"
    yield (
        f"Today's fleet ({plan['current_fleet']}) costs {dollars(plan['current_usd_per_month'])} a month, "
        f"and in simulation {state} the SLO, with {plan['current_slo_attainment']:.1%} of requests."
    )
    if not best["rank"]:
        return
    slow, expected, fast = (plan[f"saving_usd_per_month{end}"] for end in ("", "_expected", "_fast"))
    sign = -1 if plan["verdict"] == "dearer" else 1
    amount = f"{dollars(sign * slow)} a month"
    if fast != slow:
        amount += f" ({dollars(sign * expected)} at the middle of the range, "
        amount += f"{dollars(sign * fast)} at its fast end)"
    verdict = {
        "cheaper": f"The plan saves {amount}",
        "dearer": f"The plan costs more, by {amount}",
        "tie": f"It is a tie: the saving is {amount}",
    }
    yield (
        f"{verdict[plan['verdict']]}. It breaks even at ${plan['break_even_gpu_price']:,.2f} an hour for "
        f"each {best['gpu']}."
    )
    if plan.get("resized_replicas"):
        yield _against_resizing(plan, best)


def _against_resizing(plan: Row, best: Row) -> str:
    counts = sorted({plan["resized_replicas_fast"], plan["resized_replicas"]})
    costs = sorted({plan["resized_usd_per_month_fast"], plan["resized_usd_per_month"]})
    relation = {
        "cheaper": "The plan is cheaper than that over the whole range",
        "dearer": "The plan costs more than that over the whole range",
        "tie": "The plan's cost overlaps with that, so it is not shown to beat resizing: a tie",
    }
    return (
        f"Merely resized, today's config needs {' to '.join(map(str, counts))} "
        f"replica{'s' * (counts[-1] > 1)}, "
        f"at {' to '.join(map(dollars, costs))} a month. {relation[plan['resized_verdict']]}. At the slow "
        "end "
        f"they break even at ${plan['resized_break_even_gpu_price']:,.2f} an hour for each {best['gpu']}."
    )


def ruled_out(plan: Row) -> list[tuple[str, str]]:
    """Each setup of a stored plan in which no config meets the SLO, closest first, with the reason."""
    met = {setup_of(row) for row in plan["candidates"]}
    return [
        (setup_of(row), row["reason"])
        for row in best_of_each_setup(plan["rejected"])
        if setup_of(row) not in met
    ]

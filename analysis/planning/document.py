"""The document of a plan."""

from tracefit.analysis.document.model import (
    Document,
    Row,
    Section,
    Table,
    counted,
    day,
    dollars,
    label_words,
    share,
)
from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.planning import wording
from tracefit.analysis.store import Store
from tracefit.analysis.traffic.facts import trace_traffic
from tracefit.replay.core.prices import HOURS_A_MONTH
from tracefit.replay.simulator.calibration import built_in

MOST_SETUPS, _FIRST_SETUPS = 12, 3
_NOT_SHOWN = [
    "Answer quality, at any precision.",
    "Other traffic. The fleet is sized for this log; a busier day or longer prompts need another plan.",
    "The rest of the bill: storage, network, the router, and whether these GPUs can be had at these prices.",
]


def plan_document(store: Store, plan: Row) -> Document:
    """`plan` is what `stored_plan` gives."""
    rows, slo = plan["candidates"], Slo.from_columns(plan)
    best, leaders = (rows or plan["rejected"])[0], wording.best_of_each_setup(rows)[:_FIRST_SETUPS]
    decision, _, closest = plan["answers"][0].partition(". ")
    summary = Document(
        f"{plan['model']} for {plan['trace']} · {plan['plan_id']}",
        f"{decision}.",
        "simulated",
        plan["made_at"],
        caution=None if plan["measured_runs"] else "Not verified on a server",
        evidence=[closest] if closest else [],
        trust=_trust(plan, best),
        warnings=plan["warnings"],
        sections=[Section("The plan in full", plan["answers"])],
        limits=_NOT_SHOWN,
    )
    if errors := [tuple(row.values()) for row in plan["current_errors"]]:
        table = Table(("metric", "logged", "predicted", "error %"), errors)
        summary.sections.insert(0, Section("Today's fleet, simulated, against the log", tables=[table]))
    if rows:
        summary.decision = (
            f"Run {wording.fleet_of(best, best['replicas'])}, at {dollars(best['usd_per_month'])} a month"
        )
        summary.evidence = [" ".join(_evidence(plan, best))]
        summary.table = _fleets(plan, leaders)
        summary.facts["Flags to change"] = ", ".join(best["changed_flags"] or ()) or "None."
        candidates = Table(wording.TABLE_COLUMNS, wording.table(rows, MOST_SETUPS)).without_empty_columns()
        commands = [f"# {wording.setup_of(row)}\n{row['serve_command']}" for row in leaders]
        summary.sections += [
            Section("The cheapest deployments", [wording.TABLE_KEY], [candidates]),
            Section("To start one replica", [*map(_changes, leaders)], commands=commands),
        ]
    if out := wording.ruled_out(plan)[:MOST_SETUPS]:
        summary.sections.append(Section("Ruled out", tables=[Table(("setup", "why"), out)]))
    summary.facts |= {"SLO": f"{slo.words}."} if slo else {}
    if prices := {row["gpu"]: row for row in leaders or [best] if row["gpu_price_per_hour"]}:
        sources: dict[str, list[str]] = {}
        for gpu, row in prices.items():
            sources.setdefault(row["price_source"], []).append(f"{gpu} ${row['gpu_price_per_hour']:,.2f}")
        each = "; ".join(f"{', '.join(gpus)} ({source})" for source, gpus in sources.items())
        summary.facts["Price"] = (
            f"For a GPU an hour: {each}. Planned on {day(plan['made_at'])}; a month is {HOURS_A_MONTH} hours."
        )
    since, until = plan["period_since"], plan["period_until"]
    whole = trace_traffic(store, plan["trace"], plan["trace_version"], since, until)
    whose = f"The chosen period of {plan['trace']}" if since or until else plan["trace"]
    summary.facts["Traffic"] = (
        (f"{whose} has {whole} " if whole else "")
        + f"The peak that was sized for is {counted(plan['requests'], 'request')} "
        + f"({label_words(plan['workload'])})."
    )
    return summary


def _changes(row: Row) -> str:
    basis = (
        "calibrated"
        if row["calibrated"]
        else "given step time"
        if row["slow_factor"] == 1
        else "not calibrated"
    )
    return f"{wording.setup_of(row)} ({basis}). Changed: {', '.join(row['changed_flags'] or ()) or 'nothing'}"


def _evidence(plan: Row, best: Row) -> list[str]:
    grown = f" with {plan['growth']:g}× the users" if plan["growth"] != 1 else ""
    grown += "" if plan["speed"] in (1, None) else f" at {plan['speed']:g}× the logged speed"
    found = [f"It is the cheapest deployment that meets the SLO{grown}."]
    if best["spares"]:
        found.append(f"That includes {counted(best['spares'], 'spare replica')}.")
    if plan["verdict"] == "tie":
        found.append("Against today's fleet it is a tie, within the simulator's range.")
    elif plan["verdict"]:
        saving = plan["saving_usd_per_month"]
        found.append(
            f"It costs {dollars(abs(saving))} a month {'less' if saving > 0 else 'more'} than today."
        )
    if best["replicas_fast"] != best["replicas"]:
        found.append(
            f"That is the slow end of the simulator's range; its fast end needs "
            f"{counted(best['replicas_fast'], 'replica')}, at {dollars(best['usd_per_month_fast'])}."
        )
    if best["quality_untested"]:
        found.append("The star marks a lower precision, whose effect on answers was not tested.")
    return found


def _fleets(plan: Row, leaders: list[Row]) -> Table:
    rows = [
        (
            "GPU not measured" if row["held_back"] else "alternative" if number else "plan",
            f"{row['replicas']:,} × {wording.setup_of(row)}"
            + (f", and {row['prefill_replicas']} for prefill" if row["prefill_replicas"] else ""),
            share(row["slo_attainment"]),
            share(row["worst_hour_attainment"]) if (plan["hours"] or 1) > 1 else None,
            True,
            dollars(row["usd_per_month"]),
        )
        for number, row in enumerate(leaders)
    ]
    if plan["current_fleet"]:
        worst = share(plan["current_worst_hour_attainment"]) if (plan["hours"] or 1) > 1 else None
        attained, cost = share(plan["current_slo_attainment"]), dollars(plan["current_usd_per_month"])
        rows.insert(0, ("today", plan["current_fleet"], attained, worst, plan["current_meets_slo"], cost))
    columns = ("config", "fleet", "within SLO at the peak", "in the worst hour", "meets SLO", "a month")
    return Table(columns, rows).without_empty_columns()


def _trust(plan: Row, best: Row) -> list[str]:
    facts = [f"{counted(plan['simulated'] + plan['reused'], 'candidate')} were weighed in simulation."]
    held_out = built_in().held_out
    if best["slow_factor"] == 1:
        facts.append("The step time was given, so the figures have no range.")
    elif best["calibrated"]:
        facts.append(
            f"The step time of {best['gpu']} is calibrated on your own runs; the slow end takes "
            f"{best['slow_factor']:.2f} times as long."
        )
    else:
        facts.append(
            "The step time is not calibrated. On public measurements that it had not seen, its median "
            "error was "
            f"{held_out['tpot']:.0f}% for TPOT and {held_out['ttft']:.0f}% for TTFT, and one in five fell "
            f"outside the range, whose slow end takes {best['slow_factor']:.2f} times as long."
        )
        facts[-1] += f" Here, {best['evidence']}." if best["evidence"] else ""
    if errors := [row["error_pct"] for row in plan["current_errors"]]:
        facts.append(
            f"Today's fleet, simulated, is off the log's own latencies by {min(errors):+.0f}% to "
            f"{max(errors):+.0f}%."
        )
    elif not plan["measured_runs"]:
        facts.append(
            "Nothing in this plan was checked against a server. `tracefit plan --verify` writes the "
            "experiments."
        )
    return facts

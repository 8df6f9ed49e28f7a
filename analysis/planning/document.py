"""A plan's document. Its first screen is for a reader who does not know vLLM."""

import re
from dataclasses import dataclass, replace
from typing import Any

from tracefit.analysis.document.model import (
    Document,
    KeyFigure,
    Section,
    Table,
    counted,
    day,
    dollars,
    label_words,
    share,
)
from tracefit.analysis.planning.answers import against_an_api, grown, other_context, runs_out, scaled
from tracefit.analysis.planning.record import RESIZED, Choice, Plan, best_of_each_setup
from tracefit.analysis.store import Store
from tracefit.analysis.traffic.facts import trace_traffic
from tracefit.replay.core.prices import HOURS_A_MONTH
from tracefit.replay.simulator.calibration import built_in

MOST_SETUPS, _FIRST_SETUPS = 12, 3
_FAR_OFF_PCT = 25
NOT_SHOWN = [
    "Answer quality, at any precision.",
    "Other traffic. The fleet is sized for this log; a busier day or longer prompts need another plan.",
    "The rest of the bill: storage, network, the router, and the work of changing the fleet.",
]
_TERMS = [
    "The SLO is the speed that users are promised. TTFT is their wait for a reply to begin. TPOT is the mean "
    "time from one token (about a word) to the next, and ITL is each single such gap.",
    "A replica is one copy of the model. TP2 means that each replica takes two GPUs.",
    "Headroom is how much faster the traffic can come before the SLO is missed.",
    "The simulator's step times have a range. Fleets and costs are those that hold at its slow end.",
]
_COST_COLUMNS = ("rank", "setup", "GPUs", "$/month", "$/month, fast end", "$/M output", "headroom", "note")
_LATENCY_COLUMNS = (
    "setup", "p95 TTFT ms", "p95 TPOT ms", "SLO met, peak", "worst hour", "cache hits", "KV used",
    "limited by",
)  # fmt: skip


@dataclass(frozen=True)
class Advised:
    """The fleet to run: the cheapest, unless one that takes less change ties with it."""

    setup: str | None  # None for today's fleet as it is
    gpus: str
    replicas: int
    usd_per_month: float
    usd_per_month_fast: float
    choice: Choice | None  # None where today's config is kept


def gpu_words(count: int | None, gpu: str | None) -> str:
    """Such as `4 H100-SXM GPUs`."""
    return counted(count or 0, f"{gpu} GPU")


def gpus_of(row: Choice) -> str:
    """The GPUs of a fleet, those of a prefill pool on another kind included."""
    other = (row.prefill_pool or row.gpu).split()[0].strip("'")
    if other == row.gpu or not (row.gpu_count and row.prefill_gpu_count):
        return gpu_words(row.gpu_count, row.gpu)
    decoding = gpu_words(row.gpu_count - row.prefill_gpu_count, row.gpu)
    return f"{decoding} and {gpu_words(row.prefill_gpu_count, other)}"


def advised(plan: Plan) -> Advised:
    """A plan must have candidates to have advice."""
    advice, today, resized, row = plan.saving and plan.saving.advice, plan.current, plan.resized, plan.best
    if today and advice == "stay":
        usd, gpus = today.current_usd_per_month or 0, gpu_words(today.current_gpu_count, today.current_gpu)
        return Advised(None, gpus, today.current_replicas or 0, usd, usd, None)
    if today and resized and advice == "resize":
        gpus, costs = (
            gpu_words(resized.resized_gpu_count, today.current_gpu),
            (resized.resized_usd_per_month, resized.resized_usd_per_month_fast),
        )
        return Advised(RESIZED, gpus, resized.resized_replicas, *costs, None)
    if today and advice == "retune":
        row = next(each for each in plan.candidates if each.gpu == today.current_gpu)
    return Advised(
        row.setup, gpus_of(row), row.replicas or 0, row.usd_per_month or 0, row.usd_per_month_fast or 0, row
    )


def _first_screen(plan: Plan) -> Document:
    decision, _, closest = plan.answers[0].partition(". ")
    document = Document(
        f"{plan.model} for {plan.trace} · {plan.plan_id}",
        f"{decision}.",
        "simulated",
        plan.made_at,
        caution=None if plan.measured_runs else "Not verified on a server",
        evidence=[closest] if closest else [],
        warnings=plan.warnings,
    )
    if not plan.candidates:
        return document
    fleet = advised(plan)
    document.decision, document.evidence = _decision(plan, fleet), [_why(plan, fleet)]
    document.key_figures = [*_costs(plan, fleet), _risk(plan, fleet)]
    document.table = _fleets(plan, fleet)
    return document


def brief(plan: Plan) -> Document:
    """What a terminal shows: the decision, its cost and range, each what-if in brief, and the serve line."""
    document = _first_screen(plan)
    if not plan.candidates:
        return replace(document, evidence=[*document.evidence, *plan.answers[1:]])
    fleet = advised(plan)
    document.evidence += [
        *runs_out(plan),
        *other_context(plan),
        *(
            [
                "A few long prompts force this fleet: the page prices a looser limit for those of "
                f"{plan.long_prompts.long_prompt_tokens:,} tokens or more."
            ]
            if plan.long_prompts
            else []
        ),
        *([scaled(plan.scaling)] if plan.scaling else []),
        *([against_an_api(plan, plan.api)] if plan.api else []),
    ]
    if fleet.choice:
        document.commands = [commands_of(fleet.choice)]
    elif plan.current:
        each = counted(fleet.replicas, "replica")
        document.commands = [f"# {each}, with today's line unchanged\n{plan.current.current_serve_command}"]
    return document


def plan_document(store: Store, plan: Plan) -> Document:
    document, rows = _first_screen(plan), plan.candidates
    leaders = _leaders(plan) if rows else []
    document.trust, document.limits = _trust(plan, plan.best), NOT_SHOWN
    document.sections = [Section("The plan in full", plan.answers)]
    if plan.current and (errors := plan.current.current_errors):
        table = Table(("metric", "logged", "predicted", "error %"), [tuple(row.values()) for row in errors])
        document.sections.insert(0, Section("Today's fleet, simulated, against the log", tables=[table]))
    if rows:
        chosen = advised(plan).choice
        document.facts["Flags to change"] = ", ".join((chosen and chosen.changed_flags) or ()) or "None."
        key = "Each row is a setup's best config. Latencies are those of the peak, at the expected step time."
        document.sections += [
            Section("The cheapest deployments", [key], _setups(rows)),
            Section("To start one replica", commands=[*map(commands_of, leaders)]),
        ]
    if out := _ruled_out(plan)[:MOST_SETUPS]:
        document.sections.append(Section("Ruled out", tables=[Table(("setup", "why"), out)]))
    document.sections.append(Section("Terms", _TERMS))
    document.facts["SLO"] = f"{plan.slo.words}."
    if prices := {row.gpu: row for row in leaders or [plan.best] if row.gpu_price_per_hour}:
        sources: dict[str, list[str]] = {}
        for gpu, row in prices.items():
            sources.setdefault(row.price_source, []).append(f"{gpu} ${row.gpu_price_per_hour:,.2f}")
        each = "; ".join(f"{', '.join(gpus)} ({source})" for source, gpus in sources.items())
        document.facts["Price"] = (
            f"For a GPU an hour: {each}. Planned on {day(plan.made_at)}; a month is {HOURS_A_MONTH} hours."
        )
    since, until = plan.period_since, plan.period_until
    whole = trace_traffic(store, plan.trace, plan.trace_version, since, until)
    whose = f"The chosen period of {plan.trace}" if since or until else plan.trace
    document.facts["Traffic"] = (
        (f"{whose} has {whole} " if whole else "")
        + f"The peak that was sized for is {counted(plan.requests, 'request')} "
        + f"({label_words(plan.workload)})."
    )
    return document


def _leaders(plan: Plan) -> list[Choice]:
    """The first setups, with the one that is advised."""
    first, chosen = best_of_each_setup(plan.candidates)[:_FIRST_SETUPS], advised(plan).choice
    return [chosen, *(row for row in first if row is not chosen)] if chosen else first


def _decision(plan: Plan, fleet: Advised) -> str:
    best, today, cost = plan.best, plan.current, f"{dollars(fleet.usd_per_month)} a month"
    if not fleet.setup:
        return f"A tie: stay on today's {fleet.gpus}, at {cost}"
    if today and fleet.choice is not best and best.gpu != today.current_gpu:
        return f"Stay on {today.current_gpu} and run {fleet.gpus}, at {cost}: moving to {best.gpu} is a tie"
    if not fleet.choice:
        return f"Keep today's config and run {fleet.gpus}, at {cost}: retuning it is a tie"
    return f"Run {fleet.gpus}, at {cost}"


def _why(plan: Plan, fleet: Advised) -> str:
    best, today = plan.best, plan.current
    found = [f"It is the cheapest fleet that meets the SLO{grown(plan)}."]
    if fleet.choice is not best:
        found = [
            f"The cheapest fleet that is sure to meet the SLO{grown(plan)} is {gpus_of(best)} at "
            f"{dollars(best.usd_per_month)} a month, which is not worth the change."
        ]
    if fleet.setup and plan.kept_headroom is not None:
        spares = f", and includes {counted(best.spares, 'spare replica')}" if best.spares else ""
        has = (
            f"{fleet.choice.headroom - 1:,.0%}"
            if fleet.choice and fleet.choice.headroom
            else f"at least {plan.kept_headroom:.0%}"
        )
        found.append(f"The advised fleet has {has} headroom{spares}.")
    if today and not today.current_meets_slo:
        worst_hour = today.current_worst_hour_attainment  # which the first release did not store
        missed = 1 - min(today.current_slo_attainment, 1 if worst_hour is None else worst_hour)
        when = (
            f": {share(missed)} of requests are too slow when it is busiest"
            if missed > 1 - plan.slo.attainment
            else ""
        )
        found.append(f"Today's fleet misses the SLO{when}.")
    if fleet.choice and fleet.choice.quality_untested:
        found.append("It uses a lower precision, whose effect on answers was not tested.")
    return " ".join(found)


def _costs(plan: Plan, fleet: Advised) -> list[KeyFigure]:
    def figure(name: str, months: int) -> KeyFigure:
        usd = months * fleet.usd_per_month
        if not plan.current:
            return KeyFigure(
                name,
                dollars(usd),
                f"or {dollars(usd / HOURS_A_MONTH)} an hour" if months == 1 else "at the same prices",
            )
        today = months * (plan.current.current_usd_per_month or 0)
        difference = (
            f"{dollars(abs(usd - today))} {'less' if usd < today else 'more'} than today's {dollars(today)}"
        )
        return KeyFigure(name, dollars(usd), difference if round(usd - today, 2) else "the same as today")

    return [figure("A month", 1), figure("A year", 12)]


def _risk(plan: Plan, fleet: Advised) -> KeyFigure:
    """What could make the cost or the fleet turn out otherwise, the gravest first."""
    row, today, resized = fleet.choice or plan.best, plan.current, plan.resized
    low, high = dollars(fleet.usd_per_month_fast), dollars(fleet.usd_per_month)
    spread = (
        f"It needs {low} to {high} a month, by how fast the GPUs prove to be; the plan takes the slow end."
    )
    if low == high:
        spread = "The cost is the same over the simulator's range."
    if not fleet.setup and resized and 0 < resized.resized_replicas - fleet.replicas <= row.spares:
        needed = counted(resized.resized_replicas, "replica")
        return KeyFigure(
            "Risk", "Too few spares", f"With the spares asked for, today's config needs {needed}."
        )
    if not fleet.setup and (not resized or resized.resized_replicas > fleet.replicas):
        return KeyFigure(
            "Risk",
            "Little margin",
            "Today's fleet misses the SLO if it is slower than simulated, or gets more traffic.",
        )
    if (
        today
        and (
            error := max(
                (abs(each["error_pct"]) for each in today.current_errors if "p95" not in each["metric"]),
                default=0,
            )
        )
        > _FAR_OFF_PCT
    ):
        return KeyFigure(
            "Risk",
            f"{error:.0f}% off today",
            "The simulator is that far from the log's own latencies. Calibrate it before you order.",
        )
    if fleet.choice and row.beside_a_cliff:
        return KeyFigure(
            "Risk", "Exact settings needed", f"A small change of the line breaks the SLO. {spread}"
        )
    return KeyFigure("Risk", "Calibrated" if row.calibrated else "Not measured yet", spread)


def commands_of(row: Choice) -> str:
    """The lines of a fleet, under comments that a shell passes over."""
    count, setup = counted(row.replicas or 0, "replica"), re.sub(r"\s", " ", row.setup)
    router = f", behind a {row.routing} router" if (row.replicas or 0) > 1 else ""
    changed = " ".join(", ".join(row.changed_flags or ["nothing"]).split())
    is_new = changed.count("(added)") == row.serve_command.count(" --") and "(dropped)" not in changed
    comments = f"# {count} of {setup}{router}" + ("" if is_new else f"\n# Changed: {changed}")
    text = f"{comments}\n{row.serve_command}"
    if row.prefill_serve_command:
        text += (
            f"\n# and {counted(row.prefill_replicas, 'replica')} for prefill, behind a proxy that sends each "
            f"request to both pools\n{row.prefill_serve_command}"
        )
    return text


def _headroom(multiple: float | None) -> str | None:
    return f"{multiple - 1:+,.0%}" if multiple else None


def _fleets(plan: Plan, fleet: Advised) -> Table:
    rows: list[tuple[Any, ...]] = [
        (
            "advised" if row is fleet.choice else "cheapest" if row is plan.best else "alternative",
            row.gpu_count,
            f"{row.replicas:,} × {row.setup}"
            + (f" + {row.prefill_replicas} for prefill" if row.prefill_replicas else ""),
            share(row.slo_attainment),
            _headroom(row.headroom),
            dollars(row.usd_per_month),
        )
        for row in _leaders(plan)
    ]
    if (resized := plan.resized) and fleet.setup == RESIZED:
        replicas = f"{resized.resized_replicas:,} × {RESIZED}"
        rows.insert(
            0, ("advised", resized.resized_gpu_count, replicas, None, None, dollars(fleet.usd_per_month))
        )
    if today := plan.current:
        each = (
            f"{today.current_replicas:,} × {today.current_gpu}"
            if today.current_replicas
            else today.current_fleet
        )
        if today.current_replicas and today.current_gpu_count != today.current_replicas:
            each += f", {(today.current_gpu_count or 0) // today.current_replicas} GPUs each"
        room = _headroom(today.current_runs_out_at) if today.current_meets_slo else "misses SLO"
        attained, cost = share(today.current_slo_attainment), dollars(today.current_usd_per_month)
        rows.insert(
            0,
            (
                "today" if fleet.setup else "today, advised",
                today.current_gpu_count,
                each,
                attained,
                room,
                cost,
            ),
        )
    return Table(
        ("fleet", "GPUs", "replicas", "within SLO at peak", "headroom", "a month"), rows
    ).without_empty_columns()


def _setups(rows: list[Choice]) -> list[Table]:
    """The costs and the latencies of ranked candidates: the best setups, and each GPU's best."""
    setups = best_of_each_setup(rows)
    costs = [row.usd_per_hour for row in setups if not row.held_back]
    leaders = {row.gpu: number for number, row in reversed([*enumerate(setups)])}.values()
    shown = [row for number, row in enumerate(setups) if number < MOST_SETUPS or number in leaders]

    def note(row: Choice) -> str:
        if row.held_back:
            return "shorter context" if row.shortens_context else "GPU not measured"
        if row.could_be_cheapest and (row.usd_per_hour or 0) > (costs[0] or 0):
            return "could be cheapest"
        return "beside a cliff" if row.beside_a_cliff else "tie" if costs.count(row.usd_per_hour) > 1 else ""

    def percent(value: float | None) -> str | None:
        return None if value is None else f"{value:.0%}"

    priced = [
        (
            None if row.held_back else costs.index(row.usd_per_hour) + 1,
            row.setup,
            row.gpu_count,
            f"{row.usd_per_month:,.0f}",
            f"{row.usd_per_month_fast:,.0f}",
            f"{row.usd_per_m_output:,.2f}",
            _headroom(row.headroom),
            note(row),
        )
        for row in shown
    ]
    timed = [
        (
            row.setup,
            row.ttft_p95_ms,
            row.tpot_p95_ms,
            share(row.slo_attainment),
            share(row.worst_hour_attainment),
            percent(row.prefix_hit_rate or None),
            percent(row.peak_kv_usage),
            row.limited_by,
        )
        for row in shown
    ]
    return [
        Table(*each).without_empty_columns() for each in ((_COST_COLUMNS, priced), (_LATENCY_COLUMNS, timed))
    ]


def _trust(plan: Plan, best: Choice) -> list[str]:
    facts = []
    held_out = built_in().held_out
    if best.slow_factor == 1:
        facts.append("The step time was given, so the figures have no range.")
    elif best.calibrated:
        facts.append(
            f"The step time of {best.gpu} is calibrated on your own runs; the slow end takes "
            f"{best.slow_factor:.2f} times as long."
        )
    else:
        facts.append(
            "The step time is not calibrated. On public measurements that it had not seen, its median "
            "error was "
            f"{held_out['tpot']:.0f}% for TPOT and {held_out['ttft']:.0f}% for TTFT, and one in five fell "
            f"outside the range, whose slow end takes {best.slow_factor:.2f} times as long."
        )
        facts[-1] += f" Here, {best.evidence}." if best.evidence else ""
    if plan.current and (errors := [row["error_pct"] for row in plan.current.current_errors]):
        facts.append(
            f"Today's fleet, simulated, is off the log's own latencies by {min(errors):+.0f}% to "
            f"{max(errors):+.0f}%."
        )
    elif not plan.measured_runs:
        facts.append(
            "Nothing in this plan was checked against a server. `tracefit plan --verify` writes the "
            "experiments."
        )
    return facts


def _ruled_out(plan: Plan) -> list[tuple[str, str | None]]:
    """Each setup of a stored plan that misses the SLO or cannot win, closest first, with the reason."""
    met = {row.setup for row in plan.candidates}
    return [(row.setup, row.reason) for row in best_of_each_setup(plan.choices) if row.setup not in met]

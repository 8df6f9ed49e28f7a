"""A plan in words: its document, and the sentences that are stored with it."""

import shlex
from collections.abc import Iterator
from typing import Any

from tracefit.analysis.document.model import (
    Document,
    Section,
    Table,
    counted,
    day,
    dollars,
    label_words,
    share,
)
from tracefit.analysis.planning.record import (
    ApiCost,
    Choice,
    CurrentFleet,
    LongPrompts,
    Plan,
    Resized,
    Saving,
    Scaling,
    WholeLog,
    best_of_each_setup,
)
from tracefit.analysis.planning.space import Problem, Space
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


_ROUTERS = {
    "round-robin": "a round-robin router",
    "random": "a router that picks at random, such as a plain Kubernetes Service",
    "least-loaded": "a least-loaded router",
    "sticky": "a sticky router, which keeps each session on one replica",
    "prefix-aware": "a prefix-aware router, which sends a request where its prefix is cached",
}
_NOTABLE_REUSE = 0.05


_TABLE_COLUMNS = (
    "rank", "setup", "replicas", "GPUs", "router", "$/month", "$/M output", "p95 TTFT ms", "p95 TPOT ms",
    "SLO met, peak", "worst hour", "cache hits", "KV used", "headroom", "limited by", "note",
)  # fmt: skip
_TABLE_KEY = (
    "Each row is a setup's best config. Replicas and costs hold at the slow end of the simulator's range; "
    "the other figures are for the expected step time."
)


def plan_document(store: Store, plan: Plan) -> Document:
    rows, best = plan.candidates, plan.best
    leaders = best_of_each_setup(rows)[:_FIRST_SETUPS]
    decision, _, closest = plan.answers[0].partition(". ")
    summary = Document(
        f"{plan.model} for {plan.trace} · {plan.plan_id}",
        f"{decision}.",
        "simulated",
        plan.made_at,
        caution=None if plan.measured_runs else "Not verified on a server",
        evidence=[closest] if closest else [],
        trust=_trust(plan, best),
        warnings=plan.warnings,
        sections=[Section("The plan in full", plan.answers)],
        limits=_NOT_SHOWN,
    )
    if plan.current and (errors := plan.current.current_errors):
        table = Table(("metric", "logged", "predicted", "error %"), [tuple(row.values()) for row in errors])
        summary.sections.insert(0, Section("Today's fleet, simulated, against the log", tables=[table]))
    if rows:
        summary.decision = f"Run {_fleet_of(best, best.replicas)}, at {dollars(best.usd_per_month)} a month"
        summary.evidence = [" ".join(_evidence(plan, best))]
        summary.table = _fleets(plan, leaders)
        summary.facts["Flags to change"] = ", ".join(best.changed_flags or ()) or "None."
        candidates = Table(_TABLE_COLUMNS, _setups(rows)).without_empty_columns()
        commands = [
            f"# {row.setup}\n{row.serve_command}"
            + (f"\n# and for prefill\n{row.prefill_serve_command}" if row.prefill_serve_command else "")
            for row in leaders
        ]
        summary.sections += [
            Section("The cheapest deployments", [_TABLE_KEY], [candidates]),
            Section("To start one replica", [*map(_changes, leaders)], commands=commands),
        ]
    if out := _ruled_out(plan)[:MOST_SETUPS]:
        summary.sections.append(Section("Ruled out", tables=[Table(("setup", "why"), out)]))
    summary.facts["SLO"] = f"{plan.slo.words}."
    if prices := {row.gpu: row for row in leaders or [best] if row.gpu_price_per_hour}:
        sources: dict[str, list[str]] = {}
        for gpu, row in prices.items():
            sources.setdefault(row.price_source, []).append(f"{gpu} ${row.gpu_price_per_hour:,.2f}")
        each = "; ".join(f"{', '.join(gpus)} ({source})" for source, gpus in sources.items())
        summary.facts["Price"] = (
            f"For a GPU an hour: {each}. Planned on {day(plan.made_at)}; a month is {HOURS_A_MONTH} hours."
        )
    since, until = plan.period_since, plan.period_until
    whole = trace_traffic(store, plan.trace, plan.trace_version, since, until)
    whose = f"The chosen period of {plan.trace}" if since or until else plan.trace
    summary.facts["Traffic"] = (
        (f"{whose} has {whole} " if whole else "")
        + f"The peak that was sized for is {counted(plan.requests, 'request')} "
        + f"({label_words(plan.workload)})."
    )
    return summary


def _changes(row: Choice) -> str:
    basis = (
        "calibrated" if row.calibrated else "given step time" if row.slow_factor == 1 else "not calibrated"
    )
    return f"{row.setup} ({basis}). Changed: {', '.join(row.changed_flags or ()) or 'nothing'}"


def _grown(plan: Plan) -> str:
    users = f" with {plan.growth:g}× the users" if plan.growth != 1 else ""
    return users + (f" at {plan.speed:g}× the logged speed" if plan.speed != 1 else "")


def _evidence(plan: Plan, best: Choice) -> list[str]:
    found = [f"It is the cheapest deployment that meets the SLO{_grown(plan)}."]
    if best.spares:
        found.append(f"That includes {counted(best.spares, 'spare replica')}.")
    if plan.saving and plan.saving.verdict == "tie":
        found.append("Against today's fleet it is a tie, within the simulator's range.")
    elif plan.saving:
        saving = plan.saving.saving_usd_per_month
        found.append(
            f"It costs {dollars(abs(saving))} a month {'less' if saving > 0 else 'more'} than today."
        )
    if best.replicas_fast != best.replicas:
        found.append(
            f"That is the slow end of the simulator's range; its fast end needs "
            f"{counted(best.replicas_fast or 0, 'replica')}, at {dollars(best.usd_per_month_fast)}."
        )
    if best.quality_untested:
        found.append("The star marks a lower precision, whose effect on answers was not tested.")
    return found


def _fleets(plan: Plan, leaders: list[Choice]) -> Table:
    rows = [
        (
            "GPU not measured" if row.held_back else "alternative" if number else "plan",
            f"{row.replicas:,} × {row.setup}"
            + (f", and {row.prefill_replicas} for prefill" if row.prefill_replicas else ""),
            share(row.slo_attainment),
            share(row.worst_hour_attainment) if (plan.hours or 1) > 1 else None,
            True,
            dollars(row.usd_per_month),
        )
        for number, row in enumerate(leaders)
    ]
    if current := plan.current:
        worst = share(current.current_worst_hour_attainment) if (plan.hours or 1) > 1 else None
        attained, cost = share(current.current_slo_attainment), dollars(current.current_usd_per_month)
        rows.insert(0, ("today", current.current_fleet, attained, worst, current.current_meets_slo, cost))
    columns = ("config", "fleet", "within SLO at the peak", "in the worst hour", "meets SLO", "a month")
    return Table(columns, rows).without_empty_columns()


def _trust(plan: Plan, best: Choice) -> list[str]:
    facts = [f"{counted(plan.simulated + plan.reused, 'candidate')} were weighed in simulation."]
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


def _setups(rows: list[Choice]) -> list[tuple[Any, ...]]:
    """Rows for `_TABLE_COLUMNS`, from ranked candidates: the best setups, and each GPU's best."""
    setups = best_of_each_setup(rows)
    costs = [row.usd_per_hour for row in setups if not row.held_back]
    leaders = {row.gpu: number for number, row in reversed([*enumerate(setups)])}.values()

    def note(row: Choice) -> str:
        if row.held_back:
            return "GPU not measured"
        if row.could_be_cheapest and (row.usd_per_hour or 0) > (costs[0] or 0):
            return "could be cheapest"
        return "tie" if costs.count(row.usd_per_hour) > 1 else ""

    def percent(value: float | None, digits: int) -> str | None:
        return None if value is None else f"{value:.{digits}%}"

    return [
        (
            None if row.held_back else costs.index(row.usd_per_hour) + 1,
            row.setup,
            row.replicas,
            row.gpu_count,
            row.routing if row.replicas != 1 else None,
            f"{row.usd_per_month:,.0f}",
            f"{row.usd_per_m_output:,.2f}",
            row.ttft_p95_ms,
            row.tpot_p95_ms,
            percent(row.slo_attainment, 1),
            percent(row.worst_hour_attainment, 1),
            percent(row.prefix_hit_rate, 0),
            percent(row.peak_kv_usage, 0),
            f"{row.headroom:.2f}×" if row.headroom else None,
            row.limited_by,
            note(row),
        )
        for number, row in enumerate(setups)
        if number < MOST_SETUPS or number in leaders
    ]


def _fleet_of(row: Choice, count: int | None) -> str:
    count, prefill = count or 0, row.prefill_replicas
    each = row.gpus_per_replica or row.tensor_parallel_size
    gpus = count * each + (row.prefill_gpu_count or prefill * each)
    pool = f" and {prefill:,} more for prefill" if prefill else ""
    return f"{counted(count, 'replica')} of {row.setup}{pool}, {counted(gpus, 'GPU')} in all"


def _ruled_out(plan: Plan) -> list[tuple[str, str | None]]:
    """Each setup of a stored plan that misses the SLO or cannot win, closest first, with the reason."""
    met = {row.setup for row in plan.candidates}
    return [(row.setup, row.reason) for row in best_of_each_setup(plan.choices) if row.setup not in met]


def answers(plan: Plan, problem: Problem) -> list[str]:
    """The first sentence is the answer, and each what-if adds its own."""
    rows, best = plan.choices, plan.choices[0]
    found = [*(_cheapest(plan, rows, problem.space) if best.rank else _closest(best))]
    found += _held_back(rows)
    found += _gpus_without_an_answer(rows, problem.space)
    if plan.long_prompts:
        found += _long_prompts(plan.long_prompts, best)
    if plan.current:
        found += _against_today(plan, plan.current, best)
    if plan.scaling:
        found += _autoscaling(plan.scaling, best)
    elif problem.question.hourly and best.rank:
        found.append("Autoscaling is not simulated for a fleet of two pools.")
    if plan.api:
        found.append(_against_an_api(plan.api, best))
    return found


def _cheapest(plan: Plan, rows: list[Choice], space: Space) -> Iterator[str]:
    best = rows[0]
    spares = f" ({best.spares:,} of them spare)" if best.spares else ""
    spread = "The same number is needed across the simulator's range."
    if best.replicas_fast != best.replicas:
        spread = (
            f"That is the slow end of the simulator's range: {best.replicas_expected:,} at its middle "
            f"({dollars(best.usd_per_month_expected)}), {best.replicas_fast:,} at its fast end "
            f"({dollars(best.usd_per_month_fast)})."
        )
    yield (
        f"The cheapest deployment that meets the SLO{_grown(plan)} is {_fleet_of(best, best.replicas)}"
        f"{spares}, at {dollars(best.usd_per_month)} a month (${best.usd_per_hour:,.2f} an hour). {spread}"
    )
    if best.slow_factor != 1:
        yield f"At the slow end a step takes {best.slow_factor:.2f} times as long: {best.evidence}."
    assert plan.whole_log and plan.safe, "a plan with an answer has both"
    yield _every_hour(plan, plan.whole_log)
    yield from _router(rows)
    low, high = plan.safe.safe_max_num_seqs_low, plan.safe.safe_max_num_seqs_high
    safe = f"it meets the SLO with any from {low:,} to {high:,}"
    if low == high:
        safe = "the next values tried on either side miss the SLO, so the margin is thin"
    yield f"Run it with max_num_seqs {best.max_num_seqs:,}; {safe}."
    if best.max_model_len < space.usual_max_model_len and not space.pinned.max_model_len:
        yield (
            f"It shortens the context from {space.usual_max_model_len:,} to {best.max_model_len:,} "
            f"tokens, so longer requests will be refused; the log's longest has {plan.longest_request:,}. "
            "To keep the context, pin --max-model-len."
        )
    rivals = [row for row in best_of_each_setup(rows)[1:] if row.could_be_cheapest and not row.held_back]
    if tied := [row.setup for row in rivals if row.rank == 1]:
        yield f"It ties with {', '.join(tied)} at the same cost."
    if close := [row.setup for row in rivals if row.rank != 1]:
        yield (
            f"Within the range, {', '.join(close)} could be cheaper. Only a measurement can tell: see "
            "--verify."
        )


def _every_hour(plan: Plan, whole: WholeLog) -> str:
    text = f"Simulated over the whole log, {whole.whole_slo_attainment:.1%} of requests meet the SLO"
    if classes := whole.class_attainments:
        shares = (f"{each['name']}: {each['attainment']:.1%}" for each in classes)
        text += f" ({'; '.join(shares)})"
    if plan.hours == 1:
        return f"{text}. The log covers no more than an hour, so check that it is your hardest."
    text += (
        f". The worst of its {plan.hours:,} hours is hour {whole.worst_hour:,}, counted from 0, with "
        f"{whole.worst_hour_attainment:.1%} of {counted(whole.worst_hour_requests, 'request')}"
    )
    lenient = whole.worst_hour_attainment < plan.slo.attainment - 1e-9 and not classes
    return text + ("; an hour with so few may have one miss." if lenient else ".")


def _router(rows: list[Choice]) -> Iterator[str]:
    best = rows[0]
    hits = f"{best.prefix_hit_rate:.0%} of the peak's prompt tokens hit the prefix cache"
    if best.replicas == 1 and not best.prefill_replicas:
        yield "One replica needs no router." + (f" {hits}." if best.prefix_hit_rate else "")
        return
    text = f"Put it behind {_ROUTERS[best.routing]}" + (f": {hits}" if best.prefix_hit_rate else "") + "."
    others: dict[str, Choice] = {}
    for row in rows:
        if row.setup == best.setup and row.routing != best.routing and not row.dropped:
            others.setdefault(row.routing, row)
    for name, row in others.items():
        needs = f"it needs {counted(row.replicas or 0, 'replica')}, with {row.prefix_hit_rate:.0%} hits"
        text += f" With {name} routing {needs if row.replicas else 'it is not sure to meet the SLO'}."
    yield text


def _held_back(rows: list[Choice]) -> Iterator[str]:
    row = next((row for row in rows if row.held_back and row.rank), None)
    if row and row.could_be_cheapest:
        yield (
            f"By its data sheet alone, {_fleet_of(row, row.replicas)}, would cost "
            f"{dollars(row.usd_per_month)} a month. Nothing was measured on that GPU, so it is not the "
            f"answer. Calibrate it, or ask for it with --gpu {row.gpu}."
        )


def _gpus_without_an_answer(rows: list[Choice], space: Space) -> Iterator[str]:
    for gpu in (each.name for each in space.gpus if each.name in space.asked_for):
        closest = next(row for row in rows if row.gpu == gpu)
        if not closest.rank and closest is not rows[0]:
            yield (f"No fleet of {gpu} is sure to meet the SLO. Closest is {closest.setup}. {closest.reason}")


def _closest(row: Choice) -> Iterator[str]:
    if row.limited_by == "start-up":
        yield f"Nothing meets the SLO, because vLLM would start no candidate. {row.reason}"
        return
    count, remedy = row.replicas_expected, "Loosen the SLO, or try other GPUs or --lower-precision."
    what = (
        f"{_fleet_of(row, count)}, at {dollars(row.usd_per_month_expected)} a month" if count else row.setup
    )
    yield (
        f"Nothing {'is sure to meet' if count else 'meets'} the SLO. Closest is {what}, limited by "
        f"{row.limited_by}. {row.reason}"
    )
    yield from [] if count else [remedy]


def _long_prompts(found: LongPrompts, best: Choice) -> Iterator[str]:
    tokens, limit_ms = found.long_prompt_tokens, found.long_prompt_ttft_ms
    effect = "put the SLO out of reach"
    if best.rank:
        effect = f"force this fleet, whose KV cache is at most {best.peak_kv_usage:.0%} in use"
    yield (
        f"A few long prompts {effect}: the {found.long_prompt_share:.1%} that have {tokens:,} tokens or "
        f"more. A [[slo.class]] with min_prompt_tokens = {tokens} and ttft_ms = {limit_ms:.0f} in --slo "
        "FILE.toml gives them longer. Plan again with it to search every setup; these were tried."
    )
    for each in found.long_prompt_alternatives:
        if each["replicas"]:
            yield (
                f"With {each['name']}: {counted(each['replicas'], 'replica')}, {each['gpu_count']:,} × "
                f"{best.gpu}, at {dollars(each['usd_per_month'])} a month ({shlex.join(each['flags'])})."
            )
        else:
            yield f"With {each['name']}, no number of replicas meets the SLO."


def _against_today(plan: Plan, current: CurrentFleet, best: Choice) -> Iterator[str]:
    state = "meets" if current.current_meets_slo else "MISSES"
    worst = f" and {current.current_worst_hour_attainment:.1%} of its worst hour's" if plan.hours != 1 else ""
    yield (
        f"Today's fleet ({current.current_fleet}) costs {dollars(current.current_usd_per_month)} a month, "
        f"and in simulation {state} the SLO, with {current.current_slo_attainment:.1%} of the peak's "
        f"requests{worst}."
    )
    if not (saving := plan.saving):
        return
    slow, expected, fast = (
        saving.saving_usd_per_month,
        saving.saving_usd_per_month_expected,
        saving.saving_usd_per_month_fast,
    )
    sign = -1 if saving.verdict == "dearer" else 1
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
        f"{verdict[saving.verdict]}. It breaks even at ${saving.break_even_gpu_price:,.2f} an hour for "
        f"each {best.gpu}."
    )
    steps = {
        "Resizing today's config": saving.saving_by_resizing,
        "retuning its layout, flags and router": saving.saving_by_retuning,
        "moving to another GPU": saving.saving_by_moving,
    }
    parts = (f"{words} {'adds' if usd < 0 else 'saves'} {dollars(abs(usd))}" for words, usd in steps.items())
    yield f"{'; '.join(parts)}."
    yield _against_resizing(saving, plan.resized, best)


def _against_resizing(saving: Saving, resized: Resized | None, best: Choice) -> str:
    if not resized:
        return f"Resizing alone is not sure to bring today's config within the SLO. {saving.resized_reason}"
    counts = sorted({resized.resized_replicas_fast, resized.resized_replicas})
    costs = sorted({resized.resized_usd_per_month_fast, resized.resized_usd_per_month})
    relation = {
        "cheaper": "The plan is cheaper than that over the whole range",
        "dearer": "The plan costs more than that over the whole range",
        "tie": "The plan's cost overlaps with that, so it is not shown to beat resizing: a tie",
    }
    return (
        f"Merely resized, today's config needs {' to '.join(map(str, counts))} "
        f"replica{'s' if counts[-1] > 1 else ''}, at {' to '.join(map(dollars, costs))} a month. "
        f"{relation[resized.resized_verdict]}. At the slow end they break even at "
        f"${resized.resized_break_even_gpu_price:,.2f} an hour for each {best.gpu}."
    )


def _autoscaling(scaling: Scaling, best: Choice) -> Iterator[str]:
    hourly, fixed = scaling.hourly_replicas, best.usd_per_month or 0
    span = " to ".join(f"{count:,}" for count in sorted({min(hourly), max(hourly)}))

    def attained(overall: float, worst_hour: float) -> str:
        return f"{overall:.1%} of requests meet the SLO, and {worst_hour:.1%} in the worst hour"

    scheduled = attained(scaling.hourly_slo_attainment, scaling.hourly_worst_hour_attainment)
    autoscaled = attained(scaling.autoscaled_slo_attainment, scaling.autoscaled_worst_hour_attainment)
    yield (
        f"Scaled hour by hour ({span} replicas) on a schedule known beforehand, it costs "
        f"{dollars(scaling.hourly_usd_per_month)} a month against {dollars(fixed)} for a fixed fleet, cold "
        f"starts of {scaling.cold_start_s:g} s included; {scheduled}."
    )
    yield (
        f"An autoscaler that keeps {scaling.autoscaled_target_requests:.3g} requests in flight on each "
        f"replica, with a lag of {scaling.scale_lag_s:g} s, costs "
        f"{dollars(scaling.autoscaled_usd_per_month)} a month and "
        f"{'meets' if scaling.autoscaled_meets_slo else 'MISSES'} the SLO: "
        f"{autoscaled}, after {counted(scaling.autoscaled_cold_starts, 'cold start')}."
    )
    yield (
        f"If reserved GPUs cost {100 * scaling.reserved_discount:g}% less (--reserved-discount), reserve "
        f"{counted(scaling.reserved_replicas, 'replica')} and rent the rest of the schedule on demand: "
        f"{dollars(scaling.reserved_usd_per_month)} a month, against "
        f"{dollars(fixed * (1 - scaling.reserved_discount))} for reserving the whole fixed fleet."
    )


def _against_an_api(api: ApiCost, best: Choice) -> str:
    text = f"The API costs {dollars(api.api_usd_per_month)} a month for this traffic"
    if api.api_cached_share is not None:
        text += f", if the {api.api_cached_share:.0%} of prompt tokens that repeat all get its cached price"
    elif api.repeated_prefix_share > _NOTABLE_REUSE:
        text += (
            f", with no cached price, though {api.repeated_prefix_share:.0%} of prompt tokens repeat: "
            "give it as --api-price INPUT/OUTPUT/CACHED"
        )
    if not (ratio := api.api_break_even):
        return f"{text}."
    beyond = ", which is more than that fleet is shown to carry" if ratio > (best.headroom or 1) else ""
    return (
        f"{text}. The {'fleet' if ratio < 1 else 'API'} is cheaper: they break even at {ratio:,.2f}× the "
        f"traffic{beyond}."
    )

"""The sentences that are stored with a plan: its answer, and what each what-if found."""

import shlex
from collections.abc import Iterator

from tracefit.analysis.document.model import cell, counted, dollars, share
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

_ROUTERS = {
    "round-robin": "a round-robin router",
    "random": "a router that picks at random, such as a plain Kubernetes Service",
    "least-loaded": "a least-loaded router",
    "sticky": "a sticky router, which keeps each session on one replica",
    "prefix-aware": "a prefix-aware router, which sends a request where its prefix is cached",
}
_NOTABLE_REUSE = 0.05


def grown(plan: Plan) -> str:
    users = f" with {plan.growth:g}× the users" if plan.growth != 1 else ""
    return users + (f" at {plan.speed:g}× the logged speed" if plan.speed != 1 else "")


def token_words(count: float) -> str:
    """Such as `1.2 billion tokens`."""
    size, word = next(
        each
        for each in ((1e12, "trillion"), (1e9, "billion"), (1e6, "million"))
        if count >= each[0] or each[0] == 1e6
    )
    return f"{cell(float(f'{count / size:.3g}'))} {word} tokens"


def _fleet_of(row: Choice, count: int | None) -> str:
    count, prefill = count or 0, row.prefill_replicas
    each = row.gpus_per_replica or row.tensor_parallel_size
    gpus = count * each + (row.prefill_gpu_count or prefill * each)
    pool = f" and {prefill:,} more for prefill" if prefill else ""
    return f"{counted(count, 'replica')} of {row.setup}{pool}, {counted(gpus, 'GPU')} in all"


def answers(plan: Plan, problem: Problem) -> list[str]:
    """The first sentence is the answer, and each what-if adds its own."""
    rows, best = plan.choices, plan.choices[0]
    found = [*(_cheapest(plan, rows, problem) if best.rank else _closest(best))]
    found += other_context(plan)
    found += _gpus_without_an_answer(rows, problem.space)
    if plan.long_prompts:
        found += _long_prompts(plan.long_prompts, best)
    if plan.current:
        found += _against_today(plan, plan.current, best)
        found += runs_out(plan)
    if plan.scaling:
        found += _autoscaling(plan.scaling, best)
    elif problem.question.hourly and best.rank:
        found.append("Autoscaling is not simulated for a fleet of two pools.")
    if plan.api:
        found.append(against_an_api(plan, plan.api))
    return found


def _cheapest(plan: Plan, rows: list[Choice], problem: Problem) -> Iterator[str]:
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
        f"The cheapest deployment that meets the SLO{grown(plan)} is {_fleet_of(best, best.replicas)}"
        f"{spares}, at {dollars(best.usd_per_month)} a month (${best.usd_per_hour:,.2f} an hour). {spread}"
    )
    if best.slow_factor != 1:
        yield f"At the slow end a step takes {best.slow_factor:.2f} times as long: {best.evidence}."
    assert plan.whole_log and plan.safe, "a plan with an answer has both"
    yield _every_hour(plan, plan.whole_log, is_window=bool(problem.question.selection.window))
    yield (
        f"At the expected step time the traffic can come {(best.headroom or 1) - 1:.0%} faster, and then the "
        f"limit is {best.limited_by}. The plan keeps at least {plan.kept_headroom:.0%} (--headroom)."
    )
    if plan.peak_itl_p99_ms:
        yield (
            f"On the peak, ITL is {plan.peak_itl_p50_ms:,.1f} ms at the median and "
            f"{plan.peak_itl_p99_ms:,.1f} ms at p99."
        )
    if best.rented_gpus != best.gpu_count and not best.prefill_pool:
        yield (
            f"It is billed for {counted(best.rented_gpus or 0, 'rented GPU')}: the owned ones are used "
            "first, and the rest come in whole nodes."
        )
    if best.usd_per_month_spot is not None:
        yield (
            f"On spot GPUs it would cost {dollars(best.usd_per_month_spot)} a month, but the SLO is missed "
            "whenever the provider takes back more than the spares."
        )
    yield from _router(rows)
    low, high = plan.safe.safe_max_num_seqs_low, plan.safe.safe_max_num_seqs_high
    safe = f"it meets the SLO with any from {low:,} to {high:,}"
    if low == high:
        safe = "the next values tried on either side miss the SLO, so the margin is thin"
    yield f"Run it with max_num_seqs {best.max_num_seqs:,}; {safe}."
    if best.beside_a_cliff:
        yield (
            "Keep max_num_seqs and the token budget as they are: a quarter more or less breaks the SLO by "
            "far."
        )
    rivals = [row for row in best_of_each_setup(rows)[1:] if row.could_be_cheapest and not row.held_back]
    if tied := [row.setup for row in rivals if row.rank == 1]:
        yield f"It ties with {', '.join(tied)} at the same cost."
    if close := [row.setup for row in rivals if row.rank != 1]:
        yield (
            f"Within the range, {', '.join(close)} could be cheaper. Only a measurement can tell: see "
            "--verify."
        )


def _every_hour(plan: Plan, whole: WholeLog, *, is_window: bool) -> str:
    what = "the chosen window alone" if is_window else "the whole log"
    text = f"Simulated over {what}, {whole.whole_slo_attainment:.1%} of requests meet the SLO"
    if classes := whole.class_attainments:
        shares = (f"{each['name']}: {each['attainment']:.1%}" for each in classes)
        text += f" ({'; '.join(shares)})"
    if is_window:
        return f"{text}. To check every hour of the log, drop --window."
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


def other_context(plan: Plan) -> Iterator[str]:
    """What a shorter context would save, or that the answer has one."""
    best, longest = plan.best, f"the log's longest request has {plan.longest_request:,}"
    if best.rank and best.shortens_context:
        yield (
            "No fleet with the full context meets the SLO, so the line shortens it to "
            f"{best.max_model_len:,} "
            f"tokens. Longer requests will be refused; {longest}."
        )
        return
    row = next((row for row in plan.candidates if row.shortens_context), None)
    if row and (saving := (best.usd_per_month or 0) - (row.usd_per_month or 0)) > 0:
        yield (
            f"A context of {row.max_model_len:,} tokens in place of {best.max_model_len:,} would save "
            f"{dollars(saving)} a month, with {row.gpu_count:,} × {row.gpu}; {longest}. To take it, add "
            f"--max-model-len {row.max_model_len}."
        )


def runs_out(plan: Plan) -> Iterator[str]:
    if plan.current and (volume := plan.current.current_runs_out_at) and plan.tokens_per_month:
        yield (
            f"Today's fleet runs out at {volume:,g}× the planned traffic, which is "
            f"{token_words(volume * plan.tokens_per_month)} a month."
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
    in_an_hour = share(1 - (current.current_worst_hour_attainment or 0))
    yield (
        f"Today's fleet of {counted(current.current_gpu_count or 0, f'{current.current_gpu} GPU')} costs "
        f"{dollars(current.current_usd_per_month)} a month, and in simulation {state} the SLO: "
        f"{share(1 - current.current_slo_attainment)} of the peak's requests are over its limits"
        + (f", and {in_an_hour} of those in its worst hour." if plan.hours != 1 else ".")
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
        "cheaper": f"The cheapest fleet saves {amount}",
        "dearer": f"The cheapest fleet costs more, by {amount}",
        "tie": f"It is a tie: the saving is {amount}",
    }
    yield f"{verdict[saving.verdict]}.{_breaks_even(saving.break_even_gpu_price, best)}"
    steps = {
        "Resizing today's config": saving.saving_by_resizing,
        "retuning its layout, flags and router": saving.saving_by_retuning,
        "moving to another GPU": saving.saving_by_moving,
    }
    parts = (f"{words} {'adds' if usd < 0 else 'saves'} {dollars(abs(usd))}" for words, usd in steps.items())
    yield f"{'; '.join(parts)}."
    yield _against_resizing(saving, plan.resized, best)


def _breaks_even(price: float | None, best: Choice) -> str:
    return "" if price is None else f" They break even at ${price:,.2f} an hour for each rented {best.gpu}."


def _against_resizing(saving: Saving, resized: Resized | None, best: Choice) -> str:
    if not resized:
        return f"Resizing alone is not sure to bring today's config within the SLO. {saving.resized_reason}"
    counts = sorted({resized.resized_replicas_fast, resized.resized_replicas})
    costs = sorted({resized.resized_usd_per_month_fast, resized.resized_usd_per_month})
    relation = {
        "cheaper": "The cheapest fleet beats that over the whole range",
        "dearer": "The cheapest fleet costs more than that over the whole range",
        "tie": "The cheapest fleet is not shown to beat that by more than 5%: a tie",
    }
    return (
        f"Merely resized, today's config needs {' to '.join(map(str, counts))} "
        f"replica{'s' if counts[-1] > 1 else ''}, at {' to '.join(map(dollars, costs))} a month. "
        f"{relation[resized.resized_verdict]}.{_breaks_even(resized.resized_break_even_gpu_price, best)}"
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
        f"An autoscaler between {scaling.autoscaled_min_replicas:,} and {scaling.autoscaled_max_replicas:,} "
        f"replicas that keeps {scaling.autoscaled_target_requests:.3g} requests in flight on each "
        f"replica, with a lag of {scaling.scale_lag_s:g} s, costs "
        f"{dollars(scaling.autoscaled_usd_per_month)} a month and "
        f"{'meets' if scaling.autoscaled_meets_slo else 'MISSES'} the SLO: "
        f"{autoscaled}, after {counted(scaling.autoscaled_cold_starts, 'cold start')}."
    )
    spot = scaling.spot_usd_per_month
    yield (
        f"With reserved GPUs at {100 * scaling.reserved_discount:g}% less, reserve "
        f"{counted(scaling.reserved_replicas, 'replica')} and rent the rest of the schedule on demand: "
        f"{dollars(scaling.reserved_usd_per_month)} a month."
        + ("" if spot is None else f" With the rest on spot GPUs, which may be taken back: {dollars(spot)}.")
    )


def scaled(scaling: Scaling) -> str:
    """Autoscaling in one line."""
    return (
        f"Scaled on a schedule it costs {dollars(scaling.hourly_usd_per_month)} a month, or "
        f"{dollars(scaling.reserved_usd_per_month)} with {counted(scaling.reserved_replicas, 'replica')} "
        "reserved. "
        f"An autoscaler between {scaling.autoscaled_min_replicas} and {scaling.autoscaled_max_replicas} "
        "replicas "
        f"costs {dollars(scaling.autoscaled_usd_per_month)} and "
        f"{'meets' if scaling.autoscaled_meets_slo else 'MISSES'} the SLO."
    )


def against_an_api(plan: Plan, api: ApiCost) -> str:
    usd, fixed = api.api_usd_per_month, plan.best.usd_per_month
    text = f"The API costs {dollars(usd)} a month for this traffic"
    if api.api_cached_share is not None:
        text += f", if the {api.api_cached_share:.0%} of prompt tokens that repeat all get its cached price"
    elif api.repeated_prefix_share > _NOTABLE_REUSE:
        text += (
            f", with no cached price, though {api.repeated_prefix_share:.0%} of prompt tokens repeat: "
            "give it as --api-price INPUT/OUTPUT/CACHED"
        )
    if fixed is None:
        return f"{text}."
    reserved = plan.scaling.reserved_usd_per_month if plan.scaling else None
    if fixed <= usd:
        text += ". The fleet is cheaper."
    elif reserved is not None and reserved < usd:
        text += (
            f". That is less than the fixed fleet, but more than the {dollars(reserved)} of the schedule "
            "with reserved GPUs."
        )
    else:
        text += ". The API is cheaper."
    if api.api_break_even is None:
        return (
            f"{text} There is no volume from which a fixed fleet stays cheaper (sized up to "
            f"{api.api_compared_up_to:,g}× this traffic)."
        )
    if not api.api_break_even:
        return f"{text} With the GPUs that you own, self-hosting is cheaper at any volume."
    return (
        f"{text} A fixed fleet stays cheaper from {token_words(api.api_break_even_tokens_per_month or 0)} a "
        "month, "
        f"which is {api.api_break_even:,g}× this traffic."
    )

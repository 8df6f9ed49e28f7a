"""A plan's answer in sentences. The first is the answer, and each what-if adds its own."""

import shlex
from collections.abc import Iterator, Sequence

from tracefit.analysis.document.model import counted, dollars
from tracefit.analysis.planning.wording import Row, best_of_each_setup, fleet_of, setup_of

_ROUTERS = {
    "round-robin": "a round-robin router",
    "least-loaded": "a least-loaded router",
    "sticky": "a sticky router, which keeps each session on one replica",
    "prefix-aware": "a prefix-aware router, which sends a request where its prefix is cached",
}
_NOTABLE_REUSE = 0.05


def answers(plan: Row, rows: Sequence[Row]) -> list[str]:
    best = rows[0]
    found = [*(_cheapest(plan, rows) if best["rank"] else _closest(best))]
    found += _held_back(rows)
    found += _gpus_without_an_answer(plan, rows)
    if plan.get("long_prompt_alternatives"):
        found += _long_prompts(plan, best)
    if plan["current_fleet"]:
        found += _against_today(plan, best)
    if plan.get("hourly_replicas"):
        found += _autoscaling(plan, best)
    elif plan["asked_hourly"] and best["rank"]:
        found.append("Autoscaling is not simulated for a fleet of two pools.")
    if plan.get("api_usd_per_month") is not None:
        found.append(_against_an_api(plan, best))
    return found


def _cheapest(plan: Row, rows: Sequence[Row]) -> Iterator[str]:
    best = rows[0]
    grown = f" with {plan['growth']:g}× the users" if plan["growth"] != 1 else ""
    grown += f" at {plan['speed']:g}× the logged speed" if plan["speed"] != 1 else ""
    spares = f" ({best['spares']:,} of them spare)" if best["spares"] else ""
    spread = "The same number is needed across the simulator's range."
    if best["replicas_fast"] != best["replicas"]:
        spread = (
            f"That is the slow end of the simulator's range: {best['replicas_expected']:,} at its middle "
            f"({dollars(best['usd_per_month_expected'])}), {best['replicas_fast']:,} at its fast end "
            f"({dollars(best['usd_per_month_fast'])})."
        )
    yield (
        f"The cheapest deployment that meets the SLO{grown} is {fleet_of(best, best['replicas'])}{spares}, "
        f"at {dollars(best['usd_per_month'])} a month (${best['usd_per_hour']:,.2f} an hour). {spread}"
    )
    if best["slow_factor"] != 1:
        yield f"At the slow end a step takes {best['slow_factor']:.2f} times as long: {best['evidence']}."
    yield _every_hour(plan)
    yield from _router(rows)
    low, high = plan["safe_max_num_seqs_low"], plan["safe_max_num_seqs_high"]
    safe = f"it meets the SLO with any from {low:,} to {high:,}"
    if low == high:
        safe = "the next values tried on either side miss the SLO, so the margin is thin"
    yield f"Run it with max_num_seqs {best['max_num_seqs']:,}; {safe}."
    if best["max_model_len"] < plan["usual_max_model_len"]:
        yield (
            f"It shortens the context from {plan['usual_max_model_len']:,} to {best['max_model_len']:,} "
            f"tokens, so longer requests will be refused; the log's longest has {plan['longest_request']:,}. "
            "To keep the context, pin --max-model-len."
        )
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


def _every_hour(plan: Row) -> str:
    text = f"Simulated over the whole log, {plan['whole_slo_attainment']:.1%} of requests meet the SLO"
    if classes := plan["class_attainments"]:
        shares = (f"{each['name']}: {each['attainment']:.1%}" for each in classes)
        text += f" ({'; '.join(shares)})"
    if plan["hours"] == 1:
        return f"{text}. The log covers no more than an hour, so check that it is your hardest."
    text += (
        f". The worst of its {plan['hours']:,} hours is hour {plan['worst_hour']:,}, counted from 0, with "
        f"{plan['worst_hour_attainment']:.1%} of {counted(plan['worst_hour_requests'], 'request')}"
    )
    lenient = plan["worst_hour_attainment"] < plan["slo_target"] - 1e-9 and not classes
    return text + "; an hour with so few may have one miss" * lenient + "."


def _router(rows: Sequence[Row]) -> Iterator[str]:
    best = rows[0]
    hits = f"{best['prefix_hit_rate']:.0%} of the peak's prompt tokens hit the prefix cache"
    if best["replicas"] == 1 and not best["prefill_replicas"]:
        yield "One replica needs no router." + (f" {hits}." if best["prefix_hit_rate"] else "")
        return
    text = (
        f"Put it behind {_ROUTERS[best['routing']]}" + (f": {hits}" if best["prefix_hit_rate"] else "") + "."
    )
    others: dict[str, Row] = {}
    for row in rows:
        if setup_of(row) == setup_of(best) and row["routing"] != best["routing"] and not row["dropped"]:
            others.setdefault(row["routing"], row)
    for name, row in others.items():
        needs = f"it needs {counted(row['replicas'] or 0, 'replica')}, with {row['prefix_hit_rate']:.0%} hits"
        text += f" With {name} routing {needs if row['replicas'] else 'it is not sure to meet the SLO'}."
    yield text


def _held_back(rows: Sequence[Row]) -> Iterator[str]:
    row = next((row for row in rows if row["held_back"] and row["rank"]), None)
    if row and row["could_be_cheapest"]:
        yield (
            f"By its data sheet alone, {fleet_of(row, row['replicas'])}, would cost "
            f"{dollars(row['usd_per_month'])} a month. Nothing was measured on that GPU, so it is not the "
            f"answer. Calibrate it, or ask for it with --gpu {row['gpu']}."
        )


def _gpus_without_an_answer(plan: Row, rows: Sequence[Row]) -> Iterator[str]:
    for gpu in plan["asked_gpus"]:
        closest = next(row for row in rows if row["gpu"] == gpu)
        if not closest["rank"] and closest is not rows[0]:
            yield (
                f"No fleet of {gpu} is sure to meet the SLO. Closest is {setup_of(closest)}. "
                f"{closest['reason']}"
            )


def _closest(row: Row) -> Iterator[str]:
    if row["limited_by"] == "start-up":
        yield f"Nothing meets the SLO, because vLLM would start no candidate. {row['reason']}"
        return
    count, remedy = row["replicas_expected"], "Loosen the SLO, or try other GPUs or --lower-precision."
    what = (
        f"{fleet_of(row, count)}, at {dollars(row['usd_per_month_expected'])} a month"
        if count
        else setup_of(row)
    )
    yield (
        f"Nothing {'is sure to meet' if count else 'meets'} the SLO. Closest is {what}, limited by "
        f"{row['limited_by']}. {row['reason']}"
    )
    yield from [] if count else [remedy]


def _long_prompts(plan: Row, best: Row) -> Iterator[str]:
    tokens, limit_ms = plan["long_prompt_tokens"], plan["long_prompt_ttft_ms"]
    effect = "put the SLO out of reach"
    if best["rank"]:
        effect = f"force this fleet, whose KV cache is at most {best['peak_kv_usage']:.0%} in use"
    yield (
        f"A few long prompts {effect}: the {plan['long_prompt_share']:.1%} that have {tokens:,} tokens or "
        f"more. A [[slo.class]] with min_prompt_tokens = {tokens} and ttft_ms = {limit_ms:.0f} in --slo "
        "FILE.toml gives them longer. Plan again with it to search every setup; these were tried."
    )
    for each in plan["long_prompt_alternatives"]:
        if each["replicas"]:
            yield (
                f"With {each['name']}: {counted(each['replicas'], 'replica')}, {each['gpu_count']:,} × "
                f"{best['gpu']}, at {dollars(each['usd_per_month'])} a month ({shlex.join(each['flags'])})."
            )
        else:
            yield f"With {each['name']}, no number of replicas meets the SLO."


def _against_today(plan: Row, best: Row) -> Iterator[str]:
    state = "meets" if plan["current_meets_slo"] else "MISSES"
    worst = (
        f" and {plan['current_worst_hour_attainment']:.1%} of its worst hour's" if plan["hours"] > 1 else ""
    )
    yield (
        f"Today's fleet ({plan['current_fleet']}) costs {dollars(plan['current_usd_per_month'])} a month, "
        f"and in simulation {state} the SLO, with {plan['current_slo_attainment']:.1%} of the peak's "
        f"requests{worst}."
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
    steps = {
        "resizing": "Resizing today's config",
        "retuning": "retuning its layout, flags and router",
        "moving": "moving to another GPU",
    }
    parts = (
        f"{words} {'adds' if (usd := plan[f'saving_by_{step}']) < 0 else 'saves'} {dollars(abs(usd))}"
        for step, words in steps.items()
    )
    yield f"{'; '.join(parts)}."
    yield _against_resizing(plan, best)


def _against_resizing(plan: Row, best: Row) -> str:
    if not plan.get("resized_replicas"):
        return f"Resizing alone is not sure to bring today's config within the SLO. {plan['resized_reason']}"
    counts = sorted({plan["resized_replicas_fast"], plan["resized_replicas"]})
    costs = sorted({plan["resized_usd_per_month_fast"], plan["resized_usd_per_month"]})
    relation = {
        "cheaper": "The plan is cheaper than that over the whole range",
        "dearer": "The plan costs more than that over the whole range",
        "tie": "The plan's cost overlaps with that, so it is not shown to beat resizing: a tie",
    }
    return (
        f"Merely resized, today's config needs {' to '.join(map(str, counts))} "
        f"replica{'s' if counts[-1] > 1 else ''}, at {' to '.join(map(dollars, costs))} a month. "
        f"{relation[plan['resized_verdict']]}. At the slow end they break even at "
        f"${plan['resized_break_even_gpu_price']:,.2f} an hour for each {best['gpu']}."
    )


def _autoscaling(plan: Row, best: Row) -> Iterator[str]:
    hourly, fixed = plan["hourly_replicas"], best["usd_per_month"]
    span = " to ".join(f"{count:,}" for count in sorted({min(hourly), max(hourly)}))

    def attained(way: str) -> str:
        return (
            f"{plan[f'{way}_slo_attainment']:.1%} of requests meet the SLO, and "
            f"{plan[f'{way}_worst_hour_attainment']:.1%} in the worst hour"
        )

    yield (
        f"Scaled hour by hour ({span} replicas) on a schedule known beforehand, it costs "
        f"{dollars(plan['hourly_usd_per_month'])} a month against {dollars(fixed)} for a fixed fleet, cold "
        f"starts of {plan['cold_start_s']:g} s included; {attained('hourly')}."
    )
    yield (
        f"An autoscaler that keeps {plan['autoscaled_target_requests']:.3g} requests in flight on each "
        f"replica, with a lag of {plan['scale_lag_s']:g} s, costs "
        f"{dollars(plan['autoscaled_usd_per_month'])} a month and "
        f"{'meets' if plan['autoscaled_meets_slo'] else 'MISSES'} the SLO: "
        f"{attained('autoscaled')}, after {counted(plan['autoscaled_cold_starts'], 'cold start')}."
    )
    yield (
        f"If reserved GPUs cost {100 * plan['reserved_discount']:g}% less (--reserved-discount), reserve "
        f"{counted(plan['reserved_replicas'], 'replica')} and rent the rest of the schedule on demand: "
        f"{dollars(plan['reserved_usd_per_month'])} a month, against "
        f"{dollars(fixed * (1 - plan['reserved_discount']))} for reserving the whole fixed fleet."
    )


def _against_an_api(plan: Row, best: Row) -> str:
    text = f"The API costs {dollars(plan['api_usd_per_month'])} a month for this traffic"
    if plan["api_cached_share"] is not None:
        text += (
            f", if the {plan['api_cached_share']:.0%} of prompt tokens that repeat all get its cached price"
        )
    elif plan["repeated_prefix_share"] > _NOTABLE_REUSE:
        text += (
            f", with no cached price, though {plan['repeated_prefix_share']:.0%} of prompt tokens repeat: "
            "give it as --api-price INPUT/OUTPUT/CACHED"
        )
    if not (ratio := plan["api_break_even"]):
        return f"{text}."
    beyond = ", which is more than that fleet is shown to carry" if ratio > (best["headroom"] or 1) else ""
    return (
        f"{text}. The {'fleet' if ratio < 1 else 'API'} is cheaper: they break even at {ratio:,.2f}× the "
        f"traffic{beyond}."
    )

"""An explanation in words, for the terminal, Prefect and the report alike."""

from tracefit.analysis.explanation.causes import LoadChange
from tracefit.analysis.explanation.incidents import Explanation, Incident, moment_text
from tracefit.analysis.explanation.remedies import Remedy
from tracefit.analysis.explanation.subject import Subject
from tracefit.analysis.metrics.slo import LIMITS
from tracefit.replay.workload.spans import duration_text

PHASE_WORDS = {
    "client": "waiting in the client",
    "sequence_slots": "waiting for a sequence slot",
    "kv_cache": "waiting for cache room",
    "token_budget": "waiting for the token budget",
    "prefill": "own prefill",
    "queue_or_prefill": "queue or prefill",
    "decode": "decoding",
    "other_prefills": "slowed by others' prefills",
    "preempted": "preempted",
}
_CAUSES = {
    "sequence_slots": "Every sequence slot (max_num_seqs) was taken, so requests queued.",
    "kv_cache": "The KV cache was full, so requests queued or were preempted.",
    "prefill": "Prefill took up the GPU, so prompts queued and replies were slowed.",
    "decode": "Decoding was too slow: a step takes longer with more and longer sequences.",
}
REMEDY_COLUMNS = (
    "simulated remedy",
    "within SLO",
    "other tenants",
    "restores SLO",
    "extra GPUs",
    "extra $/hour",
)
TENANT_COLUMNS = ("tenant", "requests", "missed", "role")


def headline(explanation: Explanation) -> str:
    subject, count = explanation.subject, len(explanation.incidents)
    found = f"{count} incident{'s' if count > 1 else ''}" if count else "No incident"
    near = "" if explanation.at_s is None else f" near {moment_text(subject, explanation.at_s)}"
    return (
        f"{found}{near} in {subject.name}. Overall, {explanation.attainment:.1%} of its "
        f"{subject.outcomes.height:,} requests met the SLO, by {subject.source} latencies."
    )


def title(subject: Subject, incident: Incident) -> str:
    start, end = (moment_text(subject, t_s) for t_s in (incident.start_s, incident.end_s))
    if incident.start_at:
        end = f"{end.removeprefix(start[:11])} UTC"
    return (
        f"{start} to {end} ({duration_text(round((incident.end_s - incident.start_s) * subject.speed, 1))})"
    )


def findings(incident: Incident) -> list[str]:
    """What happened, why, through whom, and what to do."""
    limits = ", ".join(
        f"{count:,} failed" if name == "failed" else f"{count:,} over the {LIMITS[name]} limit"
        for name, count in incident.misses.items()
    )
    lines = [
        f"{incident.attainment:.0%} of {incident.requests:,} requests met the SLO: {limits}.",
        _cause(incident),
    ]
    if shares := [
        f"{share:.0%} {PHASE_WORDS[name]}" for name, share in incident.phases.items() if share >= 0.05
    ]:
        lines.append(f"Time of those that missed: {', '.join(shares)}.")
    lines.append(_load(incident.tenant, incident.load_change))
    if incident.remedies:
        best = incident.remedies[0]
        lead = (
            "What would have prevented it"
            if best.restores_slo
            else "No one change restores the SLO. The nearest"
        )
        lines.append(
            f"{lead}: {best.change} ({best.attainment:.0%} within the SLO, simulated; {_cost(best)})."
        )
    elif incident.cause != "unexplained" and (incident.simulated_attainment or 0) > incident.attainment:
        lines.append("The simulator does not reproduce it, so it offers no remedy: see `tracefit calibrate`.")
    return lines


def _cause(incident: Incident) -> str:
    if incident.cause != "unexplained":
        return f"Cause: {incident.cause}. {_CAUSES[incident.cause]}"
    if incident.misses.get("failed", 0) >= max(incident.misses.values()):
        return "Cause: unexplained. Requests failed: see their status, and their length."
    if next(iter(incident.phases), None) == "client":
        return "Cause: unexplained by the server. Requests waited in the client, before they were sent."
    if incident.simulated_attainment is None:
        return "Cause: unexplained. Neither the server's metrics nor a simulation are at hand."
    return (
        f"Cause: unexplained. Simulated, {incident.simulated_attainment:.0%} of the same requests meet the "
        "SLO, so the cause lies elsewhere: look for a lost replica, a throttled GPU, the gateway, or "
        "traffic that is not in this log."
    )


def _load(tenant: str | None, change: LoadChange) -> str:
    who = "All traffic" if tenant is None else f"Tenant {tenant}"
    if change.is_new:
        return f"{who} is new in this period, and made {change.share:.0%} of the load."
    if change.load is None:
        return (
            "No one tenant made most of the load."
            if tenant is None
            else f"{who} made {change.share:.0%} of the load."
        )
    if not change.rose:
        return f"No tenant's load rose much: all of it was {change.load:.1f}× the usual."
    ratios = {
        "{:.1f}× the requests": change.requests,
        "prompts {:.1f}× as long": change.prompt_tokens,
        "replies {:.1f}× as long": change.output_tokens,
        "{:.1f}× the share of cache misses": change.uncached_share,
    }
    how = ", ".join(text.format(ratio) for text, ratio in ratios.items() if (ratio or 0) >= 1.2)
    return f"{who} brought {change.load:.1f}× its usual load{f': {how}' * bool(how)}."


def _cost(remedy: Remedy) -> str:
    if not remedy.extra_gpus:
        return "no extra GPU"
    price = f", ${remedy.extra_usd_per_hour:,.2f} an hour" if remedy.extra_usd_per_hour else ""
    return f"{remedy.extra_gpus} more GPU{'s' if remedy.extra_gpus > 1 else ''}{price}"


def remedy_rows(incident: Incident) -> list[tuple[object, ...]]:
    return [
        (
            each.change,
            f"{each.attainment:.1%}",
            None if each.others_attainment is None else f"{each.others_attainment:.1%}",
            each.restores_slo,
            each.extra_gpus,
            each.extra_usd_per_hour and round(each.extra_usd_per_hour, 2),
        )
        for each in incident.remedies
    ]


def tenant_rows(incident: Incident) -> list[tuple[object, ...]]:
    """Empty for traffic without tenants."""
    return [
        (
            each.tenant,
            each.requests,
            each.missed,
            "caused it" if each.caused else "suffered" if each.missed else "",
        )
        for each in incident.tenants
        if any(other.tenant for other in incident.tenants)
    ]

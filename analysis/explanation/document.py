"""An explanation in words."""

from datetime import UTC, datetime

from tracefit.analysis.document.model import Document, Section, Table, counted, day, period
from tracefit.analysis.explanation.causes import LoadChange
from tracefit.analysis.explanation.incidents import Explanation, Incident, moment_text
from tracefit.analysis.explanation.resimulation import Remedy
from tracefit.analysis.explanation.subject import Subject
from tracefit.analysis.metrics.slo import LIMITS
from tracefit.replay.workload.options import duration_text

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
        lines.append(f"Time of the requests that missed: {', '.join(shares)}.")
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
    return f"{who} brought {change.load:.1f}× its usual load" + (f": {how}." if how else ".")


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


_CAUSES_IN_A_HEADLINE = {
    "sequence_slots": "took every sequence slot",
    "kv_cache": "filled the KV cache",
    "prefill": "took up the GPU with prefill",
    "decode": "slowed decoding",
}
_LATENCIES = {
    "logged": "The misses are by the log's own latencies. The causes come from simulating the same traffic.",
    "simulated": "The latencies are simulated, so this says what would happen, not what did.",
    "measured": "The latencies are measured. The causes are inferred from token times and /metrics.",
    "emulated": "The latencies are the emulator's. The causes are inferred from token times and its metrics.",
}
_FIRST_REMEDIES = 3


def worst(explanation: Explanation) -> Incident | None:
    return max(explanation.incidents, key=lambda each: each.requests * (1 - each.attainment), default=None)


def incident_sections(explanation: Explanation) -> list[Section]:
    return [
        Section(
            f"Incident: {title(explanation.subject, incident)}",
            findings(incident),
            [
                Table(columns, rows).without_empty_columns()
                for columns, rows in (
                    (TENANT_COLUMNS, tenant_rows(incident)),
                    (REMEDY_COLUMNS, remedy_rows(incident)),
                )
                if rows
            ],
        )
        for incident in explanation.incidents
    ]


def incident_document(explanation: Explanation) -> Document:
    subject, now = explanation.subject, datetime.now(UTC)
    requests, last_s = subject.outcomes, subject.outcomes["arrival_s"][-1]
    first_at, last_at = subject.clock(0), subject.clock(last_s)
    when = f"from {period(first_at, last_at)}" if first_at and last_at else f"over {duration_text(last_s)}"
    tenants = requests["tenant"].drop_nulls().n_unique()
    summary = Document(
        f"Incidents in {subject.name}",
        headline(explanation),
        subject.source,
        now,
        facts={"SLO": f"{subject.slo.words}."},
        trust=[_LATENCIES[subject.source]],
        warnings=explanation.warnings,
        sections=incident_sections(explanation),
        limits=["Traffic that is not in this log.", "What a remedy does in other periods, or to answers."],
    )
    if subject.fleet and subject.fleet.replica.gpu:
        summary.facts["Deployment"] = f"{subject.fleet.replica.model.name} on {subject.fleet.words}"
    if subject.price_per_hour:
        summary.facts["Price"] = (
            f"${subject.price_per_hour:,.2f} an hour, as given or built in on {day(now)}."
        )
    summary.facts["Traffic"] = (
        f"{counted(requests.height, 'request')}{f' of {tenants:,} tenants' if tenants > 1 else ''}, {when}."
    )
    if not (incident := worst(explanation)):
        return summary
    who = "The traffic" if incident.tenant is None else f"Tenant {incident.tenant}"
    cause = _CAUSES_IN_A_HEADLINE.get(incident.cause)
    summary.decision = (
        f"{who} {cause}" if cause else "The SLO was missed, and the traffic does not explain it"
    )
    summary.facts = {"Overall": headline(explanation)} | summary.facts
    first, *rest = findings(incident)
    which = "The worst incident is " if len(explanation.incidents) > 1 else ""
    summary.evidence = [f"{which}{title(subject, incident)}: {first}", *rest]
    if remedies := remedy_rows(incident)[:_FIRST_REMEDIES]:
        summary.table = Table(REMEDY_COLUMNS, remedies).without_empty_columns()
        summary.trust.append("Each remedy is simulated on this period alone. Test it before you make it.")
    if incident.simulated_attainment is not None:
        summary.trust.append(
            f"Simulated, {incident.simulated_attainment:.0%} of the period's requests meet the SLO, against "
            f"{incident.attainment:.0%} that did."
        )
    if len(explanation.incidents) == 1:  # its findings are on the first screen
        (section,) = summary.sections
        summary.sections = (
            [Section("Who was hit, and every remedy", tables=section.tables)] if section.tables else []
        )
    return summary

"""An explanation in words."""

import shlex
from datetime import UTC, datetime

from tracefit.analysis.document.model import (
    Document,
    KeyFigure,
    Section,
    Table,
    counted,
    day,
    dollars,
    period,
    share,
)
from tracefit.analysis.explanation.causes import LoadChange
from tracefit.analysis.explanation.incidents import Explanation, Incident, moment_text
from tracefit.analysis.explanation.resimulation import Remedy
from tracefit.analysis.explanation.subject import Subject
from tracefit.analysis.metrics.slo import LIMITS
from tracefit.replay.simulator.fleet import Fleet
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
    "extra a month",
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
    """What happened, why, and through whom."""
    limits = ", ".join(
        f"{count:,} failed" if name == "failed" else f"{count:,} over the {LIMITS[name]} limit"
        for name, count in incident.misses.items()
    )
    lines = [
        f"{incident.attainment:.0%} of {incident.requests:,} requests met the SLO: {limits}.",
        _cause(incident),
    ]
    if shares := [
        f"{part:.0%} {PHASE_WORDS[name]}" for name, part in incident.phases.items() if part >= 0.05
    ]:
        lines.append(f"Time of the requests that missed: {', '.join(shares)}.")
    lines.append(_load(incident.tenant, incident.load_change))
    better = (incident.simulated_attainment or 0) > incident.attainment
    if better and not incident.remedies and incident.cause != "unexplained":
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


def _remedy_words(explanation: Explanation, remedy: Remedy) -> str:
    count = sum(each.cause != "unexplained" for each in explanation.incidents)
    which = (
        "it"
        if len(explanation.incidents) == 1
        else "both incidents"
        if count == 2
        else f"all {count} incidents"
    )
    if 1 < len(explanation.incidents) != count:
        which = f"the {counted(count, 'incident')} that the traffic explains"
    lead = (
        f"What would have prevented {which}"
        if remedy.restores_slo
        else f"No one change prevents {which}. The nearest"
    )
    return f"{lead}: {remedy.change} ({remedy.attainment:.0%} within the SLO, simulated)."


def _key_figures(explanation: Explanation) -> list[KeyFigure]:
    subject, incidents, remedy = explanation.subject, explanation.incidents, explanation.remedy
    seconds = sum(each.end_s - each.start_s for each in incidents) * subject.speed
    missed = sum(round(each.requests * (1 - each.attainment)) for each in incidents)
    length = f"{seconds / 60:,.0f} minutes" if seconds >= 120 else counted(max(1, round(seconds)), "second")
    found = [
        KeyFigure("Lasted", length, f"in {counted(len(incidents), 'incident')}"),
        KeyFigure(
            "Too slow or failed", counted(missed, "request"), f"of the {subject.outcomes.height:,} in all"
        ),
    ]
    if not remedy:
        return found
    gpus = (
        f"{counted(remedy.extra_gpus, 'more GPU')}, kept all month" if remedy.extra_gpus else "no extra GPU"
    )
    usd = remedy.extra_usd_per_month
    return [
        *found,
        KeyFigure("The remedy costs", "No price given" if usd is None else f"{dollars(usd)} a month", gpus),
    ]


def remedy_rows(incident: Incident) -> list[tuple[object, ...]]:
    return [
        (
            each.change,
            f"{each.attainment:.1%}",
            None if each.others_attainment is None else f"{each.others_attainment:.1%}",
            each.restores_slo,
            each.extra_gpus,
            None if each.extra_usd_per_month is None else dollars(each.extra_usd_per_month),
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
_FIRST_REMEDIES = 3
_LATENCIES = {
    "logged": "The misses are by the log's own latencies. The causes come from simulating the same traffic.",
    "simulated": "The latencies are simulated, so this says what would happen, not what did.",
    "measured": "The latencies are measured. The causes are inferred from token times and /metrics.",
    "emulated": "The latencies are the emulator's. The causes are inferred from token times and its metrics.",
}


def _worst(incidents: list[Incident]) -> Incident:
    return max(incidents, key=lambda each: each.requests * (1 - each.attainment))


def _groups(explanation: Explanation) -> list[list[Incident]]:
    """The incidents by their cause and tenant, the group with the worst incident first."""
    groups: dict[tuple[str, str | None], list[Incident]] = {}
    for each in explanation.incidents:
        groups.setdefault((each.cause, each.tenant), []).append(each)
    return sorted(groups.values(), key=lambda group: -_worst(group).requests * (1 - _worst(group).attainment))


def _what_happened(group: list[Incident]) -> str:
    who = "The traffic" if group[0].tenant is None else f"Tenant {group[0].tenant}"
    cause = _CAUSES_IN_A_HEADLINE.get(group[0].cause)
    text = f"{who} {cause}" if cause else "The SLO was missed, and the traffic does not explain it"
    return text + (f", {len(group)} times" if len(group) > 1 else "")


def incident_sections(explanation: Explanation) -> list[Section]:
    """A section for each cause, which lists its incidents and goes into the worst."""
    sections = []
    for group in _groups(explanation):
        worst, which = _worst(group), "The worst is " if len(group) > 1 else ""
        first, *rest = findings(worst)
        listed = [(title(explanation.subject, each), each.requests, share(each.attainment)) for each in group]
        tables = (
            (("incident", "requests", "within SLO"), listed if len(group) > 1 else []),
            (TENANT_COLUMNS, tenant_rows(worst)),
            (REMEDY_COLUMNS, remedy_rows(worst)),
        )
        sections.append(
            Section(
                _what_happened(group),
                [f"{which}{title(explanation.subject, worst)}: {first}", *rest],
                [Table(columns, rows).without_empty_columns() for columns, rows in tables if rows],
            )
        )
    return sections


def _deployment(fleet: Fleet) -> str:
    gpu, flags = fleet.replica.gpu and fleet.replica.gpu.name, shlex.join(shlex.split(fleet.words)[1:])
    gpus, replicas = counted(fleet.gpu_count, f"{gpu} GPU"), counted(fleet.replicas, "replica")
    return f"{fleet.replica.model.name} on {gpus}, as {replicas}" + (f" with {flags}" if flags else "")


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
        summary.facts["Deployment"] = _deployment(subject.fleet)
    if subject.price_per_hour:
        summary.facts["Price"] = (
            f"${subject.price_per_hour:,.2f} an hour, as given or built in on {day(now)}."
        )
    summary.facts["Traffic"] = (
        f"{counted(requests.height, 'request')}{f' of {tenants:,} tenants' if tenants > 1 else ''}, {when}."
    )
    if not explanation.incidents:
        return summary
    group = _groups(explanation)[0]
    incident, which = _worst(group), "The worst incident is " if len(explanation.incidents) > 1 else ""
    summary.decision, summary.key_figures = _what_happened(group), _key_figures(explanation)
    summary.facts = {"Overall": headline(explanation)} | summary.facts
    summary.evidence = [f"{which}{title(subject, incident)}: {findings(incident)[0]}"]
    summary.facts["Load"] = _load(incident.tenant, incident.load_change)
    if len(explanation.incidents) == 1 and (remedies := remedy_rows(incident)[:_FIRST_REMEDIES]):
        summary.table = Table(REMEDY_COLUMNS, remedies).without_empty_columns()
    if remedy := explanation.remedy:
        summary.evidence.append(_remedy_words(explanation, remedy))
        summary.trust.append("A remedy is simulated on the incidents alone. Test it before you make it.")
    if explanation.resized_replicas:
        summary.facts["As planned"] = (
            f"With its flags unchanged, it needs {counted(explanation.resized_replicas, 'replica')} to meet "
            "the "
            "SLO in every hour with a plan's margins. `tracefit plan` also searches flags and GPUs."
        )
    if incident.simulated_attainment is not None:
        summary.trust.append(
            f"Simulated, {incident.simulated_attainment:.0%} of the period's requests meet the SLO, against "
            f"{incident.attainment:.0%} that did."
        )
    return summary

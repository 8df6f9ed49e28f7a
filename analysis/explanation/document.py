"""The summary of an explanation."""

from datetime import UTC, datetime

from tracefit.analysis.document.model import Document, Section, Table, counted, day, period
from tracefit.analysis.explanation import wording
from tracefit.analysis.explanation.incidents import Explanation, Incident
from tracefit.replay.workload.spans import duration_text

_CAUSES = {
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
            f"Incident: {wording.title(explanation.subject, incident)}",
            wording.findings(incident),
            [
                Table(columns, rows).without_empty_columns()
                for columns, rows in (
                    (wording.TENANT_COLUMNS, wording.tenant_rows(incident)),
                    (wording.REMEDY_COLUMNS, wording.remedy_rows(incident)),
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
        wording.headline(explanation),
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
        f"{counted(requests.height, 'request')}{f' of {tenants:,} tenants' * (tenants > 1)}, {when}."
    )
    if not (incident := worst(explanation)):
        return summary
    who = "The traffic" if incident.tenant is None else f"Tenant {incident.tenant}"
    cause = _CAUSES.get(incident.cause)
    summary.decision = (
        f"{who} {cause}" if cause else "The SLO was missed, and the traffic does not explain it"
    )
    summary.facts = {"Overall": wording.headline(explanation)} | summary.facts
    first, *rest = wording.findings(incident)
    which = "The worst incident is " if len(explanation.incidents) > 1 else ""
    summary.evidence = [f"{which}{wording.title(subject, incident)}: {first}", *rest]
    if remedies := wording.remedy_rows(incident)[:_FIRST_REMEDIES]:
        summary.table = Table(wording.REMEDY_COLUMNS, remedies).without_empty_columns()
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

"""Incidents whose cause and tenant are known, because they were planted."""

import pytest

from tests.explain.planted import CAUSES, SLO, planted
from tracefit.analysis.explanation.incidents import explain
from tracefit.analysis.explanation.subject import log_subject
from tracefit.analysis.metrics.summary import summarize
from tracefit.replay.deployment.serve_line import from_words
from tracefit.replay.simulator.fleet import Deployment
from tracefit.replay.simulator.simulate import simulate
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.options import Load, Selection
from tracefit.replay.workload.select import select


def setting(case, **changes):
    trace = Trace.from_frame("planted", case.log.rename({"timestamp": "arrival_s"}))
    return select(trace, Selection()), Deployment.from_flags("llama-3.1-8b", "H100", case.flags | changes)


@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 13), marks=pytest.mark.system)], ids=str)
def test_the_cause_and_the_tenant_are_named_and_the_first_remedy_restores_the_slo(seeds):
    wrong = []
    for cause, seed in ((cause, seed) for cause in CAUSES for seed in seeds):
        case = planted(cause, seed)
        explanation = explain(log_subject(*setting(case), SLO))
        assert not explanation.meets_slo, (cause, seed)
        worst = max(explanation.incidents, key=lambda each: each.requests * (1 - each.attainment))
        assert case.start_s - 15 < worst.start_s < case.end_s, (cause, seed)
        if (worst.cause, worst.tenant) != (cause, case.tenant):
            wrong.append((cause, seed, worst.cause, worst.tenant))
        workload, remedied = setting(case, **from_words(worst.remedies[0].flags))
        run = simulate(workload, Load(), remedied)
        assert summarize(run, slo=SLO).slo_attainment >= SLO.attainment, (cause, seed, worst.remedies[0])
    print(f"{len(wrong)} of {4 * len(seeds)} wrong: {wrong}")
    assert len(wrong) <= 0.1 * 4 * len(seeds), wrong


def test_healthy_traffic_has_no_incident():
    for cause in CAUSES:
        for seed in range(10):
            assert explain(log_subject(*setting(planted(cause, seed, healthy=True)), SLO)).incidents == []

"""What each request's time went to.

Each engine keeps running totals: how long each cause has blocked its queue, and how much longer its steps
were for their prefills. A request reads them whenever its stage changes, so a long queue costs nothing.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracefit.replay.core.compiled import compiled, inlined
from tracefit.replay.runs.run import PHASES, QUEUES
from tracefit.replay.simulator.engine import pricing
from tracefit.replay.simulator.engine.state import ENGINE, NONE, Record, Records, State, record

_CAUSES = len(QUEUES)  # the first phases, in the order of the scheduler's reasons for not admitting
OTHER_PREFILLS, PREFILL, DECODE, PREEMPTED = range(_CAUSES, len(PHASES))
OUTSIDE, QUEUED = range(2)  # with the three above, a request's stages; outside is on no engine

_STAGE = record(("stage", np.int64), ("since_ns", np.int64), ("own_prefill_ns", np.int64))
_BLOCKING = record(("cause", np.int64), ("since_ns", np.int64))


class Phases(NamedTuple):
    """`spent_ns` is empty where phases are not kept."""

    spent_ns: NDArray[np.int64]  # [request, phase]
    stages: Records
    read_ns: NDArray[np.int64]  # [request, :]: its engine's totals as its stage began
    totals_ns: NDArray[np.int64]  # [engine, phase], up to OTHER_PREFILLS
    blocking: Records
    excess_ns: NDArray[np.int64]  # [engine, turn]: what prefills add to each step in flight
    decodes: Records  # scratch: a step without its prefills


def new_phases(s: State, requests: int) -> Phases:
    blocking = np.zeros(len(s.engines), _BLOCKING)
    blocking["cause"] = NONE
    return Phases(
        spent_ns=np.zeros((requests, len(PHASES)), np.int64),
        stages=np.zeros(requests, _STAGE),
        read_ns=np.zeros((requests, _CAUSES + 1), np.int64),
        totals_ns=np.zeros((len(s.engines), _CAUSES + 1), np.int64),
        blocking=blocking,
        excess_ns=np.zeros(s.flights.shape, np.int64),
        decodes=np.zeros(len(s.engines), ENGINE),
    )


@inlined
def _bring_up(p: Phases, number: int, now: int) -> None:
    blocking = p.blocking[number]
    if blocking.cause != NONE:
        p.totals_ns[number, blocking.cause] += now - blocking.since_ns
    blocking.since_ns = now


@compiled
def enter(p: Phases, number: int, index: int, stage: int, now: int) -> None:
    """Book the request's time since its last change of stage, on engine `number`, and begin `stage`."""
    _bring_up(p, number, now)
    before = p.stages[index]
    rest = now - before.since_ns
    for phase in range(_CAUSES + 1):
        passed = p.totals_ns[number, phase] - p.read_ns[index, phase]
        p.read_ns[index, phase] = p.totals_ns[number, phase]
        if phase == OTHER_PREFILLS:
            passed -= before.own_prefill_ns
        if before.stage == QUEUED or (phase == OTHER_PREFILLS and PREFILL <= before.stage <= DECODE):
            passed = max(0, min(passed, rest))
            p.spent_ns[index, phase] += passed
            rest -= passed
    # What is left before the first token counts as prefill: the step in progress, and any transfer.
    p.spent_ns[index, max(before.stage, PREFILL)] += rest
    before.stage, before.since_ns, before.own_prefill_ns = stage, now, 0


@inlined
def note_delivery(p: Phases, engine: Record) -> None:
    p.totals_ns[engine.number, OTHER_PREFILLS] += p.excess_ns[engine.number, engine.turn]
    p.excess_ns[engine.number, engine.turn] = 0


@inlined
def note_blocking(p: Phases, engine: Record, now: int) -> None:
    """What stopped admission in the step that was just scheduled holds until the next."""
    if engine.blocked_by != p.blocking[engine.number].cause:
        _bring_up(p, engine.number, now)
        p.blocking[engine.number].cause = engine.blocked_by


@inlined
def _is_prefill(entry: Record) -> bool:
    return bool(entry.tokens > 1 + abs(entry.drafts))


@compiled
def note_prefills(s: State, p: Phases, cost: Record, leader: Record) -> None:
    """Price the step that was just timed again without its prefills, and share the difference by tokens."""
    ranks = range(leader.number, leader.number + leader.lockstep)
    prefill_tokens = decode_tokens = without_ns = 0
    for number in ranks:
        engine, step = s.engines[number], p.decodes[number]
        step.tokens, step.sequences = engine.tokens, engine.sequences
        step.context_tokens, step.window_tokens = engine.context_tokens, engine.window_tokens
        batch = s.batches[number, engine.last_turn]
        for position in range(engine.sequences):
            entry = batch[position]
            if _is_prefill(entry):
                computed = s.requests[entry.request].computed
                step.tokens -= entry.tokens
                step.sequences -= 1
                step.context_tokens -= computed
                step.window_tokens -= min(computed, engine.window + entry.tokens - 1) if engine.window else 0
        prefill_tokens += engine.tokens - step.tokens
        decode_tokens += step.tokens
    if not prefill_tokens:
        return
    for number in ranks:
        step = p.decodes[number]
        if step.tokens:
            batch_ns = pricing.batch_ns(cost, step, decode_tokens)
            without_ns = max(without_ns, pricing.duration_ns(cost, step, batch_ns))
    excess_ns = max(0, leader.step_ns - without_ns)
    for number in ranks:
        engine = s.engines[number]
        p.excess_ns[number, engine.last_turn] = excess_ns
        batch = s.batches[number, engine.last_turn]
        for position in range(engine.sequences):
            entry = batch[position]
            if _is_prefill(entry):
                p.stages[entry.request].own_prefill_ns += excess_ns * entry.tokens // prefill_tokens

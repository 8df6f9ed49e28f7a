"""Putting times on the scheduler's steps. Times are whole nanoseconds."""

from tracefit.replay.core.compiled import compiled, inlined
from tracefit.replay.simulator.engine.pricing import batch_ns, duration_ns
from tracefit.replay.simulator.engine.scheduler import end_load
from tracefit.replay.simulator.engine.state import NONE, Record, State

NEVER = 2**62


def reset(s: State) -> None:
    """Every engine sleeps, and has never been busy."""
    s.engines["wake_ns"] = NEVER
    s.engines["busy_until_ns"] = s.engines["steady_until_ns"] = -NEVER
    s.engines["link_free_ns"] = s.engines["host_link_free_ns"] = -NEVER
    s.flights["done_ns"] = s.flights["stage_free_ns"] = -NEVER


@inlined
def start_step(engine: Record, duration: int) -> None:
    """Queue the step that was scheduled at `wake_ns` on the GPU, and sleep until the oldest step returns."""
    start = max(engine.wake_ns, engine.busy_until_ns)
    engine.busy_until_ns = start + duration
    engine.wake_ns = start if engine.async_scheduling else engine.busy_until_ns


@compiled
def _start_in_pipeline(s: State, engine: Record, duration: int) -> None:
    """The same where each stage takes its share of the step, after the step before."""
    # Under async scheduling it is planned early, but decodes need the tokens of the oldest step in flight.
    oldest_ns = s.flights[engine.number, engine.turn].done_ns
    now = max(engine.wake_ns, oldest_ns) if engine.async_scheduling else engine.wake_ns
    for stage in range(engine.pipeline_parallel_size if duration else 0):
        busy = s.flights[engine.number, stage]
        now = busy.stage_free_ns = max(now, busy.stage_free_ns) + duration // engine.pipeline_parallel_size
    s.flights[engine.number, engine.last_turn].done_ns = now
    engine.wake_ns = max(engine.wake_ns, oldest_ns)


@inlined
def known_batch_ns(s: State, cost: Record, engine: Record, replica_tokens: int) -> float:
    """`batch_ns`, worked out once for each size of a step that only decodes."""
    repeats = engine.sequences == engine.tokens == replica_tokens
    known: float = s.decodes_ns[engine.pool, engine.sequences] if repeats else 0.0
    if not known:
        known = batch_ns(cost, engine, replica_tokens)
        if repeats:
            s.decodes_ns[engine.pool, engine.sequences] = known
    return known


@inlined
def time_step(s: State, cost: Record, leader: Record) -> None:
    """Start the latest step of the engines in lockstep, at the pace of the slowest.

    The first of them keeps their clock. A step with nothing to compute takes no time.
    """
    tokens = duration = in_flight = 0
    loaded_ns = NEVER
    for number in range(leader.number, leader.number + leader.lockstep):
        tokens += s.engines[number].tokens
        in_flight += s.engines[number].in_flight
        if s.engines[number].loads:
            loaded_ns = min(loaded_ns, _start_loads(s, cost, s.engines[number], leader.wake_ns))
    for number in range(leader.number, leader.number + leader.lockstep):
        engine = s.engines[number]
        if engine.tokens:
            duration = max(duration, duration_ns(cost, engine, known_batch_ns(s, cost, engine, tokens)))
    if leader.pipeline_parallel_size > 1:
        _start_in_pipeline(s, leader, duration)
    else:
        start_step(leader, duration)
    leader.step_ns, leader.dozes = duration, not in_flight and NEVER > loaded_ns > leader.wake_ns
    if leader.dozes:
        leader.wake_ns = loaded_ns


@compiled
def _start_loads(s: State, cost: Record, engine: Record, now: int) -> int:
    """Blocks come from the CPU a request at a time, beside the steps. Returns when the next has come."""
    index, soonest = s.requests[engine.running].next, NEVER
    while index != engine.running:
        request = s.requests[index]
        if request.loading and request.loaded_ns == NONE:
            start = max(now, engine.host_link_free_ns)
            windows_ns = cost.load_window_token * min(request.loading, engine.window)
            request.loaded_ns = start + int(cost.load_token * request.loading + windows_ns)
            engine.host_link_free_ns = request.loaded_ns
        soonest = min(soonest, request.loaded_ns) if request.loading else soonest
        index = request.next
    return soonest


@inlined
def end_loads(s: State, engine: Record, now: int) -> None:
    """Before a step is scheduled."""
    index = s.requests[engine.running].next
    while engine.loads and index != engine.running:
        if s.requests[index].loading and s.requests[index].loaded_ns <= now:
            end_load(engine, s.requests[index])
        index = s.requests[index].next


@inlined
def wake(s: State, engine: Record, now: int) -> None:
    """For a request that has just been added."""
    leader = s.engines[engine.leader]
    if leader.wake_ns == NEVER or leader.dozes:
        leader.wake_ns, leader.dozes = min(now, leader.wake_ns), False


@inlined
def transfer(cost: Record, engine: Record, request: Record, now: int) -> int:
    """When the decode pool has a prompt's cache. An engine sends one at a time."""
    engine.link_free_ns = max(now, engine.link_free_ns) + int(cost.transfer_token * request.prompt)
    arrival: int = engine.link_free_ns + int(cost.transfer_fixed)
    return arrival

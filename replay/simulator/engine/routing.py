"""Which replica of a fleet gets a request."""

from tracefit.replay.simulator.engine import blocks
from tracefit.replay.simulator.engine.compiled import compiled, inlined
from tracefit.replay.simulator.engine.state import Record, State

ROUND_ROBIN, LEAST_LOADED, PREFIX_AWARE = range(3)
POLICIES = {"round-robin": ROUND_ROBIN, "least-loaded": LEAST_LOADED, "prefix-aware": PREFIX_AWARE}

# A prefix-aware router passes over a replica whose load exceeds the least by this factor plus this many
# requests. Without a bound, one shared system prompt would send everything to one replica.
_IMBALANCE_FACTOR, _IMBALANCE_REQUESTS = 1.25, 4


@inlined
def _load(engine: Record) -> int:
    load: int = engine.num_running + engine.num_waiting
    return load


@compiled
def route(s: State, policy: int, request: Record, sent: int) -> int:
    """The replica for the request that follows `sent` others. Ties go to the next replica in turn."""
    replicas = len(s.engines)
    best = in_turn = sent % replicas
    if policy == ROUND_ROBIN:
        return best
    for offset in range(1, replicas):
        replica = in_turn + offset - (replicas if in_turn + offset >= replicas else 0)
        if _load(s.engines[replica]) < _load(s.engines[best]):
            best = replica
    if policy == PREFIX_AWARE and request.shared_blocks:
        bound = _load(s.engines[best]) * _IMBALANCE_FACTOR + _IMBALANCE_REQUESTS
        most_hits, _ = blocks.look_up(s, s.engines[best], request)
        for replica in range(replicas):
            engine = s.engines[replica]
            if _load(engine) <= bound:
                hits, _ = blocks.look_up(s, engine, request)
                if hits > most_hits or (hits == most_hits and _load(engine) < _load(s.engines[best])):
                    best, most_hits = replica, hits
    return best

"""Which replica of a fleet, and which of its data-parallel ranks, gets a request."""

from tracefit.replay.core.compiled import compiled, inlined
from tracefit.replay.simulator.engine import blocks, prefixes
from tracefit.replay.simulator.engine.state import Record, State

ROUND_ROBIN, LEAST_LOADED, PREFIX_AWARE, STICKY, RANDOM = range(5)
POLICIES = {
    "round-robin": ROUND_ROBIN,
    "least-loaded": LEAST_LOADED,
    "prefix-aware": PREFIX_AWARE,
    "sticky": STICKY,  # a session stays where its first request went, which is to the least loaded
    "random": RANDOM,
}

# A prefix-aware router passes over a replica whose load exceeds the least by this factor plus this many
# requests. Without a bound, one shared system prompt would send everything to one replica.
IMBALANCE_FACTOR, IMBALANCE_REQUESTS = 1.25, 4
_OFFLOADED_WEIGHT = 0.8  # a token on the CPU counts as this share of one on the GPU, as in llm-d
# vLLM's balancing among ranks counts a waiting request this much more, times the cache's use above a half.
_WAITING_WEIGHT = 6.0


@inlined
def poll(s: State) -> None:
    """A router with a delay learns each engine's state."""
    for engine in s.engines:
        engine.polled_load, engine.polled_step = engine.num_running + engine.num_waiting, engine.step


@inlined
def _load(s: State, replica: int) -> int:
    load = 0
    for number in range(s.firsts[replica], s.firsts[replica + 1]):
        engine = s.engines[number]
        load += engine.polled_load if engine.is_polled else engine.num_running + engine.num_waiting
    return load


@inlined
def _rank(s: State, replica: int) -> int:
    """The engine that the replica's own balancer would choose."""
    first: int = s.firsts[replica]
    ranks, best, least = s.engines[first].ranks, first, 1e18
    for offset in range(ranks if ranks > 1 else 0):
        engine = s.engines[first + (s.engines[first].routed + offset) % ranks]
        pressure = _WAITING_WEIGHT * max(0.0, 0.5 - engine.free_blocks / engine.usable_blocks)
        score = engine.num_running + engine.num_waiting * (1 + pressure)
        if score < least:
            best, least = engine.number, score
    return best


@compiled
def _known_hit(s: State, replica: int, request: Record) -> float:
    """The request's tokens in the replica's caches, less those that reached the GPU since the last poll."""
    engine = s.engines[_rank(s, replica)]
    hit = prefixes.look_up(s, engine, request)[0]
    offloaded = blocks.look_up_offloaded(s, engine, request, hit)[0] - hit if engine.offloads else 0
    while hit and engine.is_polled:
        last = prefixes.key_of(s, engine, request, 0, hit // s.groups[0].block_size - 1)
        if s.blocks[prefixes.find(s, engine, last)].indexed <= engine.polled_step:
            break
        hit -= engine.alignment
    return hit + _OFFLOADED_WEIGHT * offloaded


@compiled
def choose_replica(s: State, policy: int, request: Record, sent: int, first: int, replicas: int) -> int:
    """For the request that follows `sent` others, in the pool of `replicas` from `first` on.

    Ties go to the next replica in turn.
    """
    if policy == RANDOM:  # the same draws in every run; mixed only once, they would be too even
        return first + (prefixes.mix(prefixes.mix(first, sent), 0) >> 16) % replicas
    in_turn = sent % replicas
    best = first + in_turn
    least = _load(s, best)
    for offset in range(1, 1 if policy == ROUND_ROBIN else replicas):
        replica = first + in_turn + offset - (replicas if in_turn + offset >= replicas else 0)
        if _load(s, replica) < least:
            best, least = replica, _load(s, replica)
    if policy == PREFIX_AWARE and request.shared_blocks and replicas > 1:
        bound = least * IMBALANCE_FACTOR + IMBALANCE_REQUESTS
        most_hits = _known_hit(s, best, request)
        for replica in range(first, first + replicas):
            load = _load(s, replica)
            if load <= bound and replica != best:
                hits = _known_hit(s, replica, request)
                if hits > most_hits or (hits == most_hits and load < least):
                    best, most_hits, least = replica, hits, load
    return best


@inlined
def choose_engine(s: State, replica: int) -> int:
    number = _rank(s, replica)
    s.engines[s.firsts[replica]].routed += 1
    return number

"""What a simulation writes down: token times, preemptions and samples of each replica.

The buffers have a fixed size. When one fills, the loop pauses and Python empties or enlarges it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracefit.replay.core.compiled import compiled, entry_point, inlined
from tracefit.replay.simulator.engine import phases
from tracefit.replay.simulator.engine.phases import Phases
from tracefit.replay.simulator.engine.state import NONE, Record, Records, State, record

# One for each request. Token times are those that the client sees.
TIMES = record(
    ("first_ns", np.int64),
    ("last_ns", np.int64),
    ("worst_gap_ns", np.int64),
    ("gaps", np.int32),  # between two deliveries of its tokens
    ("slow_gaps", np.int32),  # those that are longer than `slow_gap_ns`
    ("delay_ns", np.int64),  # in the server's front end, in whole microseconds
    ("first_token", np.int64),  # where its times start in `token_us`
    ("stalled", np.int32),  # its latest row of `preemptions`, until a token ends the stall
    ("streamed", np.int32),  # tokens that have been sent to the client
    ("replica", np.int32),
    ("in_transfer", np.bool_),  # from the prefill pool to the decode pool
    ("measured", np.bool_),
    ("done", np.bool_),
    ("arrival_ns", np.int64),
    ("sent_ns", np.int64),
)

PREEMPTION = record(
    ("request", np.int64),
    ("t_ns", np.int64),
    ("generated", np.int64),
    ("sampled", np.int64),
    ("recomputed_before", np.int64),  # by this request, after earlier preemptions
    ("stall_ns", np.int64),
    ("earlier", np.int64),  # a preemption within the same stall
)

# Each replica keeps a current one, and one of its fullest moment.
SAMPLE = record(
    ("t_ns", np.int64),
    ("replica", np.int64),
    ("running", np.int64),
    ("waiting", np.int64),
    ("used_blocks", np.int64),  # on its fullest rank
    ("preemptions", np.int64),
    ("prefix_queries", np.int64),
    ("prefix_hits", np.int64),
    ("draft_tokens", np.int64),
    ("accepted_tokens", np.int64),
)

CURSORS = record(
    ("keeps_tokens", np.bool_),
    ("keeps_phases", np.bool_),
    ("full", np.bool_),
    ("tokens", np.int64),
    ("token_limit", np.int64),  # each limit leaves room for all that one more step can write
    ("preemptions", np.int64),
    ("preemption_limit", np.int64),
    ("samples", np.int64),
    ("sample_limit", np.int64),
    ("next_sample_ns", np.int64),
    ("sample_every_ns", np.int64),
    ("slow_gap_ns", np.int64),
)


class Recorder(NamedTuple):
    cursors: Records  # one record
    times: Records
    token_us: NDArray[np.int64]
    preemptions: Records
    samples: Records
    current: Records
    fullest: Records
    step_times: NDArray[np.int64]  # scratch for steady steps


@inlined
def is_streamed(engine: Record, request: Record, streamed: int) -> bool:
    """Whether vLLM sends the request's new tokens now, after `streamed` earlier ones."""
    held = request.delivered - streamed
    return bool(held >= engine.stream_interval or not streamed or request.delivered == request.output)


@inlined
def note_gap(r: Recorder, times: Record, gap_ns: int) -> None:
    times.worst_gap_ns = max(times.worst_gap_ns, gap_ns)
    times.gaps += 1
    times.slow_gaps += gap_ns > r.cursors[0].slow_gap_ns


@inlined
def note_tokens(r: Recorder, request: Record, times: Record, seen_ns: int) -> None:
    """The request's tokens that were not yet sent reach the client together at `seen_ns`."""
    cursors = r.cursors[0]
    keep = cursors.keeps_tokens and times.measured
    gap = seen_ns - times.last_ns
    if times.streamed:
        note_gap(r, times, gap)
    else:
        times.first_ns, gap = seen_ns, NONE
        if keep:
            times.first_token = cursors.tokens
            cursors.tokens += request.output
            cursors.full |= cursors.tokens > cursors.token_limit
    times.last_ns = seen_ns
    if keep:
        r.token_us[times.first_token + times.streamed] = seen_ns // 1000
        while times.streamed + 1 < request.delivered:
            times.streamed += 1
            r.token_us[times.first_token + times.streamed] = seen_ns // 1000
    times.streamed = request.delivered
    # A token that was in flight at the preemption comes before the stall.
    while times.stalled != NONE and r.preemptions[times.stalled].sampled < request.returned:
        r.preemptions[times.stalled].stall_ns = gap
        times.stalled = r.preemptions[times.stalled].earlier


@compiled
def note_queue_changes(s: State, r: Recorder, p: Phases, engine: Record, now: int) -> None:
    """Write down the victims and the first admissions of the step that was just scheduled."""
    cursors, counters = r.cursors[0], r.current[engine.replica]
    index = engine.last_victim
    for _ in range(engine.victims):
        victim, times = s.requests[index], r.times[index]
        if times.measured:
            row = r.preemptions[cursors.preemptions]
            row.request, row.t_ns, row.generated = index, now, victim.generated
            row.recomputed_before, row.stall_ns, row.earlier = victim.recomputed, NONE, times.stalled
            row.sampled, times.stalled = victim.sampled, cursors.preemptions
            counters.preemptions += 1
            cursors.preemptions += 1
            cursors.full |= cursors.preemptions > cursors.preemption_limit
        if cursors.keeps_phases:
            phases.enter(p, engine.number, index, phases.PREEMPTED, now)
        index = victim.earlier_victim
    index = engine.running
    for _ in range(engine.admitted):
        index = s.requests[index].prev
        request = s.requests[index]
        if cursors.keeps_phases and p.stages[index].stage == phases.QUEUED:
            phases.enter(p, engine.number, index, phases.PREFILL, now)
        if (
            engine.enable_prefix_caching
            and r.times[index].measured
            and not (request.preemptions or request.remote)
        ):
            counters.prefix_queries += request.prompt
            counters.prefix_hits += request.hit


@inlined
def _observe(sample: Record, counters: Record, s: State, now: int) -> None:
    sample.t_ns, sample.replica = now, counters.replica
    sample.running = sample.waiting = sample.used_blocks = 0
    for number in range(s.firsts[counters.replica], s.firsts[counters.replica + 1]):
        engine = s.engines[number]
        sample.running += engine.num_running
        sample.waiting += engine.num_waiting
        sample.used_blocks = max(sample.used_blocks, engine.usable_blocks - engine.free_blocks)
    sample.draft_tokens, sample.accepted_tokens = counters.draft_tokens, counters.accepted_tokens
    sample.preemptions = counters.preemptions
    sample.prefix_queries, sample.prefix_hits = counters.prefix_queries, counters.prefix_hits


@inlined
def note_cache_use(s: State, r: Recorder, engine: Record, now: int) -> None:
    """Keep the replica's fullest moment, which regular samples would miss."""
    used = engine.usable_blocks - engine.free_blocks
    engine.most_blocks = max(engine.most_blocks, used)
    engine.most_running = max(engine.most_running, engine.num_running + engine.victims)
    if used > r.fullest[engine.replica].used_blocks and now >= 0:
        _observe(r.fullest[engine.replica], r.current[engine.replica], s, now)


@compiled
def sample_replicas(s: State, r: Recorder, now: int) -> None:
    """Take the regular sample of every replica."""
    cursors = r.cursors[0]
    for replica in range(len(r.current)):
        _observe(r.samples[cursors.samples], r.current[replica], s, now)
        cursors.samples += 1
    cursors.full |= cursors.samples > cursors.sample_limit
    cursors.next_sample_ns = now + cursors.sample_every_ns


@entry_point
def gather(
    source: NDArray[np.int64], starts: NDArray[np.int64], offsets: NDArray[np.int64], into: NDArray[np.int64]
) -> None:
    """Copy the run of `source` at each of `starts` to between two `offsets` of `into`."""
    for run in range(len(starts)):
        piece, target = source[starts[run] :], into[offsets[run] : offsets[run + 1]]
        for i in range(len(target)):
            target[i] = piece[i]

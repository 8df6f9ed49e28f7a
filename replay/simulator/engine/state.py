"""The scheduler's state: arrays of records with named fields, shared by all engines of a fleet."""

import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tracefit.replay.core.compiled import inlined
from tracefit.replay.simulator.scheduler_config import CacheGroup, SchedulerConfig

Record: TypeAlias = Any  # one element of a record array
Records: TypeAlias = NDArray[Any]

NONE = -1
NEW, WAITING, RUNNING, FINISHED = range(4)
FULL, SLIDING, CHUNKED, STATE = range(4)
SEQUENCE_SLOTS, KV_CACHE, TOKEN_BUDGET = range(3)  # why the head of a queue must wait
ENDLESS = 2**31 - 1  # tokens
_KINDS = {"full": FULL, "sliding": SLIDING, "chunked": CHUNKED, "state": STATE}
_DRAWS = 65_521  # a prime


def record(*fields: tuple[str, type]) -> np.dtype[np.void]:
    """A record type laid out as C would."""
    return np.dtype(list(fields), align=True)


LINK = record(("prev", np.int32), ("next", np.int32))

REQUEST = record(
    ("prev", np.int32),  # in the waiting or the running queue
    ("next", np.int32),
    ("status", np.int32),
    ("prompt", np.int32),
    ("output", np.int32),
    ("max_tokens", np.int32),  # of that output, on this engine
    ("computed", np.int32),  # tokens whose KV is computed or scheduled
    ("generated", np.int32),  # output tokens whose step has been scheduled, drafts included
    ("delivered", np.int32),  # and those whose step has returned
    ("in_flight", np.int32),  # tokens in steps that have not returned
    ("sampled", np.int32),  # steps scheduled that yield output
    ("returned", np.int32),  # and those of them that have returned
    ("drafts", np.int32),  # tokens to verify in its next step
    ("room", np.int32),  # tokens that its blocks can take
    ("frees_at", np.int32),  # computed tokens at which a block next leaves a window
    ("eligible", np.int64),  # the first step in which it may decode again
    ("slot", np.int32),  # its row of `holdings` and `tables`, while it runs
    ("expected_hit", np.int32),  # while it waits; vLLM looks again only once the next block is cached
    ("remote", np.int32),  # tokens whose KV a prefill engine hands over
    ("junction", np.int32),  # where its prompt forks from a cached one whose windows were not kept
    ("cacheable", np.int32),  # leading tokens whose full blocks count as cached
    ("indexed", np.int32),  # and those whose blocks are in the prefix index
    ("shared_blocks", np.int32),  # leading blocks that other requests may have too
    ("hit", np.int32),  # tokens found in the cache at the latest admission
    ("first_hit", np.int32),
    ("preemptions", np.int32),
    ("lost", np.int32),  # tokens that had been computed at the latest preemption
    ("recomputed", np.int32),
    ("earlier_victim", np.int32),  # of the same step
    ("priority", np.int32),  # lower goes first
    ("loading", np.int32),  # tokens on their way from the CPU
    ("first_loaded", np.int32),  # of `first_hit`
    ("first_offloaded", np.int32),  # the first block that it renews on the CPU
    ("stores", np.bool_),  # its prompt goes to the CPU once it is computed
    ("order", np.int64),  # of arrival at its engine
    ("loaded_ns", np.int64),  # the clock's, like those of an engine
    ("first_hash", np.int64),  # where its prefix hashes start in `hashes`
    ("identity", np.int64),  # stands for the content that no other request has
)

# One block in the prefix index; or in the free list, a run of blocks that no request can look for.
BLOCK = record(
    ("prev", np.int32),  # in the free list
    ("next", np.int32),
    ("size", np.int32),  # in blocks; 0 if the record is spare
    ("holders", np.int32),
    ("indexed", np.int32),  # in which step it entered the prefix index; 0 if it is not there
    ("key", np.int64),
)

GROUP = record(
    ("kind", np.int32),
    ("window", np.int32),
    ("block_size", np.int32),
    ("most", np.int32),  # blocks that admission asks for; of a state, those that a request holds
)
HOLDING = record(("first", np.int32), ("end", np.int32))  # the positions at which a request has blocks

# A request's part in a step, and the step as a whole.
ENTRY = record(
    ("request", np.int32),
    ("tokens", np.int32),
    ("drafts", np.int32),  # among those tokens; negative for dummies, which are all rejected
    ("emits", np.int32),
)
FLIGHT = record(
    ("size", np.int64),
    ("decodes", np.bool_),  # every entry is one token that yields one
    ("done_ns", np.int64),
    ("stage_free_ns", np.int64),  # not of this step, but of the pipeline stage with its number
)

ENGINE = record(
    # The config.
    ("block_size", np.int64),
    ("alignment", np.int64),  # of a prefix hit: whole blocks of every group
    ("max_model_len", np.int64),
    ("pipeline_parallel_size", np.int64),
    ("max_concurrent_batches", np.int64),
    ("pp_microbatch_min_tokens", np.int64),
    ("num_speculative_tokens", np.int64),
    ("num_lookahead_tokens", np.int64),
    ("draft_slots", np.int64),
    ("stream_interval", np.int64),
    ("ranks", np.int64),  # engines in a replica
    ("lockstep", np.int64),  # engines that step together
    ("longest_request", np.int64),  # the most prompt plus output that it can take
    ("skips_steady", np.bool_),
    ("prefills_only", np.bool_),
    ("forgets", np.bool_),  # some group has a window
    ("checkpoints", np.bool_),  # states are cached, so prefill stops at block boundaries
    ("sparse_retention", np.bool_),
    ("hash_block_size", np.int64),
    ("usable_blocks", np.int64),
    ("watermark_blocks", np.int64),
    ("max_num_seqs", np.int64),
    ("max_num_batched_tokens", np.int64),
    ("long_prefill_token_threshold", np.int64),
    ("window", np.int64),
    ("enable_chunked_prefill", np.bool_),
    ("enable_prefix_caching", np.bool_),
    ("async_scheduling", np.bool_),
    ("scheduler_reserve_full_isl", np.bool_),
    ("reuses_uncached_first", np.bool_),
    ("priority_scheduling", np.bool_),
    ("offloads", np.bool_),
    ("is_polled", np.bool_),  # the router knows its state only as of the last poll
    # Where this engine's part of each array is. A list is named by its anchor.
    ("number", np.int64),
    ("replica", np.int64),
    ("pool", np.int64),
    ("leader", np.int64),  # the first of the engines in its lockstep, which keeps their clock
    ("waiting", np.int64),
    ("running", np.int64),
    ("free_list", np.int64),
    ("last_record", np.int64),  # of `blocks`; its first follows the anchor of the free list
    ("first_bucket", np.int64),
    ("bucket_mask", np.int64),
    # Its present state.
    ("num_waiting", np.int64),
    ("num_running", np.int64),
    ("free_blocks", np.int64),
    ("blank_blocks", np.int64),  # those of them that are taken before any in the free list
    ("newest_record", np.int64),
    ("step", np.int64),
    ("turn", np.int64),  # which of its batches is delivered next, and then filled again
    ("last_turn", np.int64),  # and which was filled last
    ("in_flight", np.int64),  # entries in all of them
    ("routed", np.int64),  # requests sent to the replica, counted on its first rank
    ("added", np.int64),
    ("only_decodes", np.bool_),  # so it was found, and nobody has been queued since
    ("loads", np.int64),  # running requests that wait for blocks from the CPU
    ("polled_load", np.int64),
    ("polled_step", np.int64),
    # The step that was scheduled last.
    ("tokens", np.int64),
    ("sequences", np.int64),
    ("emitting", np.int64),
    ("prefills", np.bool_),  # some running request has not reached decoding
    ("victims", np.int64),
    ("last_victim", np.int64),
    ("blocked_by", np.int64),
    ("admitted", np.int64),  # they now end the running queue
    ("context_tokens", np.int64),  # whose KV attention reads
    ("window_tokens", np.int64),
    ("context_pairs", np.int64),  # of tokens that attend to each other in prefill
    ("window_pairs", np.int64),
    # The clock, which the scheduler never reads.
    ("busy_until_ns", np.int64),
    ("wake_ns", np.int64),
    ("link_free_ns", np.int64),  # of the network to the decode pool
    ("host_link_free_ns", np.int64),
    ("dozes", np.bool_),  # it sleeps only until a load ends
    ("step_ns", np.int64),  # how long the latest step lasts
    # The short cut through steady steps: how many are to come, and a time before which they cannot end.
    ("steady_steps", np.int64),
    ("steady_until_ns", np.int64),
    ("steady_ns", np.float64),  # the part of their time that does not grow
    ("inside_window", np.int64),
    # The most that a simulation has had in use, lead-in included.
    ("most_running", np.int64),
    ("most_blocks", np.int64),
)


class State(NamedTuple):
    """The schedulers of a fleet."""

    engines: Records  # those that only prefill are last
    firsts: NDArray[np.int64]  # the first engine of each replica, followed by the number of engines
    tiers: Records  # each engine's cache on the CPU: its record, but for where the blocks are
    requests: Records  # followed by the anchors of each engine's two queues
    hashes: NDArray[np.int64]  # each stands for a piece of a prompt and everything before it
    blocks: Records  # the first record of each engine anchors its free list
    prefix_index: Records  # a link for each of those, and the hash buckets' anchors, which are 0 until used
    groups: Records
    holdings: Records  # [slot, group]
    tables: NDArray[np.int32]  # [slot, group, position]: a running request's blocks up to `indexed`, or NONE
    slots: NDArray[np.int32]  # [engine, :]: its free slots come after the first `num_running`
    batches: Records  # [engine, turn, :]: the entries of each step in flight
    flights: Records  # [engine, turn]
    decodes_ns: NDArray[
        np.float64
    ]  # [pool, requests]: `batch_ns` of a step that only decodes, once it is known
    acceptance: NDArray[np.int8]  # how many drafts a step accepts; each request starts somewhere in it


class PoolConfig(NamedTuple):
    """The engines of one pool. All pools have the same cache groups."""

    config: SchedulerConfig
    replicas: int = 1
    ranks: int = 1  # engines in a replica
    lockstep: int = 1
    prefills_only: bool = False


def acceptance_pattern(drafts: int, rate: float) -> NDArray[np.int8]:
    """Each draft is accepted with one probability if those before it were, so that `rate` of all are."""
    if not drafts:
        return np.zeros(1, np.int8)
    chances, positions = np.linspace(0, 1, 4097)[:, None], np.arange(1, drafts + 1)
    chance = np.interp(rate, (chances**positions).mean(axis=1), chances[:, 0])
    quantiles = (np.random.default_rng(0).permutation(_DRAWS)[:, None] + 0.5) / _DRAWS
    pattern: NDArray[np.int8] = (quantiles < chance**positions).sum(axis=1).astype(np.int8)
    return pattern


def new_state(
    pools: Sequence[PoolConfig],
    *,
    requests: int,
    longest: int,
    hashes: NDArray[np.int64],
    hash_block_size: int,
    window: int = 0,
) -> State:
    """Idle engines, with room for `requests` requests of up to `longest` tokens."""
    configs = [pool.config for pool in pools]
    groups = _groups(max(configs, key=lambda each: each.max_concurrent_batches * each.max_num_batched_tokens))
    engines = np.concatenate([_engines(pool, number, groups) for number, pool in enumerate(pools)])
    ranks = [pool.ranks for pool in pools for _ in range(pool.replicas)]
    firsts, count = np.cumsum([0, *ranks]), len(engines)
    engines["number"] = number = np.arange(count)
    engines["replica"] = np.repeat(np.arange(len(ranks)), ranks)
    engines["leader"] = number - (number - firsts[engines["replica"]]) % engines["lockstep"]
    engines["waiting"], engines["running"] = requests + 2 * number, requests + 2 * number + 1
    engines["hash_block_size"], engines["window"] = hash_block_size, window

    tiers = engines[: count if engines["offloads"].any() else 0].copy()
    tiers["usable_blocks"] = [configs[number].num_cpu_blocks for number in tiers["pool"]]
    caching = engines["enable_prefix_caching"]  # without it blocks are only counted
    sizes = np.concatenate([engines["usable_blocks"] * caching, tiers["usable_blocks"]])
    blocks, prefix_index = _free_lists(
        [*engines, *tiers], sizes.tolist(), np.zeros if len(hashes) else _untouched
    )
    drafting = max(configs, key=lambda each: each.num_speculative_tokens)
    drafts, turns = drafting.num_speculative_tokens, int(engines["max_concurrent_batches"].max())
    slots = min(int(engines["max_num_seqs"].max()), requests)
    positions = max((longest + 3 * drafts) // drafting.block_size, drafts) + 1 if caching.any() else 1
    return State(
        engines=engines,
        firsts=firsts,
        tiers=tiers,
        requests=_with_queues(requests, 2 * count),
        hashes=hashes,
        blocks=blocks,
        prefix_index=prefix_index,
        groups=groups,
        holdings=np.zeros((count * slots, len(groups)), HOLDING),
        # Only the pages that are written take memory, and slots are reused last in, first out.
        tables=np.empty((count * slots, len(groups), positions), np.int32),
        slots=np.arange(count * slots, dtype=np.int32).reshape(count, slots),
        batches=np.zeros((count, turns, slots), ENTRY),
        flights=np.zeros((count, turns), FLIGHT),
        decodes_ns=np.zeros((len(pools), slots + 1)),
        acceptance=acceptance_pattern(drafts, drafting.acceptance_rate),
    )


def _engines(pool: PoolConfig, number: int, groups: Records) -> Records:
    config, engines = pool.config, np.zeros(pool.replicas * pool.ranks, ENGINE)
    for name in (*vars(config).keys() & set(ENGINE.names or ()), "max_concurrent_batches", "longest_request"):
        engines[name] = getattr(config, name)
    engines["pool"], engines["prefills_only"] = number, pool.prefills_only
    engines["ranks"], engines["lockstep"] = pool.ranks, pool.lockstep
    engines["skips_steady"] = config.pipeline_parallel_size == 1 and not config.num_speculative_tokens
    engines["alignment"] = math.lcm(*groups["block_size"].tolist())
    engines["forgets"] = groups["window"].any()
    engines["checkpoints"] = config.enable_prefix_caching and STATE in groups["kind"]
    engines["usable_blocks"] = engines["free_blocks"] = config.num_gpu_blocks - 1
    engines["watermark_blocks"] = int(config.watermark * config.num_gpu_blocks)
    engines["offloads"], engines["blocked_by"] = config.num_cpu_blocks > 0, NONE
    return engines


def _untouched(count: int, dtype: np.dtype[np.void]) -> Records:
    """Zeros of which few will be written. NumPy asks for huge pages, and each is cleared at its first use."""
    return np.frombuffer(mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE), dtype)


def _free_lists(
    owners: list[Record], sizes: list[int], zeros: Callable[..., Records]
) -> tuple[Records, Records]:
    """Spare records for each of `owners`, which learn where theirs are, and an empty index of them.

    There are more records than blocks, so that a spare one is never far.
    """
    counts = [2 + size + size // 4 for size in sizes]
    pool, first, first_bucket = zeros(sum(counts), BLOCK), 0, sum(counts)
    for owner, size, count in zip(owners, sizes, counts, strict=True):
        buckets = 1 << size.bit_length()
        owner["free_list"] = owner["newest_record"] = pool["prev"][first] = pool["next"][first] = first
        owner["last_record"], owner["blank_blocks"] = first + count - 1, size
        owner["first_bucket"], owner["bucket_mask"] = first_bucket, buckets - 1
        first, first_bucket = first + count, first_bucket + buckets
    return pool, zeros(first_bucket, LINK)


def _groups(config: SchedulerConfig) -> Records:
    def most(group: CacheGroup) -> int:
        if group.kind == "state":
            return 1 + config.num_speculative_tokens
        return config.most_blocks(group, config.max_model_len) if group.window else ENDLESS

    rows = [(_KINDS[g.kind], g.window, config.block_size * g.span, most(g)) for g in config.cache_groups]
    return np.array(rows, GROUP)


def _with_queues(requests: int, queues: int) -> Records:
    array = np.zeros(requests + queues, REQUEST)
    array["prev"][requests:] = array["next"][requests:] = np.arange(requests, requests + queues)
    return array


# Circular doubly linked lists over records with `prev` and `next`. An anchor node marks each list's ends.


@inlined
def push_back(nodes: Records, anchor: int, node: int) -> None:
    last = nodes[anchor].prev
    nodes[node].prev, nodes[node].next = last, anchor
    nodes[last].next = nodes[anchor].prev = node


@inlined
def push_front(nodes: Records, anchor: int, node: int) -> None:
    first = nodes[anchor].next
    nodes[node].prev, nodes[node].next = anchor, first
    nodes[first].prev = nodes[anchor].next = node


@inlined
def unlink(nodes: Records, node: int) -> None:
    before, after = nodes[node].prev, nodes[node].next
    nodes[before].next, nodes[after].prev = after, before

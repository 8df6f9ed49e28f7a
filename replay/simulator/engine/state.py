"""The scheduler's state: arrays of records with named fields, shared by all replicas of a fleet."""

from dataclasses import asdict
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tracefit.replay.simulator.scheduler_config import SchedulerConfig

Record: TypeAlias = Any  # one element of a record array
Records: TypeAlias = NDArray[Any]

NONE = -1
NEW, WAITING, RUNNING, FINISHED = range(4)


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
    ("computed", np.int32),  # tokens whose KV is computed or scheduled
    ("generated", np.int32),  # output tokens whose step has been scheduled
    ("delivered", np.int32),  # and those whose step has returned
    ("slot", np.int32),  # its row of `tables`, while it runs
    ("blocks", np.int32),
    ("cacheable", np.int32),  # leading tokens whose full blocks count as cached
    ("indexed", np.int32),  # leading blocks that are in the prefix index
    ("shared_blocks", np.int32),  # leading blocks that other requests may have too
    ("hit", np.int32),  # tokens found in the cache at the latest admission
    ("first_hit", np.int32),
    ("preemptions", np.int32),
    ("lost", np.int32),  # tokens that had been computed at the latest preemption
    ("recomputed", np.int32),
    ("first_hash", np.int64),  # where its prefix hashes start in `hashes`
    ("identity", np.int64),  # stands for the content that no other request has
)

BLOCK = record(
    ("prev", np.int32),  # in the free list
    ("next", np.int32),
    ("holders", np.int32),
    ("indexed", np.bool_),
    ("key", np.int64),
)

ENGINE = record(
    # The config.
    ("block_size", np.int64),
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
    # Where this replica's part of each array is. A list is named by its anchor.
    ("replica", np.int64),
    ("waiting", np.int64),
    ("running", np.int64),
    ("free_list", np.int64),
    ("first_bucket", np.int64),
    ("bucket_mask", np.int64),
    # Its present state.
    ("num_waiting", np.int64),
    ("num_running", np.int64),
    ("free_blocks", np.int64),
    ("turn", np.int64),  # which of its two batches is delivered next, and then filled again
    ("due", np.int64),  # requests in that batch
    ("ahead", np.int64),  # and in the other, under async scheduling
    # The step that was scheduled last.
    ("tokens", np.int64),
    ("sequences", np.int64),
    ("emitting", np.int64),
    ("victims", np.int64),  # they now lead the waiting queue
    ("admitted", np.int64),  # they now end the running queue
    ("context_tokens", np.int64),  # whose KV attention reads
    ("window_tokens", np.int64),
    ("context_pairs", np.int64),  # of tokens that attend to each other in prefill
    ("window_pairs", np.int64),
    # The clock, which the scheduler never reads.
    ("busy_until_ns", np.int64),
    ("wake_ns", np.int64),
    # The most that a simulation has had in use, lead-in included.
    ("most_running", np.int64),
    ("most_blocks", np.int64),
)


class State(NamedTuple):
    """The schedulers of a fleet."""

    engines: Records
    requests: Records  # followed by the anchors of each replica's two queues
    hashes: NDArray[np.int64]  # each stands for a piece of a prompt and everything before it
    blocks: Records  # the null block of each replica anchors its free list
    prefix_index: Records  # a link for each block, followed by the anchors of the hash buckets
    tables: NDArray[np.int32]  # [slot, position]: the blocks of each running request
    slots: NDArray[np.int32]  # [replica, :]: its free slots come after the first `num_running`
    batches: NDArray[np.int32]  # [replica, turn, :]: the requests that emit a token in a step in flight


def new_state(
    config: SchedulerConfig,
    *,
    requests: int,
    longest: int,
    hashes: NDArray[np.int64],
    hash_block_size: int,
    window: int = 0,
    replicas: int = 1,
) -> State:
    """Idle replicas, with room for `requests` requests of up to `longest` tokens."""
    caching = config.enable_prefix_caching  # without it blocks are only counted
    blocks = config.num_gpu_blocks if caching else 1
    buckets = 1 << (blocks - 1).bit_length()
    slots = min(config.max_num_seqs, requests)
    replica = np.arange(replicas)

    engines = np.zeros(replicas, ENGINE)
    for name, value in asdict(config).items():
        if name in (ENGINE.names or ()):
            engines[name] = value
    engines["hash_block_size"], engines["window"] = hash_block_size, window
    engines["usable_blocks"] = engines["free_blocks"] = config.num_gpu_blocks - 1
    engines["watermark_blocks"] = int(config.watermark * config.num_gpu_blocks)
    engines["replica"] = replica
    engines["waiting"], engines["running"] = requests + 2 * replica, requests + 2 * replica + 1
    engines["free_list"] = replica * blocks
    engines["first_bucket"], engines["bucket_mask"] = replicas * blocks + replica * buckets, buckets - 1

    pool = np.zeros((replicas, blocks), BLOCK)
    numbers = np.arange(pool.size, dtype=np.int32).reshape(pool.shape)
    pool["prev"], pool["next"] = np.roll(numbers, 1, axis=1), np.roll(numbers, -1, axis=1)
    return State(
        engines=engines,
        requests=_with_anchors(REQUEST, requests, 2 * replicas),
        hashes=hashes,
        blocks=pool.ravel(),
        prefix_index=_with_anchors(LINK, pool.size, replicas * buckets),
        # Only the pages that are written take memory, and slots are reused last in, first out.
        tables=np.empty((replicas * slots, longest // config.block_size + 1 if caching else 1), np.int32),
        slots=np.arange(replicas * slots, dtype=np.int32).reshape(replicas, slots),
        batches=np.zeros((replicas, 2, slots), np.int32),
    )


def _with_anchors(dtype: np.dtype[np.void], nodes: int, anchors: int) -> Records:
    array = np.zeros(nodes + anchors, dtype)
    array["prev"][nodes:] = array["next"][nodes:] = np.arange(nodes, nodes + anchors)
    return array

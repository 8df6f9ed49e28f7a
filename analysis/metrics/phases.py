"""The phases of a measured run's requests, inferred from their tokens and the server's queue.

At each sample, the requests that the server counts as waiting are those that get their first token last.
They wait for what was exhausted then or at the sample before: the slots, else the cache, else the token
budget. A reply decodes at the lower quartile of its gaps, and the rest is put down to others' prefills.
"""

import numpy as np
import polars as pl

from tracefit.analysis.metrics.definitions import FULL_CACHE
from tracefit.analysis.metrics.token_gaps import Ints
from tracefit.replay.runs.run import OK, PHASE_SCHEMA, QUEUES, Tables, conform


def infer_phases(
    tables: Tables, max_num_seqs: int | None, kv_tokens: int | None, token_budget: int | None = None
) -> pl.DataFrame:
    """`tables` has requests as they are stored. The limits are those of a replica, where known."""
    requests = tables.requests.filter(pl.col("first_us").is_not_null()).sort("sent_us")
    stalls = tables.preemptions.drop_nulls("stall_us").unique(["request_id", "tokens_at_risk"])
    requests = requests.join(
        stalls.group_by("request_id").agg(preempted_us=pl.col("stall_us").sum()),
        on="request_id",
        how="left",
        maintain_order="left",
    )
    if (samples := tables.metrics.drop_nulls(["waiting", "running"])).height:
        queued = _queued_us(requests, _blocked(samples, stalls, max_num_seqs), kv_tokens, token_budget)
        requests = requests.with_columns(
            **dict(zip((f"{name}_us" for name in QUEUES), queued.T, strict=True))
        )
    streaming = pl.col("last_us") - pl.col("first_us")
    preempted = pl.min_horizontal(pl.col("preempted_us").fill_null(0), streaming)
    decode = pl.min_horizontal(pl.col("steady_us").fill_null(0), streaming - preempted)
    rows = requests.filter(status=OK).with_columns(
        preempted_us=preempted, decode_us=decode, other_prefills_us=streaming - preempted - decode
    )
    return conform(rows, PHASE_SCHEMA)


def _blocked(samples: pl.DataFrame, stalls: pl.DataFrame, max_num_seqs: int | None) -> pl.DataFrame:
    """For each time with a queue: its length without the preempted, and the state of its longest part."""
    t, running = pl.col("t_us"), pl.col("running")
    # A server that does not state its limit shows it by queueing again and again at its largest batch.
    at_the_top = samples.filter(pl.col("waiting") > 0, running == running.max()).height
    limit = max_num_seqs or (samples["running"].max() if at_the_top >= 3 else None)
    fleet = (
        samples.sort("t_us", "waiting")
        .group_by("t_us", maintain_order=True)
        .agg(pl.col("waiting").sum(), running.last(), pl.col("kv_usage").last().fill_null(0))
        .with_columns(width_us=(t.shift(-1).fill_null(t) - t.shift(1).fill_null(t)) // 2)
    )
    began, ended = stalls["t_us"].sort(), (stalls["t_us"] + stalls["stall_us"]).sort()
    stalled = began.search_sorted(fleet["t_us"]).cast(pl.Int64) - ended.search_sorted(fleet["t_us"])
    return fleet.with_columns(
        waiting=pl.col("waiting") - stalled,
        no_slot=running >= (limit or np.inf),
        no_room=(stalled > 0) | (pl.col("kv_usage") >= FULL_CACHE),
    ).filter(pl.col("waiting") > 0)


def _queued_us(
    requests: pl.DataFrame, blocked: pl.DataFrame, kv_tokens: int | None, token_budget: int | None
) -> Ints:
    """[request, cause]. Each sample stands for the time half way to its neighbours."""
    sent, first, prompt = (requests[name].to_numpy() for name in ("sent_us", "first_us", "prompt_tokens"))
    queued, pending, seen = np.zeros((len(sent), len(QUEUES))), np.zeros(0, np.int64), 0
    columns = blocked.select("t_us", "width_us", "waiting", "kv_usage", "no_slot", "no_room")
    held_by, held_until = None, 0
    for t_us, width_us, count, kv_usage, no_slot, no_room in columns.iter_rows():
        arrived = int(np.searchsorted(sent, t_us, side="right"))
        pending, seen = np.concatenate([pending, np.arange(seen, arrived)]), arrived
        pending = pending[first[pending] > t_us]
        if len(waiting := pending[np.argsort(first[pending], kind="stable")[-count:]]):
            room = (1 - kv_usage) * (kv_tokens or 0)
            # If one step can fill the cache, the queue behind those that fit waits for the cache too.
            blocking = waiting if room < (token_budget or 0) else waiting[:1]
            too_large = kv_tokens and prompt[blocking].sum() > room
            full = "sequence_slots" if no_slot else "kv_cache" if no_room or too_large else None
            # Between one request's end and the next admission nothing looks full, for a step.
            cause = full or (held_by if t_us <= held_until else None) or "token_budget"
            held_by, held_until = full, t_us + width_us * 3 // 2
            queued[waiting, QUEUES.index(cause)] += width_us
    within = np.minimum(1, (first - sent) / np.maximum(queued.sum(axis=1), 1))
    whole: Ints = (queued * within[:, None]).astype(np.int64)
    return whole

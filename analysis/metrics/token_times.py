"""Token times: how the store keeps them, and the preemptions and phases that they show in a measured run."""

import numpy as np
import numpy.typing as npt
import polars as pl

from tracefit.analysis.metrics.definitions import FULL_CACHE
from tracefit.replay.runs.run import OK, PHASE_SCHEMA, PREEMPTION_SCHEMA, QUEUES, Tables, conform
from tracefit.replay.workload.arrays import Ints, as_lists


def flatten(lists: pl.Series) -> tuple[Ints, Ints]:
    """A list column as its values and its offsets; a null list is an empty one."""
    offsets = np.concatenate([[0], lists.list.len().fill_null(0).cast(pl.Int64).to_numpy().cumsum()])
    return lists.to_arrow().flatten().to_numpy().astype(np.int64, copy=False), offsets


def _count_each(marked: npt.NDArray[np.bool_], offsets: Ints) -> Ints:
    return np.diff(np.searchsorted(np.flatnonzero(marked), offsets))


def with_gaps(requests: pl.DataFrame) -> pl.DataFrame:
    """Replace `token_us` with its gaps, and with the figures that a summary needs of them.

    A gap in microseconds is `gap_high` × 256 + `gap_low`, and a first token's is 0. The low byte is noise
    and the rest repeats, so apart they take about 1.5 bytes a token, even in a small file.
    """
    times, offsets = flatten(requests["token_us"])
    starts = offsets[:-1][np.diff(offsets) > 0]
    gaps = np.zeros(len(times), np.int64)
    np.subtract(times[1:], times[:-1], out=gaps[1:])
    gaps[starts] = 0
    high = np.right_shift(gaps, 8, out=np.empty(len(gaps), np.int32), casting="unsafe")
    low, still = gaps.astype(np.uint8), gaps <= 0
    moves = np.diff(offsets) - _count_each(still, offsets)
    # Tokens that came with the first took no time that the client could see, so TPOT must not count them.
    moved = np.append(np.flatnonzero(still[:-1] & ~still[1:]) + 1, len(gaps))
    first_tokens = np.minimum(moved[np.searchsorted(moved, offsets[:-1])], offsets[1:]) - offsets[:-1]
    still[starts] = False
    still[:-1] |= still[1:]  # now the tokens that share their time with another
    # The lower quartile of a reply's gaps is a step that no prefill lengthened.
    quartiles = offsets[1:] - moves + (moves - 1) // 4
    for start, quartile, end in np.column_stack([offsets[:-1], quartiles, offsets[1:]])[moves > 0].tolist():
        gaps[start:end].partition(quartile - start)
    steady_us = np.zeros(len(moves), np.int64)
    steady_us[moves > 0] = gaps[quartiles[moves > 0]] * moves[moves > 0]
    return requests.drop("token_us").with_columns(
        first_tokens=first_tokens.clip(1),  # also where the token times were not kept
        merged_tokens=_count_each(still, offsets),
        steady_us=pl.when(pl.Series(np.diff(offsets) > 0)).then(pl.Series(steady_us)),
        gap_high=as_lists(high, offsets),
        gap_low=as_lists(low, offsets),
    )


def count_gaps(stored: pl.DataFrame) -> pl.DataFrame:
    """How often each `gap_us` lies between two deliveries of tokens, in the requests that succeeded.

    Tokens that come together make one gap, as in vLLM's histogram of inter-token latency.
    """
    ok = stored.filter(status=OK)
    gaps = pl.Series("gap_us", (flatten(ok["gap_high"])[0] << 8) + flatten(ok["gap_low"])[0])
    return gaps.value_counts().filter(pl.col("gap_us") > 0)


def itl_figures(gaps: pl.DataFrame, limit_ms: float | None = None) -> dict[str, float]:
    """The mean, the percentiles and the share within a limit, from rows such as those of `count_gaps`."""
    if gaps.is_empty():
        return {}
    gaps = gaps.sort("gap_us")
    ms, counts = gaps["gap_us"].to_numpy() / 1000, gaps["count"].cast(pl.Int64).to_numpy()
    total = int(counts.sum())
    figures = {"itl_mean_ms": float(ms @ counts) / total}
    for percent in (50, 95, 99):
        rank, part = divmod((total - 1) * percent / 100, 1)
        low, high = ms[np.searchsorted(counts.cumsum(), [rank, min(rank + 1, total - 1)], side="right")]
        figures[f"itl_p{percent}_ms"] = float(low + part * (high - low))
    if limit_ms:
        figures["itl_attainment"] = int(counts[ms <= limit_ms].sum()) / total
    return figures


def token_times(stored: pl.DataFrame) -> tuple[Ints, Ints]:
    """Every token's time in microseconds, and each request's offsets into them, from stored rows."""
    high, offsets = flatten(stored["gap_high"])
    elapsed = ((high << 8) + flatten(stored["gap_low"])[0]).cumsum()
    counts = np.diff(offsets)
    some = counts > 0
    origin = stored["first_us"].fill_null(0).to_numpy()[some] - elapsed[offsets[:-1][some]]
    return elapsed + np.repeat(origin, counts[some]), offsets


# The counter and the tokens reach us by different paths, and the counter only at each sample.
_COUNTER_SLACK_US = 250_000


def infer_preemptions(stored: pl.DataFrame, metrics: pl.DataFrame) -> pl.DataFrame:
    """One row for each preemption that the counter in `metrics` saw, from a run's stored requests.

    Every running request gets one token a step. So sort the tokens by time and start a new step whenever a
    stream repeats: a stream that skips a step was taken out of the batch. A long prefill delays the whole
    batch and makes nobody skip. A preemption before the first token, or a second one within the same stall,
    leaves no mark, and is reported as unattributed.
    """
    counter = metrics.drop_nulls("preemptions_total").sort("t_us")
    sampled_us, totals = counter["t_us"].to_numpy(), counter["preemptions_total"].to_numpy()
    unclaimed = np.diff(totals, prepend=0).clip(0)  # the counter's rise up to each sample
    stalls = _stalls(stored)
    claimed = []
    # The first skipped step lies between the victim's last token and the others' next ones.
    earliest = np.searchsorted(sampled_us, stalls["t_us"].to_numpy() - _COUNTER_SLACK_US)
    latest = np.searchsorted(sampled_us, stalls["skipped_by_us"].to_numpy() + _COUNTER_SLACK_US)
    for row in _surest_first(stalls, int(unclaimed.sum())):
        rises = np.flatnonzero(unclaimed[earliest[row] : latest[row] + 1])
        if len(rises):
            unclaimed[earliest[row] + rises[0]] -= 1
            claimed.append(row)
    inferred = stalls[claimed].with_columns(basis=pl.lit("inferred"))
    rest = pl.DataFrame({"t_us": np.repeat(sampled_us, unclaimed)}).with_columns(basis=pl.lit("unattributed"))
    return pl.concat(conform(frame, PREEMPTION_SCHEMA) for frame in (inferred, rest)).sort("t_us")


def _surest_first(stalls: pl.DataFrame, counted: int) -> list[int]:
    """The stalls in the order to match them: the `counted` longest by time, and then the rest."""
    ranked = np.argsort(-stalls["skipped"].to_numpy(), kind="stable")
    return [*np.sort(ranked[:counted]).tolist(), *ranked[counted:].tolist()]


def _steps(streams: Ints) -> Ints:
    """The step of each event, given their streams in time order."""
    steps, step, last_step = [], 0, [-1] * (int(streams.max(initial=0)) + 1)
    for stream in streams.tolist():
        step += last_step[stream] == step
        last_step[stream] = step
        steps.append(step)
    return np.array(steps, dtype=np.int64)


def _stalls(stored: pl.DataFrame) -> pl.DataFrame:
    times, offsets = token_times(stored)
    streams = np.repeat(np.arange(stored.height), np.diff(offsets))
    # An event is the tokens of one stream that share a time.
    starts = np.flatnonzero((np.diff(times, prepend=-1) != 0) | (np.diff(streams, prepend=-1) != 0))
    at_us, stream, size = times[starts], streams[starts], np.diff(starts, append=len(times))
    by_time = np.argsort(at_us, kind="stable")
    step = np.empty_like(at_us)
    step[by_time] = _steps(stream[by_time])
    # An event of k tokens accounts for k steps by itself.
    skipped = np.diff(step) - size[1:]
    before = np.flatnonzero((np.diff(stream) == 0) & (skipped > 0))
    victims = stream[before]
    step_ends = np.searchsorted(step[by_time], step[before] + 1, side="right") - 1
    return pl.DataFrame(
        {
            "request_id": stored["request_id"].to_numpy()[victims],
            "t_us": at_us[before],
            "stall_us": at_us[before + 1] - at_us[before],
            "tokens_at_risk": stored["prompt_tokens"].to_numpy()[victims]
            + starts[before + 1]
            - offsets[victims],
            "skipped": skipped[before],
            "skipped_by_us": at_us[by_time][step_ends],
        }
    ).sort("t_us")


def infer_phases(
    tables: Tables, max_num_seqs: int | None, kv_tokens: int | None, token_budget: int | None = None
) -> pl.DataFrame:
    """The phases of a measured run's stored requests. The limits are one replica's, where known.

    At each sample, the requests that the server counts as waiting are those that get their first token last.
    They wait for what was exhausted then or at the sample before: the slots, else the cache, else the token
    budget. A reply decodes at the lower quartile of its gaps, and the rest is put down to others' prefills.
    """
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
    """The samples that have a queue, with its length less the preempted, and what was exhausted."""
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
    """Queue time by request and cause. Each sample stands for the time half way to its neighbours."""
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

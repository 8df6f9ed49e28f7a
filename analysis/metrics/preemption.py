"""Who was preempted, inferred from token times and reconciled with vLLM's counter.

Every running request gets one token a step. So sort the tokens by time and start a new step whenever a
stream repeats: a stream that skips a step was taken out of the batch. A long prefill delays the whole
batch and makes nobody skip. A preemption before the first token, or a second one within the same stall,
leaves no mark, and is reported as unattributed.
"""

import numpy as np
import polars as pl

from tracefit.analysis.metrics.token_gaps import Ints, token_times
from tracefit.replay.runs.run import PREEMPTION_SCHEMA, conform

# The counter and the tokens reach us by different paths, and the counter only at each sample.
_COUNTER_SLACK_US = 250_000


def infer_preemptions(stored: pl.DataFrame, metrics: pl.DataFrame) -> pl.DataFrame:
    """One row for each preemption that the counter in `metrics` saw, from a run's stored requests."""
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
    """As many of the longest stalls as the counter allows, in time order; then the others."""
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

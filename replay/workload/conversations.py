"""Whole sessions in a profile: taking a sample of them, and drawing new traffic from it."""

import numpy as np
import polars as pl

from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload import prefixes
from tracefit.replay.workload.disguise import disguise
from tracefit.replay.workload.growth import own_text, share_of_sessions
from tracefit.replay.workload.hashes import NO_REQUEST, Ints
from tracefit.replay.workload.profile import Arrivals, Conversations
from tracefit.replay.workload.quantiles import Floats, stratified
from tracefit.replay.workload.select import with_hashes, with_think_times
from tracefit.replay.workload.workload import Workload

SAMPLE_REQUESTS = 30_000  # about a megabyte
_FEWEST_SAMPLED = 100  # sessions; fewer cannot stand for the others
_REACH, _REACH_SESSIONS = 1 / 48, 30  # how far a session moves when it is used again, in order of starts
_LONGEST_MS = 21 * 86_400_000


def sample_sessions(trace: Trace, session: Ints, starts: Arrivals) -> Conversations | None:
    """None if the sessions are so long that a sample would hold too few, as when an id is an API key's."""
    rows = share_of_sessions(
        session, SAMPLE_REQUESTS / len(session), np.random.default_rng(0), at_least_one=True
    )
    firsts, number = np.unique(session[rows], return_inverse=True)
    if len(rows) > 2 * SAMPLE_REQUESTS or (len(rows) < len(session) and len(firsts) < _FEWEST_SAMPLED):
        return None
    sample = with_hashes(Workload("", "", with_think_times(trace.requests[rows]), trace.hash_block_size))
    requests, block_size = sample.requests, sample.hash_block_size or prefixes.BLOCK
    reuse = prefixes.hash_reuse(requests, block_size)

    def milliseconds(seconds: pl.Expr) -> pl.Expr:
        return (seconds * 1000).round().clip(0, _LONGEST_MS).cast(pl.Int64)

    logged = requests.select(
        session=pl.Series(number),
        prompt=pl.col("prompt_tokens").cast(pl.Int64),
        output="output_tokens",
        gap_ms=milliseconds(pl.col("arrival_s").diff().over(pl.lit(pl.Series(number)))).fill_null(0),
        think_ms=milliseconds(pl.col("think_s").fill_nan(None)),
        repeats=reuse["reused"].cast(pl.Int64),
        back=reuse["distance"].fill_null(0),
    )
    columns = disguise(logged, block_size).select(each.name for each in logged if each.count())
    return Conversations(starts=starts, **columns.to_dict(as_series=False))


def choose_sessions(sample: Conversations, count: int, rng: np.random.Generator) -> pl.DataFrame:
    """`count` requests of whole sessions, but for the last. Every session is used before any is used again.

    Each has its `row` in the sample, the number of that `use`, and its new `session`. Those are numbered in
    the order in which they are to start: the logged one, with each further use moved along it.
    """
    session = np.array(sample.session)
    sessions, uses = int(session.max()) + 1, -(-count // len(session))
    by_chance = np.argsort(rng.permutation(sessions)[session], kind="stable")
    rows, use = np.tile(by_chance, uses)[:count], np.arange(count) // len(session)
    reach = min(0.25, max(_REACH, _REACH_SESSIONS / sessions))
    shifts = np.append(0, reach * (2 * stratified(uses - 1, rng) - 1))
    chosen = pl.DataFrame({"row": rows, "use": use, "order": (session[rows] / sessions + shifts[use]) % 1})
    return chosen.select("row", "use", session=pl.struct("order", "use").rank("dense").cast(pl.Int64) - 1)


def draw_turns(
    sample: Conversations,
    chosen: pl.DataFrame,
    starts_s: Floats,
    duration_s: float,
    block_size: int | None,
    rng: np.random.Generator,
) -> pl.DataFrame:
    """The chosen requests, with their sessions starting at these times.

    Turns that would come after the end go round to the start, as a session that was already under way.
    """
    logged = pl.DataFrame(
        {
            "session": sample.session,
            "prompt_tokens": sample.prompt,
            "output_tokens": sample.output,
            "arrival_s": sample.gap_ms,
            "think_s": pl.Series(sample.think_ms or [None] * len(sample.session), dtype=pl.Float64) / 1000,
        }
    ).with_columns(
        pl.col("arrival_s").cum_sum().over("session") / 1000,
        hash_ids=_hashes(sample, block_size) if block_size else pl.lit(None, pl.List(pl.Int64)),
    )
    drawn, session = logged[chosen["row"]], chosen["session"].to_numpy()
    laps, arrival_s = np.divmod(starts_s[session] + drawn["arrival_s"].to_numpy(), duration_s)
    laps = laps.astype(np.int64)
    if block_size:
        users = np.unique(chosen["use"].to_numpy() * (laps.max() + 1) + laps, return_inverse=True)[1]
        drawn = drawn.with_columns(own_text(drawn, users, logged, np.array(sample.session), rng))
    return drawn.with_columns(session=session + laps * len(starts_s), arrival_s=arrival_s.round(6))


def _hashes(sample: Conversations, block_size: int) -> pl.Series:
    """The sample's prefix tree. Lengths are rounded up, so that a partly filled block is shared too."""
    prompts, repeats = (
        -(-np.array(each) // block_size) * block_size for each in (sample.prompt, sample.repeats)
    )
    back = np.array(sample.back)
    parents = np.where(back, np.arange(len(back)) - back, NO_REQUEST)
    return prefixes.link_prefixes(prompts, repeats, parents, block_size)

"""Growth as more users: further sessions like the logged ones, at the pace at which those were logged."""

import math
from dataclasses import replace

import numpy as np
import polars as pl

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload import diagnostics
from tracefit.replay.workload.arrays import Floats, Ints, as_lists, flat_hashes, stratified
from tracefit.replay.workload.offered import offered
from tracefit.replay.workload.options import check_positive, check_size
from tracefit.replay.workload.prefixes import has_hashes, session_numbers

# What only two sessions share is more likely one user's document, or a sub-agent, than a system prompt.
_SESSIONS_OF_A_COMMON_PREFIX = 3
HASH_RANGE = 2**48  # of the hashes that are drawn for one trace or profile
_FIRST_ADDED_ID = 10**12
_REACH_S, _REACH_GAPS = (60, 300), 30


def grow(trace: Trace, factor: float, seed: int = 0) -> Trace:
    """The trace with `factor` times the users. Below 1, that is a seeded share of whole sessions.

    The logged requests stay. An added session has the turns, think times and tenant of a logged one, starts
    some minutes from it, and has a text of its own but for the prefixes that many sessions have in common.
    Added requests get ids that no stored one has, and the result is no version of a stored trace.
    """
    check_positive(growth=factor)
    if factor == 1:
        return trace
    requests = (trace := offered(trace, seed)).requests
    if not trace.timed or requests["arrival_s"][0] == requests["arrival_s"][-1]:
        raise InputError(
            f"Growth adds users over time, and the requests of {trace.name} do not arrive over time. "
            "Drop --growth, or give them a rate with `tracefit synth`."
        )
    check_size(math.ceil(factor * requests.height))
    rng = np.random.default_rng([seed, 1])  # not the draws of a fraction
    session = session_numbers(requests, trace.hash_block_size)
    whole = int(factor)
    some = share_of_sessions(session, factor - whole, rng, at_least_one=not whole)
    if not whole:
        grown = requests[some]
    else:
        rows = np.concatenate([np.tile(np.arange(requests.height), whole - 1), some])
        grown = pl.concat([requests, _added(requests, session, rows, rng)])
    warnings = trace.warnings
    if abs((reached := grown.height / requests.height) / factor - 1) > 0.05:
        warnings += (diagnostics.GROWTH_NOT_REACHED(reached=reached, asked=factor),)
    grown = grown.sort("arrival_s", maintain_order=True)
    return replace(trace, requests=grown, version=None, digest=None, warnings=warnings)


def share_of_sessions(session: Ints, share: float, rng: np.random.Generator, *, at_least_one: bool) -> Ints:
    """The rows of whole sessions, drawn at random until they come nearest to that share of the requests."""
    sizes = np.bincount(session)
    names = rng.permutation(np.flatnonzero(sizes))
    chosen, sizes = np.zeros(len(sizes), np.bool_), sizes[names]
    count = np.searchsorted(np.cumsum(sizes) - sizes / 2, share * len(session))
    chosen[names[: max(int(count), at_least_one)]] = True
    return np.flatnonzero(chosen[session])


def _added(requests: pl.DataFrame, session: Ints, rows: Ints, rng: np.random.Generator) -> pl.DataFrame:
    """Copies of these rows, which go through the requests in order, once for each copy."""
    copy = np.arange(len(rows)) // requests.height
    times = requests["arrival_s"].to_numpy()
    moved, wrapped = _moved(times - times[0], session, rows, copy, rng)
    users = 2 * copy + wrapped  # the turns that went round the end are a session that was under way
    later_us = pl.Series(np.rint((moved + times[0] - times[rows]) * 1e6).astype(np.int64))
    added = requests[rows].with_columns(
        request_id=_FIRST_ADDED_ID + pl.int_range(len(rows)),
        arrival_s=pl.col("arrival_s") + later_us / 1e6,
        arrived_at=pl.col("arrived_at") + later_us.cast(pl.Duration("us")),
        session=pl.format("{}+{}", "session", pl.Series(users + rng.integers(2**40))),
        log_id=pl.lit(None, pl.String),
    )
    if not len(rows) or not has_hashes(requests):
        return added
    return added.with_columns(private_hashes(added, users, requests, session, rng))


def _moved(
    times: Floats, session: Ints, rows: Ints, copy: Ints, rng: np.random.Generator
) -> tuple[Floats, Ints]:
    """The new times, and which went round an end of the trace.

    A copy moves as one, so it is as bursty as the log, and by minutes, so it follows the same daily curve and
    bursts at other moments. A session that would cross an end goes round whole, if there is room.
    """
    span_s, copies = times[-1], int(copy.max(initial=0)) + 1
    reach_s = min(span_s / 4, max(np.clip(span_s / 20, *_REACH_S), _REACH_GAPS * span_s / len(times)))
    # Evenly over twice the reach, of which the log itself has the middle.
    places = (np.arange(copies) + 0.75 + stratified(copies, rng) / 2) / (copies + 1)
    shifts_s = (2 * reach_s * ((places + 0.5) % 1 - 0.5))[rng.permutation(copies)]
    ends_s = np.zeros(len(times))
    np.maximum.at(ends_s, session, times)
    first_s = times[session[rows]]
    room_s = span_s - (ends_s[session[rows]] - first_s)
    start_s = first_s + shifts_s[copy]
    start_s = np.where(room_s >= 2 * reach_s, start_s % np.maximum(room_s, reach_s), start_s)
    moved = start_s + (times[rows] - first_s)
    wrapped = (moved < 0) | (moved > span_s)
    return np.where(wrapped, moved % span_s, moved), wrapped.astype(np.int64)


def private_hashes(
    copies: pl.DataFrame, users: Ints, logged: pl.DataFrame, session: Ints, rng: np.random.Generator
) -> pl.Series:
    """The copies' hashes, changed for each of `users`, but for those that many logged sessions have."""
    hashes, starts = flat_hashes(logged)
    blocks = pl.DataFrame({"hash": hashes, "session": np.repeat(session, np.diff(starts))})
    common = blocks.unique().group_by("hash").len().filter(pl.col("len") >= _SESSIONS_OF_A_COMMON_PREFIX)
    hashes, starts = flat_hashes(copies)
    salts = np.repeat(rng.integers(HASH_RANGE, size=users.max() + 1)[users], np.diff(starts))
    salts[pl.Series(hashes).is_in(common["hash"].implode()).to_numpy()] = 0
    return as_lists(hashes ^ salts, starts)

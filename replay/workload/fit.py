"""From a trace to its profile: tables of lengths and arrivals, and a disguised sample of sessions."""

import hashlib
import math
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracefit.replay.core.diagnostic import as_diagnostic
from tracefit.replay.traces.diagnostics import TOKENS_ESTIMATED
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload import prefixes
from tracefit.replay.workload.arrays import NO_REQUEST, Floats, Ints, stratified
from tracefit.replay.workload.growth import share_of_sessions
from tracefit.replay.workload.offered import offered
from tracefit.replay.workload.prefixes import session_numbers
from tracefit.replay.workload.profile import (
    PARTS,
    Arrivals,
    Conversations,
    Prefixes,
    Profile,
    PromptBin,
    Quantiles,
    Segment,
    Sessions,
)
from tracefit.replay.workload.select import with_hashes, with_think_times
from tracefit.replay.workload.workload import Workload

PROMPT_STEPS, OUTPUT_STEPS, OTHER_STEPS = 256, 64, 32
MAX_SEGMENTS, MAX_BINS = 24, 16
MAX_WINDOWS = 200_000  # that hold a request; past this they are widened, to keep the file small
_FEW_SESSIONS = 1000  # up to which their starts are kept to a tenth of a second
_SEGMENT_REQUESTS, _BIN_REQUESTS = 500, 25  # the fewest that are worth a table of their own


def fit(trace: Trace, *, tables_only: bool = False) -> Profile:
    """Joint lengths in time segments, recorded counts for arrivals, prefix sharing and sessions.

    Unless `tables_only`, a trace with sessions or shared hashes also gives a sample of whole sessions.
    """
    requests = (trace := offered(trace)).requests
    prompts, outputs = lengths(requests)
    sharing, reused = _prefixes(trace, prompts)
    segments = fit_lengths(prompts, outputs, reused)
    del prompts, outputs, reused  # of ten million requests, each is 80 MB
    estimates = (each for each in map(as_diagnostic, trace.warnings) if each.code == TOKENS_ESTIMATED.code)
    arrivals, sessions = (_arrivals(requests), _sessions(requests)) if trace.timed else (None, None)
    conversations = None
    if arrivals and not tables_only and (sessions or (sharing and sharing.distance)):
        session = session_numbers(requests, trace.hash_block_size)
        conversations = sample_sessions(trace, session, _starts(arrivals, session, _times_us(requests)))
    return Profile(
        profile_version=2 if conversations else 1,
        segments=segments,
        arrivals=arrivals,
        prefixes=sharing,
        sessions=sessions,
        conversations=conversations,
        characters_per_token=next(
            (each.values["ratio"] for each in estimates if "ratio" in each.values), None
        ),
    )


def lengths(requests: pl.DataFrame) -> tuple[Ints, Ints]:
    """Prompt and output tokens."""
    both = requests.select("prompt_tokens", "output_tokens").cast(pl.Int64)
    return both[:, 0].to_numpy(), both[:, 1].to_numpy()


def fit_lengths(prompts: Ints, outputs: Ints, reused: Ints | None = None) -> list[Segment]:
    """A prompt table for each segment, and in each bin of its prompts a table of what goes with them."""
    segments = []
    rng = np.random.default_rng(0)
    count = min(MAX_SEGMENTS, max(1, len(prompts) // _SEGMENT_REQUESTS))
    for rows in np.array_split(np.arange(len(prompts)), count):
        shuffled = rng.permutation(rows)  # equal prompts fall on either side of a bin's edge by chance
        by_prompt = shuffled[np.argsort(prompts[shuffled], kind="stable")]
        number = min(MAX_BINS, max(1, len(rows) // _BIN_REQUESTS))
        bins = [
            PromptBin(
                output=Quantiles.of(outputs[part], OUTPUT_STEPS),
                reused=None
                if reused is None
                else Quantiles.of(reused[part] / prompts[part] * PARTS, OTHER_STEPS),
            )
            for part in np.array_split(by_prompt, number)
        ]
        segments.append(Segment(prompt=Quantiles.of(prompts[rows], PROMPT_STEPS), bins=bins))
    return segments


def _times_us(requests: pl.DataFrame) -> Ints:
    seconds = requests["arrival_s"].to_numpy()
    times_us: Ints = np.rint((seconds - seconds[0]) * 1e6).astype(np.int64)
    return times_us


def _arrivals(requests: pl.DataFrame) -> Arrivals:
    """The arrivals in each second. A wider window would smooth real bursts away."""
    times_us, window_us = _times_us(requests), 1_000_000
    while len((found := np.unique(times_us // window_us, return_counts=True))[0]) > MAX_WINDOWS:
        window_us *= math.ceil(len(found[0]) / MAX_WINDOWS)
    return Arrivals(
        window_s=window_us / 1e6, steps=np.diff(found[0], prepend=0).tolist(), counts=found[1].tolist()
    )


def _starts(arrivals: Arrivals, session: Ints, times_us: Ints) -> Arrivals:
    """The counts of the sessions' first requests alone. A few long ones queue by how close they start."""
    firsts = np.flatnonzero(np.bincount(session))
    window_us = round(arrivals.window_s * 1e6) // (10 if len(firsts) <= _FEW_SESSIONS else 1)
    found, counts = np.unique(times_us[firsts] // window_us, return_counts=True)
    idle = round(arrivals.span_s * 1e6 / window_us) - 1 - int(found[-1])
    steps = np.diff(found, prepend=0).tolist()
    return Arrivals(window_s=window_us / 1e6, steps=steps, counts=counts.tolist(), idle=idle)


def _prefixes(trace: Trace, prompts: Ints) -> tuple[Prefixes | None, Ints | None]:
    distance = None
    if trace.hash_block_size and prefixes.has_hashes(trace.requests):
        found = prefixes.hash_reuse(trace.requests, trace.hash_block_size)
        reused, block_size = found["reused"].to_numpy(), trace.hash_block_size
        if len(distances := found["distance"].drop_nulls()):
            distance = Quantiles.of(distances.to_numpy(), OUTPUT_STEPS)
    elif implied := prefixes.implied_reuse(trace.requests):
        reused, block_size = implied[0], prefixes.BLOCK
    else:
        return None, None
    sharing = Prefixes(reuse=float(reused.sum() / prompts.sum()), block_size=block_size, distance=distance)
    return sharing, reused if reused.any() else None


def _sessions(requests: pl.DataFrame) -> Sessions | None:
    if not (turns := requests["session"].count()):
        return None
    think_s, previous = with_think_times(requests)["think_s"], prefixes.previous_turns(requests)
    if not (later := previous != NO_REQUEST).any():
        return None
    previous, think_s = previous[later], think_s.filter(later).drop_nulls()

    def since_last_turn(column: str) -> NDArray[Any]:
        values = requests[column].to_numpy()
        change: NDArray[Any] = values[later]
        change -= values[previous]
        return change

    return Sessions(
        share=turns / requests.height,
        gap_ms=Quantiles.of(since_last_turn("arrival_s") * 1000, OUTPUT_STEPS),
        think_ms=Quantiles.of(think_s.to_numpy() * 1000, OUTPUT_STEPS) if len(think_s) else None,
        growing=float((since_last_turn("prompt_tokens") >= 0).mean()),
        turns=Quantiles.of(
            requests["session"].drop_nulls().sort().rle().struct["len"].to_numpy(), OUTPUT_STEPS
        ),
    )


# The sample of sessions, changed so that it keeps their shape and none of the log's rows

_LEAST_CHANGE, _MOST_CHANGE = 0.02, 0.12
_COMMON_SHARE, _COMMON_SESSIONS = 0.05, 20  # a value that is this common is a template's, not a user's
_MOST_ROOM_MS, _MOST_TOKENS = (
    10_000,
    4000,
)  # a change is a share of at most these, since the tails rest on them
_STRETCH_REQUESTS, _SWAPPED_REQUESTS = 500, 25


def disguise(rows: pl.DataFrame, block_size: int) -> pl.DataFrame:
    """Rescale each request's own tokens, gap and think time, and give it the output of a request like it.

    `rows` has the columns of `Conversations`. The seed is a digest of the true rows, so the same log gives
    the same profile, and the profile does not reveal the noise.
    """
    digest = hashlib.sha256(rows.select("prompt", "output", "gap_ms").to_numpy().tobytes())
    rng, session = np.random.default_rng(int(digest.hexdigest(), 16)), rows["session"].to_numpy()
    prompt, repeats = _prompts(rows, block_size, rng)
    # A turn moves by a share of the shorter gap beside it, so moves do not add up along a session.
    gap = pl.col("gap_ms")
    room = pl.min_horizontal(gap, gap.shift(-1).over("session"), _MOST_ROOM_MS)
    moved = (room * pl.Series(_changes(rows["gap_ms"], session, rng))).round().cast(pl.Int64)
    rows = rows.with_columns(moved=moved)
    return rows.select(
        "session",
        "back",
        gap + pl.col("moved") - pl.col("moved").shift(fill_value=0).over("session"),
        (pl.col("think_ms") * pl.Series(1 + _changes(rows["think_ms"], session, rng))).round().cast(pl.Int64),
        prompt=prompt,
        repeats=repeats,
        output=rows["output"].gather(_similar_rows(rows["prompt"].to_numpy(), rng)),
    )


def _changes(values: pl.Series, session: Ints, rng: np.random.Generator) -> Floats:
    """A share by which to change each value. Neighbours by size go opposite ways, so totals hold."""
    count = len(values)
    change = _LEAST_CHANGE + (_MOST_CHANGE - _LEAST_CHANGE) * stratified(count // 2 + 1, rng)
    change *= rng.choice([-1, 1], len(change))
    changes = np.empty(count)
    changes[values.arg_sort().to_numpy()] = np.column_stack([change, -change]).ravel()[:count]
    is_common = (pl.len() >= _COMMON_SHARE * count) & (pl.col("session").n_unique() >= _COMMON_SESSIONS)
    common = pl.DataFrame({"value": values, "session": session}).select(is_common.over("value"))
    return np.where(common.to_series().to_numpy(), 0.0, changes)


def _similar_rows(prompts: Ints, rng: np.random.Generator) -> Ints:
    """A permutation that gives each row another one from about its time, with about its prompt."""
    rows, others = np.arange(len(prompts)), np.empty(len(prompts), np.int64)
    for stretch in np.array_split(rows, max(1, len(rows) // _STRETCH_REQUESTS)):
        by_prompt = stretch[np.argsort(prompts[stretch], kind="stable")]
        for group in np.array_split(by_prompt, max(1, len(stretch) // _SWAPPED_REQUESTS)):
            shuffled = rng.permutation(group)
            others[shuffled] = np.roll(shuffled, 1)
    return others


def _prompts(rows: pl.DataFrame, block_size: int, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """New prompt and repeated lengths, on the same prefix tree.

    Text that several sessions share, such as a system prompt, keeps its length. The rest of what a request
    adds to the tree is rescaled, and the later turns that repeat it follow.
    """
    session, prompt, repeats = (rows[name].to_numpy() for name in ("session", "prompt", "repeats"))
    author = _authors(repeats.tolist(), rows["back"].to_list())
    shared = repeats.copy()
    borrows = (author != NO_REQUEST) & (session != session[author])
    np.maximum.at(shared, author[borrows], repeats[borrows])
    own = prompt - shared
    new_own = own + np.rint(own.clip(max=_MOST_TOKENS) * _changes(pl.Series(own), session, rng)).astype(
        np.int64
    )
    new_prompt, new_repeats = np.zeros((2, len(prompt)), np.int64)
    for row, first in enumerate(author.tolist()):
        if first != NO_REQUEST:
            place = repeats[row] + new_repeats[first] - repeats[first]
            if repeats[row] == prompt[first]:
                place = new_prompt[first]
            elif repeats[row] > shared[first]:  # it leaves out as many of the last blocks as it did
                blocks = (new_prompt[first] // block_size) - (prompt[first] - repeats[row]) // block_size
                place = max(blocks * block_size, place - repeats[row] + shared[first])
            new_repeats[row] = place
        new_prompt[row] = new_repeats[row] + shared[row] - repeats[row] + new_own[row]
    return new_prompt.clip(1), new_repeats


def _authors(repeats: list[int], back: list[int]) -> Ints:
    """The row that first sent the last token that each row repeats."""
    authors: list[int] = []
    for row, tokens in enumerate(repeats):
        author = row - back[row] if tokens and back[row] else NO_REQUEST
        while author != NO_REQUEST and tokens <= repeats[author]:
            author = authors[author]
        authors.append(author)
    return np.array(authors)


SAMPLE_REQUESTS = 30_000  # about a megabyte


_FEWEST_SAMPLED = 100  # sessions; fewer cannot stand for the others


_LONGEST_MS = 21 * 86_400_000


def sample_sessions(trace: Trace, session: Ints, starts: Arrivals) -> Conversations | None:
    """A disguised sample of whole sessions, or None if they are so long that too few would fit."""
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

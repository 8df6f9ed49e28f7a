"""Changing a sample of sessions, so that a profile keeps their shape and none of their rows."""

import hashlib

import numpy as np
import polars as pl

from tracefit.replay.workload.hashes import NO_REQUEST, Ints
from tracefit.replay.workload.quantiles import Floats, stratified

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
    """For each row, the one that first sent the last token that it repeats."""
    authors: list[int] = []
    for row, tokens in enumerate(repeats):
        author = row - back[row] if tokens and back[row] else NO_REQUEST
        while author != NO_REQUEST and tokens <= repeats[author]:
            author = authors[author]
        authors.append(author)
    return np.array(authors)

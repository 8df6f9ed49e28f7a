"""Threading synthetic requests into sessions, without changing the times or the set of lengths."""

import heapq

import numpy as np
import polars as pl

from tracefit.replay.workload.hashes import Ints
from tracefit.replay.workload.profile import Sessions
from tracefit.replay.workload.quantiles import Floats, stratified


def draw_sessions(sessions: Sessions, times: Floats, rng: np.random.Generator) -> pl.DataFrame:
    """`session` (a number, or null) and `think_s` for each request.

    A session draws its number of turns, and after each turn the time at which its next is due. A request
    continues the session that has been due the longest, and starts a new one if none is due.
    """
    count, at = len(times), times.tolist()
    levels = stratified(count, rng)
    gaps_s = (sessions.gap_ms.at(levels) / 1000).tolist()
    think_s = (sessions.think_ms.at(levels) / 1000).tolist() if sessions.think_ms else None
    turns = iter(sessions.turns.draw(count, rng).tolist())
    rows = np.flatnonzero(rng.random(count) < sessions.share).tolist()
    session: list[int | None] = [None] * count
    think: list[float | None] = [None] * count
    waiting: list[tuple[float, int, int]] = []  # when a session is due, its last row, its turns to come
    started = promised = 0
    for done, row in enumerate(rows):
        closing = promised >= len(rows) - done  # the open sessions need every request that is left
        if waiting and (waiting[0][0] <= at[row] or closing):
            _, last, left = heapq.heappop(waiting)
            session[row], left, promised = session[last], left - 1, promised - 1
            think[row] = min(think_s[last], at[row] - at[last]) if think_s else None
        else:
            session[row], started, left = started, started + 1, max(0, next(turns) - 1)
            promised += left
        if left:
            heapq.heappush(waiting, (at[row] + gaps_s[row], row, left))
    return pl.DataFrame({"session": session, "think_s": think}, {"session": pl.Int64, "think_s": pl.Float64})


def growing_order(sessions: Sessions, session: pl.Series, prompts: Ints, rng: np.random.Generator) -> Ints:
    """Which request's lengths each request takes, so that prompts grow within sessions as often as logged."""
    numbers = session.fill_null(0).to_numpy()
    # Half the turns of a session that is left alone grow by chance.
    grows = rng.random(numbers.max() + 1) < 2 * sessions.growing - 1
    rows = np.flatnonzero(grows[numbers] & session.is_not_null().to_numpy())
    order = np.arange(len(prompts))
    order[rows[np.argsort(numbers[rows], kind="stable")]] = rows[np.lexsort((prompts[rows], numbers[rows]))]
    return order

"""Threading synthetic requests into sessions, without changing their times or lengths."""

import heapq

import numpy as np
import polars as pl

from tracefit.replay.workload.prefixes import Ints
from tracefit.replay.workload.profile import Sessions
from tracefit.replay.workload.quantiles import Floats, stratified

_Open = tuple[float, int, int]  # a session: when it is due, its last row, and its turns to come

_MAX_WAITING = 32  # sessions that are due and wait for a prompt that is long enough


def draw_sessions(sessions: Sessions, times: Floats, prompts: Ints, rng: np.random.Generator) -> pl.DataFrame:
    """`session` (a number, or null) and `think_s` for each request.

    A session draws its number of turns, and after each turn the time at which its next is due. A request
    continues the due session whose prompt it best extends, and otherwise starts one.
    """
    count = len(times)
    levels = stratified(count, rng)
    gaps_s = (sessions.gap_ms.at(levels) / 1000).tolist()
    think_s = (sessions.think_ms.at(levels) / 1000).tolist() if sessions.think_ms else None
    lengths = iter(sessions.turns.draw(count, rng).tolist())
    may_shrink = (rng.random(count) >= sessions.growing).tolist()
    rows = np.flatnonzero(rng.random(count) < sessions.share).tolist()
    at, size = times.tolist(), prompts.tolist()
    session: list[int | None] = [None] * count
    think: list[float | None] = [None] * count
    thinking: list[_Open] = []
    due: list[_Open] = []
    started = promised = 0
    for done, row in enumerate(rows):
        closing = promised >= len(rows) - done  # the open sessions need every request that is left
        while thinking and len(due) < _MAX_WAITING and (thinking[0][0] <= at[row] or (closing and not due)):
            due.append(heapq.heappop(thinking))
        shorter = [turn for turn in due if size[turn[1]] <= size[row]]
        if due and at[row] - due[0][0] > due[0][0] - at[due[0][1]]:  # its gap has doubled: pace comes first
            turn: _Open | None = due[0]
        elif shorter and not may_shrink[row]:
            turn = max(shorter, key=lambda turn: size[turn[1]])
        elif due and (may_shrink[row] or closing or len(due) == _MAX_WAITING):
            turn = due[0]
        else:
            session[row], started, left = started, started + 1, next(lengths) - 1
            promised += max(0, left)
            turn = None
        if turn is not None:
            due.remove(turn)
            _, last, left = turn
            session[row], left, promised = session[last], left - 1, promised - 1
            think[row] = min(think_s[last], at[row] - at[last]) if think_s else None
        if left > 0:
            heapq.heappush(thinking, (at[row] + gaps_s[row], row, left))
    return pl.DataFrame(
        {"session": session, "think_s": think}, schema={"session": pl.Int64, "think_s": pl.Float64}
    )

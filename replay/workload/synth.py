"""Synthetic traces: drawn from profiles, or of stated lengths where there is no log."""

import heapq
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.diagnostics import TOKENS_ESTIMATED
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload import diagnostics, prefixes
from tracefit.replay.workload.arrays import NO_REQUEST, Floats, Ints, stratified
from tracefit.replay.workload.growth import HASH_RANGE, private_hashes
from tracefit.replay.workload.options import check_positive, check_size
from tracefit.replay.workload.prefixes import BLOCK
from tracefit.replay.workload.profile import PARTS, Arrivals, Conversations, Profile, Segment, Sessions


@dataclass(frozen=True)
class MixPart:
    """A profile in a mix. `weight` sets its share of the requests, and `label` becomes their tenant."""

    profile: Profile
    weight: float = 1.0
    label: str | None = None


def synth(
    parts: Profile | Sequence[MixPart],
    name: str = "synthetic",
    *,
    requests: int | None = None,
    duration_s: float | None = None,
    rate: float | None = None,
    growth: float = 1.0,
    seed: int = 0,
) -> Trace:
    """Draw a trace. Any two of `requests`, `duration_s` and `rate` fix the third.

    The rate defaults to the profiles' own, summed, and `growth` multiplies it. The duration defaults to
    the shortest of theirs.
    """
    parts = [MixPart(parts)] if isinstance(parts, Profile) else parts
    for part in parts:
        check_positive(weight=part.weight)
    count, duration_s = _extent([part.profile for part in parts], requests, duration_s, rate, growth)
    weights = np.array([part.weight for part in parts]) / max(part.weight for part in parts)
    counts = np.diff(np.rint(np.cumsum(weights) / weights.sum() * count), prepend=0).astype(int).tolist()
    sizes = [part.profile.prefixes.block_size for part in parts if part.profile.prefixes]
    block_size = min(sizes, default=None)
    frames, lost = [], list[str]()
    for index, (part, share) in enumerate(zip(parts, counts, strict=True)):
        if share:
            frame = _draw(part.profile, share, duration_s, block_size, np.random.default_rng([seed, index]))
            lost += _reuse_lost(part.profile, frame, block_size)
            frames.append(
                frame.with_columns(
                    tenant=pl.lit(part.label, pl.String),
                    session=pl.format(f"{index}-{{}}", "session"),
                    hash_ids=pl.col("hash_ids") + index * HASH_RANGE,  # each profile has hashes of its own
                )
            )
    mixed = pl.concat(frames, how="diagonal_relaxed")
    if duration_s is None and len(frames) > 1:  # spread each profile evenly, keeping its order
        progress = np.concatenate([(np.arange(frame.height) + 0.5) / frame.height for frame in frames])
        mixed = mixed[np.argsort(progress, kind="stable")]
    ratios = sorted({part.profile.characters_per_token or 0 for part in parts} - {0})
    warnings = tuple(TOKENS_ESTIMATED(ratio=ratio) for ratio in ratios)
    warnings += (diagnostics.REUSE_PARTLY_KNOWN(),) if 0 < len(sizes) < len(parts) else ()
    return replace(Trace.from_frame(name, mixed, block_size), warnings=(*warnings, *lost))


def _reuse_lost(profile: Profile, drawn: pl.DataFrame, block_size: int | None) -> list[str]:
    """Warn if cutting the sessions that outlast the trace has cost prefix reuse."""
    if not (profile.conversations and profile.prefixes):
        return []
    reached, fitted = prefixes.ideal_reuse(drawn, block_size), profile.prefixes.reuse
    return [diagnostics.REUSE_LOST(reached=reached, fitted=fitted)] if reached < fitted - 0.05 else []


def _extent(
    profiles: list[Profile], requests: int | None, duration_s: float | None, rate: float | None, growth: float
) -> tuple[int, float | None]:
    """The number of requests, and the duration if they have times."""
    clocks = [profile.arrivals for profile in profiles if profile.arrivals]
    if rate is None and not (requests and duration_s) and len(clocks) == len(profiles):
        rate = sum(clock.rate for clock in clocks)
    if requests is None and duration_s is None:
        duration_s = min((clock.span_s for clock in clocks), default=None)
    count, rate = extent(requests, duration_s, rate, growth, default=sum(each.requests for each in profiles))
    return count, duration_s or (count / rate if rate else None)


def draw_lengths(
    segments: list[Segment], places: Floats, rng: np.random.Generator
) -> tuple[Ints, Ints, Ints]:
    """Prompt, output and reused tokens for requests at these `places`, 0 to 1, in the fitted order."""
    ends = np.cumsum([segment.prompt.count for segment in segments])
    owner = np.searchsorted(ends, places * ends[-1], side="right")
    prompts, outputs, reused = np.zeros((3, len(places)), dtype=np.int64)
    for index, segment in enumerate(segments):
        rows = np.flatnonzero(owner == index)
        levels = stratified(len(rows), rng)
        prompts[rows] = np.maximum(1, segment.prompt.at(levels))
        edges = np.cumsum([each.output.count for each in segment.bins])
        in_bin = np.searchsorted(edges, levels * edges[-1], side="right")
        for number, each in enumerate(segment.bins):
            part = rows[in_bin == number]
            outputs[part] = np.maximum(1, each.output.draw(len(part), rng))
            if each.reused:
                reused[part] = prompts[part] * np.minimum(PARTS, each.reused.draw(len(part), rng)) // PARTS
    return prompts, outputs, reused


def _places(count: int, times: Floats | None, profile: Profile) -> Floats:
    """Each request's place in the segments. Every pass over the recorded time goes through all of them."""
    if times is None or profile.arrivals is None:
        return (np.arange(count) + 0.5) / count
    _, first, cycle, size = np.unique(
        times // profile.arrivals.span_s, return_index=True, return_inverse=True, return_counts=True
    )
    places: Floats = (np.arange(count) - first[cycle] + 0.5) / size[cycle]
    return places


def _draw(
    profile: Profile, count: int, duration_s: float | None, block_size: int | None, rng: np.random.Generator
) -> pl.DataFrame:
    if duration_s and (sample := profile.conversations):
        chosen = choose_sessions(sample, count, rng)
        starts_s = draw_arrivals(sample.starts, chosen["session"].n_unique(), duration_s, rng)
        starts_s = starts_s[np.argsort(_places(len(starts_s), starts_s, profile), kind="stable")]
        frame = draw_turns(
            sample, chosen, starts_s, duration_s, block_size if profile.prefixes else None, rng
        )
        # Inferred sessions stay unnamed, so that the copy is run as its source is.
        return frame if profile.sessions else frame.with_columns(session=None)
    times = None
    if duration_s and profile.arrivals:
        times = draw_arrivals(profile.arrivals, count, duration_s, rng)
    elif duration_s:
        times = np.sort(rng.random(count)) * duration_s  # Poisson, given the count
    prompts, outputs, reused = draw_lengths(profile.segments, _places(count, times, profile), rng)
    turns = pl.DataFrame(schema={"session": pl.Int64, "think_s": pl.Float64}).clear(count)
    if profile.sessions and times is not None:
        turns = draw_sessions(profile.sessions, times, rng)
        order = growing_order(profile.sessions, turns["session"], prompts, rng)
        prompts, outputs, reused = prompts[order], outputs[order], reused[order]
    frame = turns.with_columns(
        prompt_tokens=prompts,
        output_tokens=outputs,
        arrival_s=pl.lit(None, pl.Float64) if times is None else pl.Series(times.round(6)),
        hash_ids=pl.lit([] if profile.prefixes else None, pl.List(pl.Int64)),
    )
    if profile.prefixes and block_size and reused.any():
        distances = profile.prefixes.distance.draw(count, rng) if profile.prefixes.distance else None
        reused = np.rint(reused * (profile.prefixes.reuse * prompts.sum() / reused.sum())).astype(np.int64)
        previous = prefixes.previous_turns(frame)
        frame = frame.with_columns(
            prefixes.link_prefixes(prompts, reused, previous, block_size, distances, keep_total=True)[0]
        )
    return frame


# Arrival times, from a profile's recorded counts

_SHIFT_S, _SHIFT_GAPS = 60, 30  # a copy moves by up to a minute, or 30 mean gaps if that is longer


def draw_arrivals(arrivals: Arrivals, count: int, duration_s: float, rng: np.random.Generator) -> Floats:
    """Draw `count` ascending times within `duration_s`.

    Less traffic is a random share of the recorded. More is further copies of it, each moved a little in
    time: more users follow the same slow curve, but do not burst in the very same second.
    """
    recorded = _recorded(arrivals, duration_s, count, rng)
    copies, rest = divmod(count, len(recorded))
    picks = np.concatenate(
        [np.tile(np.arange(len(recorded)), copies), rng.choice(len(recorded), rest, replace=False)]
    )
    copy = np.arange(count) // len(recorded)
    reach_s = max(_SHIFT_S, _SHIFT_GAPS / arrivals.rate)
    shifts = np.concatenate([[0], rng.uniform(-reach_s, reach_s, copies)])
    return np.sort((recorded[picks] + shifts[copy]) % duration_s)


def _recorded(arrivals: Arrivals, duration_s: float, wanted: int, rng: np.random.Generator) -> Floats:
    """The recorded traffic, repeated to fill the duration; of a shorter one, the stretch nearest the mean
    rate.
    """
    starts_s = np.cumsum(arrivals.steps) * arrivals.window_s
    counts = np.array(arrivals.counts)
    if duration_s < arrivals.span_s:
        total = np.concatenate([[0], np.cumsum(counts)])
        ends = np.searchsorted(starts_s, starts_s + duration_s)
        miss = np.abs(total[ends] - total[:-1] - arrivals.rate * duration_s)
        first = int(np.where(starts_s + duration_s <= arrivals.span_s + starts_s[0], miss, np.inf).argmin())
        last = max(first + 1, ends[first])
        starts_s, counts = starts_s[first:last] - starts_s[first], counts[first:last]
    cycles = int(np.ceil(duration_s / arrivals.span_s))
    if cycles * int(counts.sum()) > max(
        4 * wanted, 1_000_000
    ):  # thin first, so that memory follows the result
        check_size(cycles)
        share = max(2 * wanted, 500_000) / (cycles * int(counts.sum()))
        counts = rng.multinomial(max(1, round(share * counts.sum())), counts / counts.sum())
    times = (np.repeat(starts_s, counts) + arrivals.span_s * np.arange(cycles)[:, None]).ravel()
    times += rng.random(len(times)) * min(arrivals.window_s, duration_s)
    within: Floats = times[times < duration_s]
    return within if len(within) else times % duration_s


# Traffic from a profile's sample of whole sessions

_REACH, _REACH_SESSIONS = 1 / 48, 30  # how far a session moves when it is used again, in order of starts


def choose_sessions(sample: Conversations, count: int, rng: np.random.Generator) -> pl.DataFrame:
    """Choose `count` requests in whole sessions, but for the last. All are used before any is used again.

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
        drawn = drawn.with_columns(private_hashes(drawn, users, logged, np.array(sample.session), rng))
    return drawn.with_columns(session=session + laps * len(starts_s), arrival_s=arrival_s.round(6))


def _hashes(sample: Conversations, block_size: int) -> pl.Series:
    """The sample's prefix tree. Lengths are rounded up, so that a partly filled block is shared too."""
    prompts, repeats = (
        -(-np.array(each) // block_size) * block_size for each in (sample.prompt, sample.repeats)
    )
    back = np.array(sample.back)
    parents = np.where(back, np.arange(len(back)) - back, NO_REQUEST)
    return prefixes.link_prefixes(prompts, repeats, parents, block_size)[0]


# Sessions from a profile's tables, which change neither the times nor the set of lengths


def draw_sessions(sessions: Sessions, times: Floats, rng: np.random.Generator) -> pl.DataFrame:
    """Thread requests into sessions: a `session` (a number, or null) and a `think_s` for each.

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


# Traffic of stated lengths

PRESETS = {"chat": "1k/1k", "reasoning": "1k/8k", "summarization": "8k/1k"}
MAX_TOKENS = 100_000_000
MAX_DURATION_S = 10 * 366 * 86400
DEFAULT_GAMMA_CV = 2.0
_SHAPE = re.compile(r"(\d{1,9}(?:\.\d+(?=k))?)(k?)/(\d{1,9}(?:\.\d+(?=k))?)(k?)")


def parse_shape(text: str) -> tuple[int, int]:
    """Prompt and output tokens of `1000/256`, `8k/1k` or a preset."""
    plain = text.replace(" ", "").lower()
    if match := _SHAPE.fullmatch(PRESETS.get(plain, plain)):
        prompt, output = (round(float(match[i]) * (1000 if match[i + 1] else 1)) for i in (1, 3))
        if 0 < prompt <= MAX_TOKENS and 0 < output <= MAX_TOKENS:
            return prompt, output
    raise InputError(
        f"{text!r} is not a shape. Write PROMPT/OUTPUT in tokens from 1 to {MAX_TOKENS:,}, such as 1000/256, "
        f"or one of {', '.join(PRESETS)}."
    )


def extent(
    requests: int | None, duration_s: float | None, rate: float | None, growth: float, *, default: int
) -> tuple[int, float | None]:
    """The count and the rate, from any two of count, duration and rate. `growth` multiplies the rate."""
    check_positive(requests=requests, duration=duration_s, rate=rate, growth=growth)
    if requests and duration_s:
        if rate or growth != 1:
            raise InputError(
                "The requests and the duration already fix the rate: leave out one of the three."
            )
        rate = requests / duration_s
    elif rate:
        rate *= growth
    elif duration_s or growth != 1:
        raise InputError("This traffic has no rate of its own. Give one with --rate, in requests a second.")
    count = requests or (rate * duration_s if rate and duration_s else default)
    check_size(count)
    if rate is not None and not 0 < count / rate <= MAX_DURATION_S:
        raise InputError("That trace would last over ten years. Raise the rate, or ask for less.")
    return round(count), rate


def shape_trace(
    shape: str,
    requests: int,
    *,
    spread: float = 0.0,
    rate: float | None = None,
    arrivals: str = "poisson",
    seed: int = 0,
) -> Trace:
    """Requests of one shape, or of several joined by commas in equal shares.

    Lengths are uniform within ± `spread` of the shape. `arrivals` is `poisson`, `constant` or `gamma:CV`,
    at `rate` requests a second. With no rate the trace has no times, and runs as a closed loop.
    """
    check_size(requests)
    check_positive(rate=rate)
    if not 0 <= spread < 1:
        raise InputError(f"spread is a share of each length, from 0 to below 1, not {spread}.")
    shapes = np.array([parse_shape(part) for part in shape.split(",")])
    rng = np.random.default_rng(seed)
    lengths = shapes[rng.permutation(requests) % len(shapes)] * rng.uniform(
        1 - spread, 1 + spread, (requests, 2)
    )
    prompts, outputs = np.maximum(1, np.rint(lengths)).astype(np.int32).T
    frame = pl.DataFrame({"prompt_tokens": prompts, "output_tokens": outputs})
    gaps = _gaps(arrivals, requests, rng)
    if rate is not None:
        frame = frame.with_columns(arrival_s=np.cumsum(gaps) / rate)
    return Trace.from_frame(shape, frame.with_columns(hash_ids=pl.lit([], pl.List(pl.Int64))), BLOCK)


def _gaps(arrivals: str, count: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Gaps with a mean of one."""
    if arrivals == "constant":
        return np.ones(count)
    if arrivals == "poisson":
        return rng.exponential(size=count)
    match = re.fullmatch(r"gamma(?::(\d{1,3}(?:\.\d{1,6})?))?", arrivals)
    if not match or not (cv := float(match[1] or DEFAULT_GAMMA_CV)):
        raise InputError(f"arrivals is poisson, constant or gamma:CV (such as gamma:2), not {arrivals!r}.")
    return rng.gamma(cv**-2, cv**2, count)

"""From profiles to a new trace."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from tracefit.replay.traces.diagnostics import TOKENS_ESTIMATED
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload import diagnostics, prefixes
from tracefit.replay.workload.arrivals import draw_arrivals
from tracefit.replay.workload.conversations import choose_sessions, draw_turns
from tracefit.replay.workload.growth import HASH_RANGE
from tracefit.replay.workload.hashes import Ints
from tracefit.replay.workload.profile import PARTS, Profile, Segment
from tracefit.replay.workload.quantiles import Floats, stratified
from tracefit.replay.workload.shapes import check_positive, extent
from tracefit.replay.workload.turns import draw_sessions, growing_order


@dataclass(frozen=True)
class Part:
    """A profile in a mix. `weight` sets its share of the requests, and `label` becomes their tenant."""

    profile: Profile
    weight: float = 1.0
    label: str | None = None


def synth(
    parts: Profile | Sequence[Part],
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
    parts = [Part(parts)] if isinstance(parts, Profile) else parts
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
    """Sessions that outlast the trace are cut, and each piece starts with a cold cache."""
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
    """Each pass over the recorded time, even a partial one, goes through all the segments."""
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
            prefixes.link_prefixes(prompts, reused, previous, block_size, distances, keep_total=True)
        )
    return frame

"""From a trace to its profile."""

import math
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracefit.replay.core.diagnostic import as_diagnostic
from tracefit.replay.traces.diagnostics import TOKENS_ESTIMATED
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload import prefixes
from tracefit.replay.workload.conversations import sample_sessions
from tracefit.replay.workload.hashes import NO_REQUEST, Ints
from tracefit.replay.workload.offered import offered
from tracefit.replay.workload.profile import PARTS, Arrivals, Prefixes, Profile, PromptBin, Segment, Sessions
from tracefit.replay.workload.quantiles import Quantiles
from tracefit.replay.workload.select import with_think_times
from tracefit.replay.workload.sessions import session_numbers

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
    """Counts per second: a wider window would smooth real bursts away."""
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

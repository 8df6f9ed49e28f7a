"""Choosing the requests of a trace that are run."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import polars as pl

from tracefit.replay.errors import InputError
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload import prefixes
from tracefit.replay.workload.options import Selection
from tracefit.replay.workload.spans import duration_text, parse_duration, parse_moment, parse_share
from tracefit.replay.workload.workload import Workload

OUTPUT_WEIGHT = 10  # token work is prompt + 10 × output: decoding a token costs far more than reading one
_ARRIVAL = pl.col("arrival_s")
_WORK = pl.col("prompt_tokens").cast(pl.Int64) + OUTPUT_WEIGHT * pl.col("output_tokens").cast(pl.Int64)


def select(trace: Trace, selection: Selection, *, now: datetime | None = None) -> Workload:
    """Apply, in this order: fraction, since and until, window, limit. Ages count back from `now`."""
    if not trace.timed and (selection.window or selection.lead_in):
        raise InputError(f"{trace.name} has no arrival times, so it has no windows. Use --limit instead.")
    pool = trace.requests
    if selection.fraction is not None:
        pool = _fraction(pool, parse_share(selection.fraction, "fraction"), selection.seed)
    chosen = whole = _period(trace, pool, selection, now or datetime.now(UTC))
    length_s = None
    if selection.window and whole.height:
        chosen, length_s = _window(whole, selection.window, _origin_s(trace, selection, whole))
    if chosen.is_empty():
        raise _nothing_matches(trace, selection)
    if selection.limit and selection.limit < chosen.height:
        chosen, length_s = chosen.head(selection.limit), None

    warnings = list(trace.warnings)
    if trace.timed and chosen.height < whole.height:
        warnings += _against_the_whole(chosen, whole, length_s)
    first_s, first_id = chosen["arrival_s"][0], chosen["request_id"][0]
    requests = chosen.with_columns(lead_in=False)
    if selection.lead_in:
        since_s = first_s - parse_duration(selection.lead_in, "lead_in")
        before = pool.filter(since_s <= _ARRIVAL, pl.col("request_id") < first_id)
        requests = pl.concat([before.with_columns(lead_in=True), requests])
        if before.is_empty():
            warnings.append("No traffic comes in the lead-in, so the run starts on an empty server.")
    requests = with_think_times(requests.with_columns(_ARRIVAL - (first_s or 0.0)))
    requests, block_size, notes = _with_hashes(requests, trace.hash_block_size, selection.prefix_reuse)
    return Workload(
        trace.name,
        _label(selection),
        requests,
        block_size,
        trace.version,
        selection.seed,
        (*warnings, *notes),
    )


def period(
    trace: Trace, since: str | None, until: str | None = None, *, now: datetime | None = None
) -> Trace:
    """The part of a trace between two times, for fitting it or for comparing it with another part."""
    selection = Selection(since=since, until=until)
    requests = _period(trace, trace.requests, selection, now or datetime.now(UTC))
    if requests.is_empty():
        raise _nothing_matches(trace, selection)
    return replace(trace, requests=requests)


def _nothing_matches(trace: Trace, selection: Selection) -> InputError:
    return InputError(f"No request matches {_label(selection)}. {_coverage(trace)} Choose more of it.")


def with_think_times(requests: pl.DataFrame) -> pl.DataFrame:
    """Fill `think_s` from the logged end of each session's previous reply."""
    if requests["session"].null_count() == requests.height:
        return requests
    ended = (_ARRIVAL + pl.col("logged_e2e_ms") / 1000).shift().over("session")
    derived = pl.when(pl.col("session").is_not_null()).then((_ARRIVAL - ended).clip(lower_bound=0))
    return requests.with_columns(think_s=pl.coalesce("think_s", derived))


def _label(selection: Selection) -> str:
    chosen = selection.model_dump(exclude_none=True, exclude={"seed"})
    if selection.fraction is not None and selection.seed:  # elsewhere the seed changes no request
        chosen["seed"] = selection.seed
    return " ".join(f"{key}={value}" for key, value in chosen.items()) or "all"


def _coverage(trace: Trace) -> str:
    text = f"{trace.name} has {trace.requests.height:,} requests"
    if trace.timed and trace.requests.height:
        text += f" over {duration_text(trace.requests['arrival_s'][-1])}"
    if len(dates := trace.requests["arrived_at"].drop_nulls()):
        text += f", from {dates[0]:%Y-%m-%d %H:%M:%S} to {dates[-1]:%Y-%m-%d %H:%M:%S} UTC"
    return text + "."


def _fraction(requests: pl.DataFrame, share: float, seed: int) -> pl.DataFrame:
    """A session follows the draw of its first request, so a smaller share is a subset of a larger."""
    draws = pl.Series(np.random.default_rng(seed).random(requests.height))
    draw = pl.when(pl.col("session").is_null()).then("draw").otherwise(pl.col("draw").first().over("session"))
    return requests.with_columns(draw=draws).filter(draw < share).drop("draw")


def _period(trace: Trace, requests: pl.DataFrame, selection: Selection, now: datetime) -> pl.DataFrame:
    if (selection.since or selection.until) and trace.requests["arrived_at"].null_count():
        raise InputError(f"{trace.name} has no dates for since and until. Use --window START:LENGTH instead.")
    if selection.since:
        requests = requests.filter(pl.col("arrived_at") >= parse_moment(selection.since, "since", now))
    if selection.until:
        requests = requests.filter(pl.col("arrived_at") < parse_moment(selection.until, "until", now))
    return requests


def _origin_s(trace: Trace, selection: Selection, period: pl.DataFrame) -> float:
    return float((period if selection.since else trace.requests)["arrival_s"][0])


def _busiest(requests: pl.DataFrame, length_s: float) -> tuple[float, float]:
    """The start and the token work of the busiest window. Some such window starts at an arrival."""
    times = requests["arrival_s"].to_numpy()
    total = np.concatenate([[0], np.cumsum(requests.select(_WORK).to_series().to_numpy())])
    work = total[np.searchsorted(times, times + length_s)] - total[:-1]
    return float(times[work.argmax()]), float(work.max())


def _window(requests: pl.DataFrame, window: str, origin_s: float) -> tuple[pl.DataFrame, float]:
    start, colon, length = window.partition(":")
    if not colon or not (length_s := parse_duration(length, "window")):
        raise InputError(f"window: write busiest:10m, or START:LENGTH such as 30m:10m, not {window!r}.")
    if start.strip().lower() == "busiest":
        start_s, _ = _busiest(requests, length_s)
    else:
        start_s = origin_s + parse_duration(start, "window")
    chosen = requests.filter(_ARRIVAL.is_between(start_s, start_s + length_s, closed="left"))
    return chosen, min(length_s, requests["arrival_s"][-1] - start_s)


def _against_the_whole(chosen: pl.DataFrame, whole: pl.DataFrame, length_s: float | None) -> list[str]:
    span_s = whole["arrival_s"][-1] - whole["arrival_s"][0]
    length_s = length_s or chosen["arrival_s"][-1] - chosen["arrival_s"][0]
    if not length_s or not span_s:
        return []
    work = chosen.select(_WORK.sum()).item()
    mean = work / length_s / (whole.select(_WORK.sum()).item() / span_s)
    peak = max(1.0, _busiest(whole, length_s)[1] / work)
    length = duration_text(length_s)
    text = f"The chosen {length} carries {mean:.3g}× the trace's mean token work a second"
    if peak < 1.005:
        return [f"{text}, and is its busiest."]
    text += f", and the busiest {length} carries {peak:,.2f}× as much as the chosen one"
    return [
        f"{text}. Configs can tie on quiet traffic: try --window busiest:{length}."
        if peak > 1.5
        else f"{text}."
    ]


def _with_hashes(
    requests: pl.DataFrame, block_size: int | None, prefix_reuse: float | None
) -> tuple[pl.DataFrame, int | None, list[str]]:
    unshared = requests.with_columns(hash_ids=pl.lit(None, pl.List(pl.Int64)))
    logged = block_size is not None and prefixes.has_hashes(requests)
    shared = logged and bool(requests["hash_ids"].list.len().sum())
    prompts = requests["prompt_tokens"].cast(pl.Int64).to_numpy()
    if prefix_reuse is not None:
        notes = ["prefix_reuse replaces the prefix hashes that the trace has."] if shared else []
        if not prefix_reuse:
            return unshared, None, notes
        requests = requests.with_columns(prefixes.common_prefix(prompts, prefix_reuse))
        if abs((reached := prefixes.ideal_reuse(requests, prefixes.BLOCK)) - prefix_reuse) > 0.02:
            notes.append(
                f"Prefix reuse comes to {reached:.0%}, not {prefix_reuse:.0%}: the first request finds "
                f"nothing cached, and prompts share whole blocks of {prefixes.BLOCK} tokens."
            )
        return requests, prefixes.BLOCK, notes
    if logged:
        return (requests, block_size, []) if shared else (unshared, None, [])
    if (implied := prefixes.implied_reuse(requests)) is None:
        unknown = (
            "Prefix reuse is unknown, so no prompt shares a prefix. Real reuse lowers the GPU count: "
            "state it with --prefix-reuse (0 for none)."
        )
        return unshared, None, [unknown]
    reused, basis = implied
    requests = requests.with_columns(
        prefixes.link_prefixes(prompts, reused, prefixes.previous_turns(requests))
    )
    note = (
        f"Prefix reuse of {prefixes.ideal_reuse(requests, prefixes.BLOCK):.0%} is rebuilt from {basis} "
        f"(which give {reused.sum() / prompts.sum():.0%}); the log does not say which prompts were alike."
    )
    return requests, prefixes.BLOCK, [note]

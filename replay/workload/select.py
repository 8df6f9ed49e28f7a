"""Choosing the requests of a trace that are run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from difflib import get_close_matches
from unicodedata import normalize

import numpy as np
import polars as pl

from tracefit.replay.core.diagnostic import as_diagnostic
from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.diagnostics import REBUILT, STRAY_ARRIVAL
from tracefit.replay.traces.trace import NO_USAGE, REJECTED, Trace
from tracefit.replay.workload import diagnostics, prefixes
from tracefit.replay.workload.arrays import NO_REQUEST
from tracefit.replay.workload.growth import grow
from tracefit.replay.workload.offered import offered, unserved_notes
from tracefit.replay.workload.options import (
    Selection,
    duration_text,
    parse_duration,
    parse_moment,
    parse_period,
    parse_share,
)
from tracefit.replay.workload.prefixes import session_numbers
from tracefit.replay.workload.workload import (
    Basis,
    Served,
    Workload,
    count_models,
    matching_models,
    models_text,
    served_model,
)

OUTPUT_WEIGHT = 10  # token work is prompt + 10 × output: decoding a token costs far more than reading one
_ARRIVAL = pl.col("arrival_s")
_WORK = pl.col("prompt_tokens").cast(pl.Int64) + OUTPUT_WEIGHT * pl.col("output_tokens").cast(pl.Int64)


@dataclass(frozen=True)
class Choice:
    """The chosen rows, with the flag `lead_in`, and what to know of them."""

    requests: pl.DataFrame
    selection: Selection  # with the `log_model` that was found for the served model
    warnings: tuple[str, ...]
    undecided_models: Mapping[str, int] | None = None


def select(
    trace: Trace, selection: Selection, *, now: datetime | None = None, served: Served | None = None
) -> Workload:
    """Apply, in this order: fraction, model, tenant, since and until, growth, window, limit.

    Ages count back from `now`. Of several logged models, the `served` one is taken if none is selected.
    """
    return as_workload(trace, choose(trace, selection, now or datetime.now(UTC), served))


def verbatim(trace: Trace, prefix_reuse: float | None = None) -> Workload:
    """All of `trace.requests` at the very times that they have, such as those of a run."""
    requests = trace.requests.with_columns(lead_in=False)
    return as_workload(trace, Choice(requests, Selection(prefix_reuse=prefix_reuse), trace.warnings))


def choose(
    trace: Trace, selection: Selection, now: datetime, served: Served | None, coverage: str | None = None
) -> Choice:
    """Choose from the load that the trace offered.

    It reads only ids, times, lengths and models, tenants if it chooses some, `offered.LIKENESS` if there are
    unserved requests, and for a fraction sessions or hashes; growth needs every column. Where `trace` is only
    the part of one that can be chosen from, `coverage` describes the whole.
    """
    if not trace.timed and (selection.window or selection.lead_in):
        raise InputError(f"{trace.name} has no arrival times, so it has no windows. Use --limit instead.")
    trace = offered(trace, selection.seed)
    pool = trace.requests
    if selection.fraction is not None:
        pool = _fraction(trace, parse_share(selection.fraction, "fraction"), selection.seed)
    by_model = choose_model(trace, pool, selection, now, served)
    pool, selection, warnings = by_model.requests, by_model.selection, [*by_model.warnings]
    if selection.tenant is not None and pool.height:
        pool = pool.filter(pl.col("tenant").is_in(_tenants(trace, selection.tenant)))
    whole = _period(trace, pool, selection, now)
    if selection.grows and whole.height:
        lead_in_s = parse_duration(selection.lead_in or "0", "lead_in")
        pool = pool.filter(
            _ARRIVAL.is_between(whole["arrival_s"][0] - lead_in_s, whole["arrival_s"][-1])
            if trace.timed
            else True
        )
        grown = grow(Trace(trace.name, pool, trace.hash_block_size), selection.growth or 1, selection.seed)
        pool = grown.requests
        warnings += grown.warnings
        whole = _period(trace, pool, selection, now)
    chosen, length_s = whole, None
    if selection.window and whole.height:
        chosen, length_s = _window(whole, selection.window, _origin_s(trace, selection, whole))
    if chosen.is_empty():
        raise nothing_matches(selection, coverage or _coverage(trace))
    if selection.limit and selection.limit < chosen.height:
        chosen, length_s = chosen.head(selection.limit), None

    warnings += unserved_notes(chosen)
    if trace.timed and chosen.height < whole.height:
        warnings += _compare_with_trace(chosen, whole, length_s)
    requests = chosen.with_columns(lead_in=False)
    if selection.lead_in:
        since_s = chosen["arrival_s"][0] - parse_duration(selection.lead_in, "lead_in")
        before = pool.head(pool["request_id"].index_of(chosen["request_id"][0]) or 0).filter(
            since_s <= _ARRIVAL
        )
        requests = pl.concat([before.with_columns(lead_in=True), requests])
        if before.is_empty():
            warnings.append(diagnostics.EMPTY_LEAD_IN())
    return Choice(requests, selection, (*warnings_for(trace, requests), *warnings), by_model.undecided_models)


def choose_model(
    trace: Trace, pool: pl.DataFrame, selection: Selection, now: datetime, served: Served | None
) -> Choice:
    """The requests for the selected or the served model. A period with one model or none is used whole."""
    period = _period(trace, trace.requests, selection, now)
    models = count_models(period)
    if selection.log_model is None and len(models) > 1:
        if served is None:
            several = diagnostics.SEVERAL_MODELS(models=models_text(models))
            return Choice(pool, selection, (several,), models)
        selection = selection.model_copy(update={"log_model": served_model(trace.name, models, served)})
    if selection.log_model in (None, "*") or period.is_empty():
        return Choice(pool, selection, ())
    names = matching_models(trace.name, models, selection.log_model or "")
    wanted = pl.col("model").is_in(names)
    if (kept := period.filter(wanted))["outcome"].is_in([NO_USAGE, REJECTED]).fill_null(False).all():
        raise InputError(
            f"No request for {', '.join(names)} in {trace.name} has token counts here, so its load is not "
            "known. Turn on usage logging for that model, or choose another period."
        )
    left_out = period.height - kept.height
    note = diagnostics.OTHER_MODELS(kept=kept.height, models=", ".join(names), left_out=left_out)
    return Choice(pool.filter(wanted), selection, (note,) if left_out else ())


def as_workload(trace: Trace, choice: Choice) -> Workload:
    """What `choose` gave, with every column."""
    selection, first_s = choice.selection, choice.requests.filter(~pl.col("lead_in"))["arrival_s"][0]
    workload = Workload(
        trace.name,
        _label(selection),
        with_think_times(choice.requests.with_columns(_ARRIVAL - (first_s or 0.0))),
        trace.hash_block_size,
        None if selection.grows else trace.version,  # it has requests that no version has
        selection.seed,
        choice.warnings,
        trace_digest=None if selection.grows else trace.digest,
        undecided_models=choice.undecided_models,
    )
    return with_hashes(workload, selection.prefix_reuse)


def warnings_for(trace: Trace, requests: pl.DataFrame) -> tuple[str, ...]:
    """The trace's warnings that hold for these of its requests: not that of strays which they leave out."""

    def leaves_out(flags: str) -> bool:
        bounds, times = re.findall(r"--(since|until) (\S+)", flags), requests["arrived_at"]
        return bool(bounds and times.count()) and all(
            (times >= parse_moment(moment, name, datetime.now(UTC))).eq(name == "since").all()
            for name, moment in bounds
        )

    found = map(as_diagnostic, trace.warnings)
    return tuple(
        w for w in found if not (w.code == STRAY_ARRIVAL.code and leaves_out(w.values.get("flags", "")))
    )


def no_dates(name: str) -> InputError:
    return InputError(f"{name} has no dates for since and until. Use --window START:LENGTH instead.")


def nothing_matches(selection: Selection, coverage: str) -> InputError:
    return InputError(f"No request matches {_label(selection)}. {coverage} Widen the selection.")


def with_think_times(requests: pl.DataFrame) -> pl.DataFrame:
    """Fill `think_s` from the logged end of each session's previous reply."""
    if requests.height in (requests["session"].null_count(), requests["logged_e2e_ms"].null_count()):
        return requests
    previous = pl.Series(prefixes.previous_turns(requests)).replace(NO_REQUEST, None)
    ended = (_ARRIVAL + pl.col("logged_e2e_ms") / 1000).gather(previous)
    return requests.with_columns(think_s=pl.coalesce("think_s", (_ARRIVAL - ended).clip(lower_bound=0)))


def _label(selection: Selection) -> str:
    chosen = selection.model_dump(exclude_none=True, exclude={"seed"})
    if selection.growth == 1:
        del chosen["growth"]
    if chosen.keys() & {"fraction", "growth"} and selection.seed:  # elsewhere the seed changes no request
        chosen["seed"] = selection.seed
    return " ".join(f"{key}={value}" for key, value in chosen.items()) or "all"


def coverage_text(name: str, requests: int, span_s: float | None, first_at: datetime | None) -> str:
    text = f"{name} has {requests:,} requests"
    if span_s is not None:
        text += f" over {duration_text(span_s)}"
    if first_at:
        last_at = first_at + timedelta(seconds=span_s or 0)
        text += f", from {first_at:%Y-%m-%d %H:%M:%S} to {last_at:%Y-%m-%d %H:%M:%S} UTC"
    return text + "."


def _coverage(trace: Trace) -> str:
    span_s, first_at = trace.requests.select(_ARRIVAL.max() - _ARRIVAL.min(), pl.first("arrived_at")).row(0)
    return coverage_text(trace.name, trace.requests.height, span_s, first_at)


def _tenants(trace: Trace, text: str) -> list[str]:
    """The tenants that --tenant names. Commas separate them, unless the whole text is one's name."""
    known = trace.requests["tenant"].drop_nulls().value_counts().sort("count", "tenant", descending=True)
    if not (names := known["tenant"].to_list()):
        raise InputError(
            f"{trace.name} has no tenants here. Drop --tenant, or ingest the log with --map tenant=COLUMN."
        )
    text = text if text in names else normalize("NFC", text)
    wanted = [text] if text in names else [name.strip() for name in text.split(",")]
    for name in wanted:
        if name not in names:
            shown = ", ".join(map(repr, get_close_matches(name, names, 3) or names[:10]))
            raise InputError(
                f"{trace.name} has no request of the tenant {name!r} here. Choose from its {len(names):,} "
                f"tenants, such as {shown}."
            )
    return wanted


def _fraction(trace: Trace, share: float, seed: int) -> pl.DataFrame:
    """A share of whole sessions. Each follows its first request's draw, so smaller shares are subsets."""
    draws = np.random.default_rng(seed).random(trace.requests.height)
    return trace.requests.filter(draws[session_numbers(trace.requests, trace.hash_block_size)] < share)


def _period(trace: Trace, requests: pl.DataFrame, selection: Selection, now: datetime) -> pl.DataFrame:
    if (selection.since or selection.until) and trace.requests["arrived_at"].null_count():
        raise no_dates(trace.name)
    since, until = parse_period(selection.since, selection.until, now)
    if since:
        requests = requests.filter(pl.col("arrived_at") >= since)
    if until:
        requests = requests.filter(pl.col("arrived_at") < until)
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


def _compare_with_trace(chosen: pl.DataFrame, whole: pl.DataFrame, length_s: float | None) -> list[str]:
    span_s = whole["arrival_s"][-1] - whole["arrival_s"][0]
    length_s = length_s or chosen["arrival_s"][-1] - chosen["arrival_s"][0]
    if not length_s or not span_s:
        return []
    work = chosen.select(_WORK.sum()).item()
    mean = work / length_s / (whole.select(_WORK.sum()).item() / span_s)
    peak = max(1.0, _busiest(whole, length_s)[1] / work)
    length = duration_text(length_s)
    if peak < 1.005:
        return [diagnostics.BUSIEST_WINDOW(length=length, mean=mean)]
    return [
        (diagnostics.QUIET_WINDOW if peak > 1.5 else diagnostics.BUSY_WINDOW)(
            length=length, mean=mean, peak=peak
        )
    ]


def compare_with_mean(
    chosen: pl.DataFrame, prompt_tokens: int, output_tokens: int, span_s: float
) -> list[str]:
    """Compare the first requests with the trace's mean, which is all that its totals show."""
    if not (length_s := chosen["arrival_s"][-1] - chosen["arrival_s"][0]):
        return []
    mean = (
        chosen.select(_WORK.sum()).item()
        / length_s
        / ((prompt_tokens + OUTPUT_WEIGHT * output_tokens) / span_s)
    )
    return [diagnostics.PEAK_NOT_SOUGHT(length=duration_text(length_s), mean=mean)]


def with_hashes(workload: Workload, prefix_reuse: float | None = None) -> Workload:
    """Express a workload's prefix sharing as hashes, from a stated share or the log's best evidence."""
    requests, block_size, notes = workload.requests, workload.hash_block_size, list[str]()
    logged = block_size is not None and prefixes.has_hashes(requests)
    shared = logged and bool(requests["hash_ids"].list.len().sum())
    prompts = requests["prompt_tokens"].cast(pl.Int64).to_numpy()
    basis: Basis | None
    if prefix_reuse is not None:
        basis, block_size = "prefix_reuse", prefixes.BLOCK if prefix_reuse else None
        notes += [diagnostics.HASHES_REPLACED()] if shared else []
        if block_size:
            requests = requests.with_columns(prefixes.common_prefix(prompts, prefix_reuse))
            if abs((reached := prefixes.ideal_reuse(requests, block_size)) - prefix_reuse) > 0.02:
                notes.append(
                    diagnostics.REUSE_NOT_REACHED(reached=reached, asked=prefix_reuse, block=block_size)
                )
    elif logged:
        basis, block_size = "hashes", block_size if shared else None
        hashes = requests["hash_ids"]
        if missing := hashes.filter(hashes.list.len() > 0).explode().null_count():
            notes.append(diagnostics.HASHES_MISSING(missing=missing))
    elif (implied := prefixes.implied_reuse(requests)) and not implied[0].any():
        basis, block_size, notes = implied[1], None, [diagnostics.NO_REUSE_LOGGED()]
    elif implied and REBUILT.among(workload.warnings):  # so that every router gets the hits that were scraped
        (reused, basis), block_size = implied, prefixes.BLOCK
        requests = requests.with_columns(prefixes.common_prefix(prompts, reused / prompts))
    elif implied:
        (reused, basis), block_size = implied, prefixes.BLOCK
        hashes, rebuilt = prefixes.rebuild_prefixes(requests, reused)
        requests = requests.with_columns(hashes)
        notes.append(
            diagnostics.REUSE_REBUILT(
                rebuilt=float(rebuilt / prompts.sum()),
                basis="session turns" if basis == "sessions" else "logged cached-token counts",
                implied=float(reused.sum() / prompts.sum()),
            )
        )
    else:
        basis, block_size, notes = None, None, [diagnostics.REUSE_UNKNOWN()]
    if block_size is None:
        requests = requests.with_columns(hash_ids=pl.lit(None, pl.List(pl.Int64)))
    warnings = (*workload.warnings, *notes)
    return replace(
        workload, requests=requests, hash_block_size=block_size, warnings=warnings, reuse_basis=basis
    )

"""Fitting stored traces, and keeping their profiles."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tracefit.analysis.store.loading import TIMES_AND_LENGTHS, load_period
from tracefit.analysis.store.store import Store
from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.drift import mean_rate
from tracefit.replay.workload.fit import fit, lengths
from tracefit.replay.workload.log_models import Served
from tracefit.replay.workload.offered import offered, unserved_notes
from tracefit.replay.workload.options import Selection
from tracefit.replay.workload.profile import Profile
from tracefit.replay.workload.quality import Quality, judge
from tracefit.replay.workload.select import of_model


@dataclass(frozen=True)
class Fitted:
    """`row` is the fit's row of the view `profiles`."""

    profile: Profile
    quality: Quality
    row: dict[str, Any]


def load_to_fit(
    store: Store,
    name: str,
    version: int | None,
    since: str | None,
    until: str | None,
    now: datetime | None = None,
    log_model: str | None = None,
    served: Served | None = None,
) -> Trace:
    """The load that a stored trace offered in a period, with only the columns that a fit reads."""
    columns = (
        *TIMES_AND_LENGTHS,
        "session",
        "hash_ids",
        "cached_tokens",
        "logged_e2e_ms",
        "think_s",
        "model",
    )
    trace = offered(load_period(store, name, version, since, until, now=now, columns=columns))
    choice = of_model(trace, trace.requests, Selection(log_model=log_model), now or datetime.now(UTC), served)
    warnings = (*trace.warnings, *choice.warnings, *unserved_notes(choice.requests))
    return replace(
        trace, requests=choice.requests.with_columns(model=pl.lit(None, pl.String)), warnings=warnings
    )


def fit_trace(store: Store, trace: Trace, *, tables_only: bool = False) -> Fitted:
    """Fit a trace, or a period of one, and store the profile. The same fit again adds no row."""
    profile, quality = fit(trace, tables_only=tables_only), judge(trace)
    row, text = _row(trace, profile, quality), profile.to_json()
    with store.lock():
        if _latest(store, trace.name) != (trace.version, text):
            store.append_row("profiles", row | {"profile": text})
    return Fitted(profile, quality, row)


def resolve_profile(store: Store, name_or_path: str) -> Profile:
    """A profile file, or the latest fit of a stored trace."""
    if (path := Path(name_or_path).expanduser()).is_file():
        return Profile.read(path)
    if (stored := _latest(store, name_or_path)) is None:
        names = store.query("SELECT DISTINCT trace FROM profiles ORDER BY trace LIMIT 10")["trace"]
        known = f" The store has profiles of: {', '.join(names)}." if len(names) else ""
        raise InputError(
            f"{name_or_path} is neither a profile file nor a fitted trace. Run `tracefit fit` first.{known}"
        )
    return Profile.model_validate_json(stored[1])


def _latest(store: Store, name: str) -> tuple[int | None, str] | None:
    rows = store.query(
        "SELECT version, profile FROM parts.profiles WHERE trace = ? ORDER BY fitted_at DESC LIMIT 1", [name]
    )
    return (rows[0, 0], rows[0, 1]) if rows.height else None


def _row(trace: Trace, profile: Profile, quality: Quality) -> dict[str, Any]:
    requests, rate = trace.requests, mean_rate(trace.requests)
    gaps = np.diff(requests["arrival_s"].to_numpy())
    row: dict[str, Any] = {
        "trace": trace.name,
        "version": trace.version,
        "fitted_at": datetime.now(UTC),
        "first_at": requests["arrived_at"][0],
        "last_at": requests["arrived_at"][-1],
        "requests": requests.height,
        "requests_per_s": rate,
        "gap_cv": float(gaps.std() / gaps.mean()) if rate else None,
        "prefix_reuse": profile.prefixes.reuse if profile.prefixes else None,
    }
    for side, tokens in zip(("prompt", "output"), lengths(requests), strict=True):
        figures = [tokens.mean(), *np.quantile(tokens, [0.5, 0.9, 0.99, 1])]
        for name, figure in zip(("mean", "p50", "p90", "p99", "max"), figures, strict=True):
            row[f"{side}_{name}"] = float(figure)
        row[f"{side}_distribution"] = str(quality.named[side]) if side in quality.named else None
        row[f"{side}_drift_ks"] = getattr(quality.halves, f"{side}_ks", None)
    for side, score in quality.held_out.items():
        row |= {f"{side}_ks": score.error, f"{side}_ks_floor": score.floor}
    return row

"""The hit rate of a prefix cache of every size, from one pass over the requests."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from tracefit.replay.core.diagnostic import as_diagnostic
from tracefit.replay.core.errors import InputError
from tracefit.replay.workload import diagnostics
from tracefit.replay.workload.arrays import Floats
from tracefit.replay.workload.select import with_hashes
from tracefit.replay.workload.tree import repeats
from tracefit.replay.workload.workload import Basis, Workload

MAX_TENANTS = 100
_SMALLEST_TOKENS, _SIZES_AN_OCTAVE = 1024, 4
_WITHIN_S = (1, 3, 10, 30, 60, 300, 600, 1800, 3600, 6 * 3600, 86_400, 7 * 86_400)


@dataclass(frozen=True)
class Curve:
    """One LRU cache that all requests go through, one at a time. Rates are shares of `prompt_tokens`."""

    prompt_tokens: int
    stretches: pl.DataFrame  # of repeated tokens: their number, stack distance and age

    @property
    def ceiling(self) -> float:
        """The hit rate of an endless cache."""
        return int(self.stretches["tokens"].sum()) / self.prompt_tokens

    @property
    def enough_tokens(self) -> int:
        """The smallest cache that reaches the ceiling."""
        return int(self.stretches.select((pl.col("distance") + pl.col("tokens")).max()).item() or 0)

    def hit_rates(self, cache_tokens: ArrayLike) -> Floats:
        """The hit rate at each size. A stretch adds a ramp that starts at its distance."""
        sizes = np.asarray(cache_tokens, np.float64)

        def ramps(starts: pl.Series) -> Floats:
            at = starts.sort().to_numpy().astype(np.float64)
            passed = np.searchsorted(at, sizes)
            return np.asarray(passed * sizes - np.concatenate([[0], np.cumsum(at)])[passed])

        sizes = np.minimum(sizes, self.enough_tokens)
        distance = self.stretches["distance"]
        return (ramps(distance) - ramps(distance + self.stretches["tokens"])) / self.prompt_tokens

    def sizes(self, an_octave: int = _SIZES_AN_OCTAVE) -> list[int]:
        """Sizes that show the whole curve, up to the first power of two that reaches the ceiling."""
        octaves = (max(self.enough_tokens - 1, 0) // _SMALLEST_TOKENS).bit_length()
        return [round(_SMALLEST_TOKENS * 2 ** (step / an_octave)) for step in range(octaves * an_octave + 1)]

    def reuse_s(self, share: float) -> float | None:
        """The age within which this share of the repeated tokens was last sent."""
        ages, total = self._by_age
        return float(ages[np.searchsorted(total[1:], share * total[-1])]) if len(ages) else None

    def within(self) -> list[tuple[int, float]]:
        """Seconds, and the hit rate of a cache that keeps a token for that long after its last use."""
        ages, total = self._by_age
        limits = _WITHIN_S[: int(np.searchsorted(_WITHIN_S, ages[-1])) + 1] if len(ages) else ()
        rates = total[np.searchsorted(ages, limits, side="right")] / self.prompt_tokens
        return list(zip(limits, rates.tolist(), strict=True))

    @cached_property
    def _by_age(self) -> tuple[Floats, Floats]:
        """The ages, ascending, and the tokens before each, with the total at the end."""
        timed = self.stretches.select("age_s", "tokens").drop_nulls().sort("age_s")
        return timed["age_s"].to_numpy(), np.append(0.0, timed["tokens"].cum_sum().to_numpy())


@dataclass(frozen=True)
class CacheCurve(Curve):
    """The curve of all measured requests, and that of each tenant's within the same cache."""

    basis: Basis
    requests: int
    logged_hit_rate: float | None  # by the log's own cached tokens
    tenants: dict[str, Curve]  # those with the most prompt tokens, in that order
    warnings: tuple[str, ...]


def cache_curve(workload: Workload) -> CacheCurve:
    """The curve of a workload. Its lead-in fills the cache, and is not counted."""
    if workload.reuse_basis is None:
        raise InputError(
            f"{workload.trace} does not show which prompts repeat: it has no prefix hashes, no session whose "
            "prompts grow and no cached tokens. Ingest the log with --map session=COLUMN or --map "
            "cached_tokens=COLUMN, or assume a share with --prefix-reuse."
        )
    requests = workload.requests
    found = repeats(requests, workload.hash_block_size or 1)
    row, arrival_s = found["row"], requests["arrival_s"]
    stretches = found.select(
        "distance",
        tokens=pl.col("end") - pl.col("start"),
        age_s=arrival_s.gather(row) - arrival_s.gather(found["donor"]),
        tenant=requests["tenant"].gather(row),
    ).filter(~requests["lead_in"].gather(row))
    measured = workload.measured.select("tenant", pl.col("prompt_tokens", "cached_tokens").cast(pl.Int64))
    totals = measured.drop_nulls("tenant").group_by("tenant").agg(pl.sum("prompt_tokens"))
    largest = totals.sort("prompt_tokens", "tenant", descending=[True, False]).head(MAX_TENANTS)
    logged = measured.drop_nulls("cached_tokens").select("cached_tokens", "prompt_tokens").sum().row(0)
    warnings = list(workload.warnings)
    if rule := diagnostics.CURVE_RESTS_ON.get(workload.reuse_basis):
        warnings.append(rule())
    if totals.height > MAX_TENANTS:
        warnings.append(diagnostics.SOME_TENANTS_SHOWN(shown=MAX_TENANTS, tenants=totals.height))
    return CacheCurve(
        prompt_tokens=max(1, int(measured["prompt_tokens"].sum())),
        stretches=stretches,
        basis=workload.reuse_basis,
        requests=measured.height,
        logged_hit_rate=logged[0] / logged[1] if logged[0] else None,
        tenants={name: Curve(max(1, n), stretches.filter(tenant=name)) for name, n in largest.rows()},
        warnings=tuple(warnings),
    )


def rebuilt_from(workload: Workload, basis: Literal["hashes", "sessions", "cached_tokens"]) -> Workload:
    """Rebuild a workload's prefix sharing from this evidence, even if the log has stronger."""
    if workload.reuse_basis == basis:
        return workload
    logged = workload.requests["cached_tokens"]
    requests = workload.requests.with_columns(logged.clear(len(logged)) if basis == "sessions" else logged)
    stale = {diagnostics.REUSE_REBUILT.code, diagnostics.REUSE_UNKNOWN.code, diagnostics.NO_REUSE_LOGGED.code}
    kept = tuple(each for each in workload.warnings if as_diagnostic(each).code not in stale)
    rebuilt = with_hashes(replace(workload, requests=requests, hash_block_size=None, warnings=kept))
    if rebuilt.reuse_basis != basis:
        raise InputError(f"{workload.trace} has no {basis} that show reuse. Drop --reuse-from.")
    return replace(rebuilt, requests=rebuilt.requests.with_columns(logged))

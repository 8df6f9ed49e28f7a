"""The Workload: requests chosen from a trace, as the client and the simulator both take them."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.diagnostics import STRAY_ARRIVAL
from tracefit.replay.traces.trace import REJECTED
from tracefit.replay.workload import diagnostics, log_models
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.spans import duration_text

Basis = Literal["hashes", "sessions", "cached_tokens", "prefix_reuse"]
WAS_REJECTED = pl.col("outcome").eq_missing(REJECTED)
_LONGEST_SILENCE_S = 14 * 86_400


@dataclass(frozen=True)
class Workload:
    """`requests` has the columns of a trace, in arrival order, plus the flag `lead_in`.

    `arrival_s` is 0 at the first measured request, and negative in the lead-in. Prefix sharing of every
    origin is expressed as `hash_ids`: block i of a prompt is a function of its hash alone, a last block
    that is not full is the start of the full one, and tokens past the hashes belong to that request only.
    """

    trace: str
    label: str  # the `workload` column of the store
    requests: pl.DataFrame
    hash_block_size: int | None = None
    trace_version: int | None = None
    seed: int = 0
    warnings: tuple[str, ...] = ()
    skipped: int = 0  # measured requests that were dropped for exceeding max_model_len
    clipped: int = 0  # and those that were shortened to fit it
    reuse_basis: Basis | None = None  # what the sharing comes from; None if it is unknown
    trace_digest: str | None = None
    undecided_models: Mapping[str, int] | None = None  # where the log has several, and none was chosen

    @property
    def measured(self) -> pl.DataFrame:
        """The requests without the lead-in."""
        return self.requests.filter(~pl.col("lead_in"))

    @property
    def accepted(self) -> "Workload":
        """What loaded the fleet that logged it: all but the requests that it turned away."""
        return replace(self, requests=self.requests.filter(~WAS_REJECTED))

    def priority_warnings(self, by_priority: bool) -> list[str]:
        """For a server that schedules `by_priority` or not. Priorities are the optional column `priority`."""
        if ("priority" in self.requests.columns) == by_priority:
            return []
        return [diagnostics.NO_PRIORITIES() if by_priority else diagnostics.PRIORITIES_UNUSED()]

    def digest(self) -> str:
        """Equal for workloads that ask for the same work at the same times."""
        digest = hashlib.sha256()
        for column in ("prompt_tokens", "output_tokens", "arrival_s"):
            digest.update(self.requests[column].fill_null(0).to_numpy().tobytes())
        digest.update(self.requests["hash_ids"].explode().drop_nulls().to_numpy().tobytes())
        return digest.hexdigest()[:16]

    def prepare(self, load: Load, max_model_len: int | None) -> "Workload":
        """Check that `load` can offer these requests, and skip or clip those that the server cannot hold."""
        if not load.concurrency and self.requests["arrival_s"].null_count():
            raise InputError(
                f"{self.trace} has no arrival times. Run it as a closed loop with --concurrency N."
            )
        if self.undecided_models:
            raise log_models.undecided(self.trace, self.undecided_models)
        if not load.concurrency:
            self._refuse_a_long_silence()
        closed = replace(self, requests=self.measured) if load.concurrency else self
        return closed if max_model_len is None else closed._within(max_model_len, load.too_long)

    def _refuse_a_long_silence(self) -> None:
        """Rates and costs a token would be those of the silence. A trace may have stored stray arrivals."""
        times = self.requests["arrival_s"].to_numpy()
        gap_s = float(np.diff(times).max(initial=0))
        if gap_s > 10 * (times[-1] - times[0] - gap_s) and (
            gap_s > _LONGEST_SILENCE_S or (gap_s > 6 * 3600 and STRAY_ARRIVAL.among(self.warnings))
        ):
            before = int(np.diff(times).argmax()) + 1
            raise InputError(
                f"In {self.trace}, no request arrives for {duration_text(gap_s)}, between the first "
                f"{before:,} and the other {len(times) - before:,}. Some of them have stray times, or are of "
                "another period. Choose one side with --since, --until or --window."
            )

    def _within(self, max_model_len: int, too_long: str) -> "Workload":
        total = pl.col("prompt_tokens").cast(pl.Int64) + pl.col("output_tokens")
        over = self.requests.filter(total > max_model_len)
        if over.is_empty():
            return self
        seen = f"{over.height:,} of {self.requests.height:,} requests exceed max_model_len {max_model_len:,}"
        counts = {"over": over.height, "requests": self.requests.height, "max_model_len": max_model_len}
        count = over.filter(~pl.col("lead_in")).height
        if too_long == "refuse":
            raise InputError(
                f"{seen}; the longest needs {over.select(total.max()).item():,} tokens. Raise max_model_len, "
                "or choose --too-long skip or --too-long clip (too_long under [workload] in an "
                "experiment file)."
            )
        if too_long == "clip":
            # The prompt gives way first, down to half of the context, because output drives most of the time.
            prompt = pl.min_horizontal(
                "prompt_tokens",
                pl.max_horizontal(max_model_len - pl.col("output_tokens"), max_model_len // 2),
            ).cast(pl.Int32)
            output = pl.min_horizontal("output_tokens", max_model_len - prompt).cast(pl.Int32)
            requests = self.requests.with_columns(prompt_tokens=prompt, output_tokens=output)
            return replace(
                self,
                requests=requests,
                clipped=count,
                warnings=(*self.warnings, diagnostics.REQUESTS_CLIPPED(**counts)),
            )
        kept = self.requests.filter(total <= max_model_len)
        if kept["lead_in"].all():
            raise InputError(
                f"{seen}, so skipping leaves none. Raise max_model_len or choose --too-long clip."
            )
        first_s = pl.col("arrival_s").filter(~pl.col("lead_in")).min()
        requests = kept.with_columns(pl.col("arrival_s") - first_s)
        return replace(
            self,
            requests=requests,
            skipped=count,
            warnings=(*self.warnings, diagnostics.REQUESTS_SKIPPED(**counts)),
        )

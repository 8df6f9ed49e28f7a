"""The traffic that a fleet must carry: its peak, what surrounds the peak, and its mean rate."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from tracefit.analysis.planning.question import Question
from tracefit.replay.errors import InputError
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.select import OUTPUT_WEIGHT
from tracefit.replay.workload.spans import duration_text
from tracefit.replay.workload.workload import Workload

PEAK_S, LEAD_IN_S = 600, 120
_SHORTEST_PEAK_S = 120  # after growth has compressed it
_REQUESTS_AROUND = 30_000
_ARRIVAL = pl.col("arrival_s")


@dataclass(frozen=True)
class Demand:
    """A fleet must meet the SLO on `peak`, and on `around`, whose bursts may be harder than the peak."""

    whole: Workload
    peak: Workload
    around: Workload | None
    growth: float

    @property
    def longest_request(self) -> int:
        lengths = pl.col("prompt_tokens").cast(pl.Int64) + pl.col("output_tokens")
        return int(self.whole.requests.select(lengths.max()).item())

    def tokens_an_hour(self, column: str) -> float:
        """The mean rate over the whole selection, with growth."""
        return int(self.whole.measured[column].cast(pl.Int64).sum()) / span_s(self.whole) * 3600 * self.growth


def span_s(workload: Workload) -> float:
    """n arrivals have n − 1 gaps between them, and take n gaps when the traffic goes on."""
    times = workload.measured["arrival_s"].to_numpy()
    return float(times[-1] - times[0]) * len(times) / max(1, len(times) - 1)


def demand_of(whole: Workload, question: Question, max_model_len: int) -> Demand:
    """A window that the user chose is the peak, and so is a trace that is hardly longer than one."""
    if whole.requests["arrival_s"].null_count() or not span_s(whole):
        raise InputError(
            f"A plan needs requests that arrive over time, and those chosen from {whole.trace} do not. "
            "Choose more of it, or give it a rate with `tracefit synth`."
        )
    whole = whole.prepare(Load(too_long=question.too_long), max_model_len)
    if not span_s(whole):
        raise InputError("Too few requests fit max_model_len. Raise it, or choose --too-long clip.")
    if question.selection.window or span_s(whole) <= 1.5 * _peak_s(question.growth):
        return Demand(whole, whole, None, question.growth)
    peak = busiest(whole, 0, np.inf, question.growth)
    assert peak, "the selection is not empty"
    around = None
    if peak.requests.height < _REQUESTS_AROUND:
        middle = whole.requests["request_id"].search_sorted(
            peak.requests["request_id"][peak.requests.height // 2]
        )
        first = max(0, min(middle - _REQUESTS_AROUND // 2, whole.requests.height - _REQUESTS_AROUND))
        rows = whole.requests.slice(first, _REQUESTS_AROUND)
        around = replace(
            whole, requests=rows.with_columns(_ARRIVAL - _ARRIVAL.filter(~pl.col("lead_in")).min())
        )
    return Demand(whole, peak, around, question.growth)


def _peak_s(growth: float) -> float:
    return max(PEAK_S, _SHORTEST_PEAK_S * growth)


def busiest(whole: Workload, since_s: float, until_s: float, growth: float) -> Workload | None:
    """The window with the most token work between two times, with its lead-in. None if nothing arrives."""
    times = whole.requests["arrival_s"].to_numpy()
    first, last = np.searchsorted(times, [since_s, until_s])
    if first == last:
        return None
    part, length_s = whole.requests[int(first) : int(last)], _peak_s(growth)
    work = part["prompt_tokens"].to_numpy() + OUTPUT_WEIGHT * part["output_tokens"].to_numpy().astype(
        np.int64
    )
    total, ends = (
        np.concatenate([[0], np.cumsum(work)]),
        np.searchsorted(times[first:last], times[first:last] + length_s),
    )
    start = int((total[ends] - total[:-1]).argmax())
    start_s = float(times[first + start])
    begin = int(np.searchsorted(times, start_s - LEAD_IN_S * max(1, growth)))
    rows = whole.requests[begin : int(first + ends[start])]
    rows = rows.with_columns(_ARRIVAL - start_s, lead_in=start_s > _ARRIVAL)
    label = f"window=busiest:{duration_text(length_s)}"
    return replace(whole, requests=rows, label=label if whole.label == "all" else f"{whole.label} {label}")

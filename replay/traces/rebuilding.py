"""Requests that agree with vLLM's counters and histograms in every scrape.

vLLM counts a request's TTFT when its first token comes, and its lengths when it ends. So the first gives the
arrivals, and the second the requests that are laid on them in about the same order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces import diagnostics

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

_PROMPT, _OUTPUT, _TTFT = "request_prompt_tokens", "request_generation_tokens", "time_to_first_token_seconds"
# Each has the newest name first.
_COUNTERS = {
    "decoding_s": ("inter_token_latency_seconds_sum", "time_per_output_token_seconds_sum"),
    "generated": ("generation_tokens_total",),
    "queries": ("prefix_cache_queries_total", "gpu_prefix_cache_queries_total", "gpu_prefix_cache_queries"),
    "hits": ("prefix_cache_hits_total", "gpu_prefix_cache_hits_total", "gpu_prefix_cache_hits"),
}
_RUNNING, _OLD_HIT_RATE = "num_requests_running", "gpu_prefix_cache_hit_rate"
METRICS = (
    *(f"{name}_{part}" for name in (_PROMPT, _OUTPUT, _TTFT) for part in ("bucket", "sum")),
    *(name for names in _COUNTERS.values() for name in names),
    *(_RUNNING, _OLD_HIT_RATE),
)
_GAP_SCRAPES, _LONG_GAP_S = 4, 300
_BURST_LEVELS = (2, 4, 8)  # bursts are made up at these fractions of a scrape
_SHARPENINGS = 10  # rounds of Richardson-Lucy deconvolution; more would sharpen the noise too
_UNCOUNTED_SHARE = 0.05


@dataclass(frozen=True)
class Histogram:
    """What was observed between each two scrapes."""

    edges: Floats  # the buckets' upper ends, without the last, which has none
    counts: Ints  # by interval and bucket
    sums: Floats

    @property
    def totals(self) -> Ints:
        totals: Ints = self.counts.sum(axis=1)
        return totals

    @property
    def top(self) -> float:
        """A guess at max_model_len. vLLM's buckets end below it, and it is most often a power of two."""
        return float(2 ** np.floor(np.log2(2.5 * self.edges.max(initial=1))))


@dataclass(frozen=True)
class Engine:
    """One engine of one pod. Interval i ends at times[i + 1]."""

    labels: Mapping[str, str]
    times: Floats
    histograms: Mapping[str, Histogram]
    counters: Mapping[str, Floats]  # their increase in each interval
    running: Floats  # at each of `times`
    cache_tokens: int | None

    @classmethod
    def of(
        cls,
        labels: Mapping[str, str],
        samples: Mapping[tuple[str, float | None], Floats],
        cache_tokens: int | None,
    ) -> "Engine | None":
        """`samples` has rows of time and value, by metric and bucket. None if no two scrapes are whole."""
        buckets = {
            name: sorted(key for key in samples if key[0] == f"{name}_bucket")
            for name in (_PROMPT, _OUTPUT, _TTFT)
        }
        if not all(keys and (f"{name}_sum", None) in samples for name, keys in buckets.items()):
            return None
        times = np.unique(samples[buckets[_PROMPT][-1]][:, 0])
        if len(times) < 2:
            return None

        def values(name: str, edge: float | None = None) -> Floats:
            """At each scrape. A server with a shorter context lacks the upper buckets."""
            rows, found = samples[name, edge], np.full(len(times), np.nan)
            places = np.searchsorted(times, rows[:, 0]).clip(max=len(times) - 1)
            found[places[times[places] == rows[:, 0]]] = rows[times[places] == rows[:, 0], 1]
            return found

        cumulative = {}
        for name, keys in buckets.items():
            columns = np.column_stack([values(*key) for key in keys])
            columns = np.fmin.accumulate(columns[:, ::-1], axis=1)[:, ::-1]
            cumulative[name] = np.column_stack([np.diff(columns, prepend=0), values(f"{name}_sum")])
        whole = ~np.isnan(np.column_stack([*cumulative.values()])).any(axis=1)
        if whole.sum() < 2:
            return None
        # All counters start again together, so one that falls shows a restart for those that have caught up.
        restarts = np.any([(np.diff(each[whole, -1]) < 0) for each in cumulative.values()], axis=0)
        restarts |= (np.diff(cumulative[_PROMPT][whole, :-1].sum(axis=1))) < 0

        def increases(totals: Floats) -> Floats:
            totals = np.nan_to_num(totals[whole])
            found: Floats = np.diff(totals, axis=0)
            found[restarts] = totals[1:][restarts]
            return found.clip(min=0)

        histograms = {}
        for name, keys in buckets.items():
            found, edges = increases(cumulative[name]), np.array([edge for _, edge in keys[:-1]], float)
            histograms[name] = Histogram(edges, found[:, :-1].round().astype(np.int64), found[:, -1])
        counters = {
            key: increases(values(name))
            for key, names in _COUNTERS.items()
            for name in reversed(names)
            if (name, None) in samples
        }
        if "hits" not in counters and (_OLD_HIT_RATE, None) in samples:  # vLLM's V0 engine had only a gauge
            counters["queries"] = histograms[_PROMPT].sums
            counters["hits"] = counters["queries"] * np.nan_to_num(values(_OLD_HIT_RATE)[whole][1:]).clip(
                0, 1
            )
        running = values(_RUNNING) if (_RUNNING, None) in samples else np.zeros(len(times))
        return cls(labels, times[whole], histograms, counters, np.nan_to_num(running[whole]), cache_tokens)

    @property
    def model(self) -> str | None:
        return self.labels.get("model_name")

    @property
    def scrape_s(self) -> float:
        return float(np.median(np.diff(self.times)))

    def is_up(self, moments: Floats) -> NDArray[np.bool_]:
        """Whether it was being scraped, or served requests though it was not."""
        interval = np.searchsorted(self.times, moments) - 1
        up = (np.diff(self.times) <= _GAP_SCRAPES * self.scrape_s) | (self.histograms[_PROMPT].totals > 0)
        return np.append(up, False)[interval]


def rebuild(engines: Sequence[Engine], start_s: float, end_s: float) -> tuple[pl.DataFrame | None, list[str]]:
    """The requests that the scrapes after `start_s` saw ending, if any; and what to know of them."""
    rng, frames = np.random.default_rng(int(start_s)), []
    engines = sorted(engines, key=lambda each: sorted(each.labels.items()))
    _refuse_double_scrapes(engines)
    for model in dict.fromkeys(each.model for each in engines):
        own = [each for each in engines if each.model == model]
        clock = _bursty_clock(own, rng)
        busy = [each for each in own if each.histograms[_PROMPT].totals[each.times[1:] > start_s].any()]
        if busy:
            requests = pl.concat(_requests(each, start_s, clock, rng) for each in busy)
            frames.append(requests.with_columns(model=pl.lit(model, pl.String), **_fleet(own, requests)))
    if not frames:
        return None, []
    requests = pl.concat(frames).sort("first_token_s")
    arrived_us = ((pl.col("first_token_s") - pl.col("ttft_s")) * 1e6).cast(pl.Int64)
    requests = requests.with_columns(rebuilt_arrival=arrived_us.cast(pl.Datetime("us", "UTC")))
    return requests.drop("first_token_s"), _diagnose(engines, requests, start_s, end_s)


def _refuse_double_scrapes(engines: Sequence[Engine]) -> None:
    """Two jobs that scrape one server would double its traffic. They count nearly the same at every time."""
    seen: dict[object, list[Engine]] = {}
    for engine in engines:
        twins = seen.setdefault(tuple(map(engine.labels.get, ("instance", "model_name", "engine"))), [])
        for other in twins:
            first, last = max(engine.times[0], other.times[0]), min(engine.times[-1], other.times[-1])
            ours, theirs = (
                np.diff(np.interp([first, last], each.times[1:], each.histograms[_PROMPT].sums.cumsum()))[0]
                for each in (engine, other)
            )
            if "instance" in engine.labels and last > first and abs(ours - theirs) < 0.02 * ours:
                name, value = min(set(engine.labels.items()) - set(other.labels.items()), default=("job", ""))
                raise InputError(
                    f"{engine.labels['instance']} is scraped twice, so its requests would count twice. "
                    f"""Choose one of the two, as with --selector '{name}="{value}"'."""
                )
        twins.append(engine)


def _bursty_clock(engines: Sequence[Engine], rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Moments, and the arrivals so far at each. They are as uneven within a scrape as between two."""
    counts = [each.histograms[_TTFT].totals.astype(float) for each in engines]
    pairs = np.concatenate([each[1:] + each[:-1] for each in counts])
    beyond_chance = np.concatenate([np.diff(each) for each in counts]) ** 2 - pairs
    variance = max(1e-6, beyond_chance.sum() / max(1, (pairs * (pairs - 1)).sum()))
    step_s = min(each.scrape_s for each in engines) / _BURST_LEVELS[-1]
    first, last = min(each.times[0] for each in engines), max(each.times[-1] for each in engines)
    weights = np.ones(size := int((last - first) / step_s) + 1)
    for level in _BURST_LEVELS:
        weights *= rng.gamma(1 / variance, variance, size).repeat(_BURST_LEVELS[-1] // level)[:size]
    moments, weights = first + step_s * np.arange(size + 1), weights + 1e-3
    # Pods are scraped at different moments, so together their counts place a burst more closely than one's.
    for _ in range(_SHARPENINGS):
        so_far, factors, watching = np.append(0, weights.cumsum()), np.zeros(size), np.zeros(size)
        for engine, own in zip(engines, counts, strict=True):
            expected = np.diff(np.interp(engine.times, moments, so_far)).clip(min=1e-9)
            ratios = own / expected * expected.sum() / max(1, own.sum())
            edges = np.searchsorted(moments[:-1] + step_s / 2, engine.times)
            factors[edges[0] : edges[-1]] += ratios.repeat(np.diff(edges)) * own.mean()
            watching[edges[0] : edges[-1]] += own.mean()
        weights = (weights * factors / watching.clip(min=1e-9)).clip(min=1e-6)
    return moments, np.append(0, weights.cumsum())


def _requests(
    engine: Engine, start_s: float, clock: tuple[Floats, Floats], rng: np.random.Generator
) -> pl.DataFrame:
    times, first_tokens = engine.times, engine.histograms[_TTFT]
    first = max(0, int(np.searchsorted(times, start_s, "right")) - 1)  # the first interval that counts
    ended_in, prompts = _draw(engine.histograms[_PROMPT], rng, whole=True)
    output_in, outputs = _draw(engine.histograms[_OUTPUT], rng, whole=True)
    # A scrape may come between the two observations of one request.
    outputs = _spread(outputs[output_in >= first], (ended_in >= first).sum(), 1).astype(float)
    prompts, ended_in = prompts[ended_in >= first], ended_in[ended_in >= first]
    # No real request was longer than the context, so a pair that is swaps outputs with one of the shortest.
    by_length = (lengths := prompts + outputs).argsort()
    count = min(len(lengths) // 2, int((lengths > engine.histograms[_PROMPT].top).sum()))
    too_long, shortest = by_length[::-1][:count], by_length[:count]
    outputs[too_long], outputs[shortest] = outputs[shortest], outputs[too_long]
    decoded = engine.counters.get("generated", first_tokens.totals) - first_tokens.totals
    tpot_s = _ratio(engine.counters.get("decoding_s"), decoded, times)
    ended_s = times[ended_in] + np.diff(times)[ended_in] * rng.random(len(ended_in))
    began_s = ended_s - np.nan_to_num(tpot_s[ended_in]) * (outputs - 1)

    began_in, ttft_s = _draw(first_tokens, rng, whole=False)
    moments, shares = clock
    low, high = (np.interp(times[began_in + side], moments, shares) for side in (0, 1))
    slots_s = np.sort(np.interp(low + (high - low) * rng.random(len(low)), shares, moments))
    # The first tokens of those that ended: with those in flight at the start, and not those at the end.
    since = max(0, int((began_in < first).sum() - engine.running[first]))
    slots = np.arange(len(slots_s))[since : max(since, len(slots_s) - int(engine.running[-1]))]
    if len(slots) < len(prompts) / 2:  # they were in flight since before the samples
        first_token_s, ttft_s = began_s, np.full(len(prompts), first_tokens.sums.sum() / max(1, len(slots_s)))
    else:
        chosen = _spread(slots, len(prompts), 0)[began_s.argsort().argsort()]
        first_token_s, ttft_s = slots_s[chosen] + 1e-3 * rng.random(len(chosen)), ttft_s[chosen]

    def at(moments: Floats, values: Floats) -> Floats:
        return np.take(values, np.searchsorted(times, moments) - 1, mode="clip")

    hit_rate = _ratio(engine.counters.get("hits"), engine.counters.get("queries", decoded), times)
    halfway_s = first_token_s + np.nan_to_num(at(first_token_s, tpot_s)) * outputs / 2
    columns = {
        "first_token_s": first_token_s,
        "prompt_tokens": prompts.astype(np.int64),
        "output_tokens": outputs.astype(np.int64),
        "cached_tokens": (at(first_token_s, hit_rate).clip(0, 1) * prompts).round(),
        "ttft_s": ttft_s,
        "duration_s": ttft_s + at(halfway_s, tpot_s) * (outputs - 1),
    }
    frame = pl.DataFrame(columns, nan_to_null=True)
    return frame.with_columns(kv_cache_tokens=pl.lit(engine.cache_tokens, pl.Int64))


def _spread(values: NDArray[np.generic], count: int, default: int) -> Ints:
    """`count` whole numbers, taken evenly from `values` in their order."""
    if not len(values):
        return np.full(count, default)
    return values[(2 * np.arange(count) + 1) * len(values) // (2 * count)].astype(np.int64)


def _ratio(part: Floats | None, whole: Floats | Ints, times: Floats) -> Floats:
    """For each interval, or from its neighbours where it has nothing to divide by. NaN if none has."""
    if part is None or not (known := whole > 0).any():
        return np.full(len(whole), np.nan)
    return np.interp(times[1:], times[1:][known], part[known] / whole[known])


def _fleet(engines: Sequence[Engine], requests: pl.DataFrame) -> dict[str, pl.Series]:
    """How many pods served the model at each request. The engines of a pod are its data-parallel ranks."""
    moments, pods = requests["first_token_s"].to_numpy(), dict[object, NDArray[np.bool_]]()
    for engine in engines:
        pod = frozenset((key, value) for key, value in engine.labels.items() if key != "engine")
        pods[pod] = engine.is_up(moments) | pods.get(pod, False)
    return {"replicas": pl.Series(np.sum([*pods.values()], axis=0).clip(min=1))}


def _draw(histogram: Histogram, rng: np.random.Generator, *, whole: bool) -> tuple[Ints, Floats]:
    """Each observation's interval, and a value in its bucket. Those of an interval add up to its sum."""
    from scipy.optimize import lsq_linear
    from scipy.special import expit, logit

    counts, sums, edges = histogram.counts, histogram.sums, histogram.edges
    lows, highs = np.append(0, edges) + whole, np.append(edges, 0.98 * histogram.top)
    widths = (highs - lows).clip(min=0)
    interval, bucket = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), counts.shape[1])
    if not len(interval):
        return interval, np.zeros(0)
    # How the sums move with the counts shows where in its bucket a value lies on average.
    weights = 1 / np.sqrt((counts * widths**2).sum(axis=1)).clip(min=1e-9) * (counts @ widths > 0)
    design = np.vstack([counts * widths * weights[:, None], np.eye(len(lows))])
    wanted = np.append((sums - counts @ lows) * weights, np.full(len(lows), 0.4))
    means = lsq_linear(design, wanted, bounds=(0.02, 0.98)).x[bucket]
    spread = 1 / np.minimum(means, 1 - means)  # so that neither end of a bucket gets a heap
    places = logit(rng.beta(means * spread, (1 - means) * spread).clip(1e-9, 1 - 1e-9))

    def by_interval(values: Floats) -> Floats:
        return np.bincount(interval, values, len(sums)).astype(float)

    shift = np.zeros(len(sums))
    for step in 20 / 2 ** np.arange(24):
        values = lows[bucket] + widths[bucket] * expit(places + shift[interval])
        shift += step * np.sign(sums - by_interval(values))
    is_open = (bucket == len(edges)).astype(float)  # the last bucket takes what the others cannot hold
    values += (
        is_open * ((sums - by_interval(values)).clip(min=0) / by_interval(is_open).clip(min=1))[interval]
    )
    if whole:
        values = np.diff(values.cumsum().round(), prepend=0).clip(min=1)
    return interval, values[np.lexsort((rng.random(len(values)), interval))]


def _diagnose(engines: Sequence[Engine], requests: pl.DataFrame, start_s: float, end_s: float) -> list[str]:
    scrape_s = float(np.median([each.scrape_s for each in engines]))
    found: list[str] = [diagnostics.REBUILT(scrape_s=round(scrape_s, 1))]
    longest_s = generated = 0.0
    for each in engines:
        counted, lengths_s = each.times[1:] > start_s, np.diff(each.times)
        gaps = counted & (lengths_s > _GAP_SCRAPES * scrape_s) & (each.histograms[_PROMPT].totals > 0)
        longest_s = max(longest_s, lengths_s[gaps].max(initial=0))
        generated += each.counters["generated"][counted].sum() if "generated" in each.counters else 0
    if longest_s > _LONG_GAP_S:
        day = np.datetime64(int(start_s), "s").astype("datetime64[D]")
        found.append(diagnostics.METRICS_GAP(minutes=longest_s / 60, day=str(day)))
    share = 1 - float(requests["output_tokens"].sum()) / generated if generated else 0
    if share > _UNCOUNTED_SHARE and end_s - start_s >= 3600:  # in less, those in flight make the difference
        found.append(diagnostics.METRICS_UNCOUNTED(share=share))
    return found

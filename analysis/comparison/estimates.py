"""The metrics that get a verdict, and the two estimates of a change in one. A position is one observation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

RATES = ("output_tok_s", "input_tok_s")  # the only ones of which more is better
COST = "usd_per_m_output"
LATENCIES = tuple(
    f"{name}_{statistic}_ms"
    for name in ("ttft", "tpot", "itl", "worst_gap", "e2e")
    for statistic in ("mean", "p50", "p95", "p99")
)
METRICS = (*RATES, COST, *LATENCIES)
AT_CAPACITY = "capacity"  # the `load` of a comparison between capacity searches


def deciding_metric(chosen: str | None, load: str, priced: bool) -> str:
    """The metric of the verdict. At recorded timing all configs have one throughput, so TTFT decides."""
    if chosen:
        return chosen
    if load == AT_CAPACITY:
        return COST if priced else RATES[0]
    return RATES[0] if load.startswith("concurrency") else "ttft_p95_ms"


ALPHA = 0.05
MOST_ROUNDS = 100
_POWER = 0.8


@dataclass(frozen=True)
class Change:
    """A config against the baseline, in percent. The interval is None where nothing measures the noise."""

    change_pct: float
    low_pct: float | None = None
    high_pct: float | None = None
    more_rounds: int | None = None  # to settle it, if it is unsettled and MOST_ROUNDS could


def _percent(log_ratio: float) -> float:
    return 100 * math.expm1(min(log_ratio, 50))


def drift_regression(
    configs: Sequence[str],
    values: Sequence[float],
    baseline: str,
    *,
    positions: Sequence[int] | None = None,
    machines: Sequence[str | None] | None = None,
    comparisons: int = 1,
    drift: bool = True,
    resolution: float = 0.0,
) -> dict[str, Change]:
    """Regress log(value) on config and position, and give each config's change from `baseline`.

    Each machine after the first gets a level of its own. The intervals hold together at 95% over
    `comparisons` of them (Bonferroni), and are widened by `resolution`, the log of the ratio within which a
    search knows its values. A term that cannot be told from the configs is left out, with the interval.
    """
    others = [name for name in dict.fromkeys(configs) if name != baseline]
    design = np.array([[1.0, *(config == name for name in others)] for config in configs])
    rounds = min(configs.count(name) for name in (baseline, *others))
    terms = [[m == machine for m in machines or ()] for machine in list(dict.fromkeys(machines or ()))[1:]]
    has_interval = rounds >= 2
    for term in [*terms, *([positions or range(len(configs))] if drift else [])] if has_interval else ():
        wider = np.column_stack([design, term])
        if np.linalg.matrix_rank(wider) == wider.shape[1]:
            design = wider
        else:
            has_interval = False
    logs = np.log(values)
    inverse = np.linalg.inv(design.T @ design)
    fitted = inverse @ design.T @ logs
    freedom = len(logs) - design.shape[1]
    if not has_interval or freedom < 1:
        return {name: Change(_percent(fitted[i])) for i, name in enumerate(others, 1)}
    noise = math.sqrt(np.sum((logs - design @ fitted) ** 2) / freedom)
    level = 1 - ALPHA / comparisons / 2
    changes = {}
    for i, name in enumerate(others, 1):
        effect = float(fitted[i])
        # The last term keeps rounding from making a winner of equal values.
        margin = float(stdtrit(freedom, level)) * noise * math.sqrt(inverse[i, i]) + resolution + 1e-12
        more = None
        if abs(effect) <= margin:
            more = _more_rounds(abs(effect) - resolution, noise, rounds, len(others) + 1, level)
        changes[name] = Change(_percent(effect), _percent(effect - margin), _percent(effect + margin), more)
    return changes


def _more_rounds(effect: float, noise: float, done: int, configs: int, level: float) -> int | None:
    """The further rounds that would show a change of this size four times in five, at this noise."""
    rounds = np.arange(done + 1, max(MOST_ROUNDS, done) + 1)
    freedom = rounds * configs - configs - 1
    detectable = (stdtrit(freedom, level) + stdtrit(freedom, _POWER)) * noise * np.sqrt(2 / rounds)
    enough = rounds[detectable < effect]
    return int(enough[0]) - done if len(enough) else None


def phase_contrast(values: Sequence[float], *, comparisons: int = 1, resolution: float = 0.0) -> Change:
    """The change over positions B C B C B C: C1 against its two neighbours, and B3 against its two."""
    b1, c1, b2, c2, b3, c3 = values
    first, second = 100 * (c1 / ((b1 + b2) / 2) - 1), 100 * ((c2 + c3) / 2 / b3 - 1)
    change = (first + second) / 2
    margin = float(stdtrit(1, 1 - ALPHA / comparisons / 2)) * abs(first - second) / 2
    margin += (100 + change) * resolution + 1e-10
    return Change(change, change - margin, change + margin)

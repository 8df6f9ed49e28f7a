"""Plain traffic of stated lengths, for when there is no log."""

import math
import re

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.prefixes import BLOCK

PRESETS = {"chat": "1k/1k", "reasoning": "1k/8k", "summarization": "8k/1k"}
MAX_REQUESTS = 20_000_000  # a synthetic trace is built in memory
MAX_TOKENS = 100_000_000
MAX_DURATION_S = 10 * 366 * 86400
DEFAULT_GAMMA_CV = 2.0
_SHAPE = re.compile(r"(\d{1,9}(?:\.\d+(?=k))?)(k?)/(\d{1,9}(?:\.\d+(?=k))?)(k?)")


def parse_shape(text: str) -> tuple[int, int]:
    """Prompt and output tokens of `1000/256`, `8k/1k` or a preset."""
    plain = text.replace(" ", "").lower()
    if match := _SHAPE.fullmatch(PRESETS.get(plain, plain)):
        prompt, output = (round(float(match[i]) * (1000 if match[i + 1] else 1)) for i in (1, 3))
        if 0 < prompt <= MAX_TOKENS and 0 < output <= MAX_TOKENS:
            return prompt, output
    raise InputError(
        f"{text!r} is not a shape. Write PROMPT/OUTPUT in tokens from 1 to {MAX_TOKENS:,}, such as 1000/256, "
        f"or one of {', '.join(PRESETS)}."
    )


def check_size(requests: float) -> None:
    """Refuse a synthetic trace that is empty or too large to build."""
    if not 1 <= requests <= MAX_REQUESTS:
        raise InputError(
            f"That makes {requests:,.0f} requests, and a synthetic trace has 1 to {MAX_REQUESTS:,}. "
            "Change the requests, the duration or the rate."
        )


def check_positive(**values: float | None) -> None:
    """Refuse an option that is given and is not a finite number above zero."""
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} must be a number above 0, not {value}.")


def extent(
    requests: int | None, duration_s: float | None, rate: float | None, growth: float, *, default: int
) -> tuple[int, float | None]:
    """The count and the rate, from any two of count, duration and rate. `growth` multiplies the rate."""
    check_positive(requests=requests, duration=duration_s, rate=rate, growth=growth)
    if requests and duration_s:
        if rate or growth != 1:
            raise InputError(
                "The requests and the duration already fix the rate: leave out one of the three."
            )
        rate = requests / duration_s
    elif rate:
        rate *= growth
    elif duration_s or growth != 1:
        raise InputError("This traffic has no rate of its own. Give one with --rate, in requests a second.")
    count = requests or (rate * duration_s if rate and duration_s else default)
    check_size(count)
    if rate is not None and not 0 < count / rate <= MAX_DURATION_S:
        raise InputError("That trace would last over ten years. Raise the rate, or ask for less.")
    return round(count), rate


def shape_trace(
    shape: str,
    requests: int,
    *,
    spread: float = 0.0,
    rate: float | None = None,
    arrivals: str = "poisson",
    seed: int = 0,
) -> Trace:
    """Requests of one shape, or of several joined by commas in equal shares.

    Lengths are uniform within ± `spread` of the shape. `arrivals` is `poisson`, `constant` or `gamma:CV`,
    at `rate` requests a second. With no rate the trace has no times, and runs as a closed loop.
    """
    check_size(requests)
    check_positive(rate=rate)
    if not 0 <= spread < 1:
        raise InputError(f"spread is a share of each length, from 0 to below 1, not {spread}.")
    shapes = np.array([parse_shape(part) for part in shape.split(",")])
    rng = np.random.default_rng(seed)
    lengths = shapes[rng.permutation(requests) % len(shapes)] * rng.uniform(
        1 - spread, 1 + spread, (requests, 2)
    )
    prompts, outputs = np.maximum(1, np.rint(lengths)).astype(np.int32).T
    frame = pl.DataFrame({"prompt_tokens": prompts, "output_tokens": outputs})
    gaps = _gaps(arrivals, requests, rng)
    if rate is not None:
        frame = frame.with_columns(arrival_s=np.cumsum(gaps) / rate)
    return Trace.from_frame(shape, frame.with_columns(hash_ids=pl.lit([], pl.List(pl.Int64))), BLOCK)


def _gaps(arrivals: str, count: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Gaps with a mean of one."""
    if arrivals == "constant":
        return np.ones(count)
    if arrivals == "poisson":
        return rng.exponential(size=count)
    match = re.fullmatch(r"gamma(?::(\d{1,3}(?:\.\d{1,6})?))?", arrivals)
    if not match or not (cv := float(match[1] or DEFAULT_GAMMA_CV)):
        raise InputError(f"arrivals is poisson, constant or gamma:CV (such as gamma:2), not {arrivals!r}.")
    return rng.gamma(cv**-2, cv**2, count)

"""vLLM's metrics in Prometheus. Each day that a trace has not read is a source of rebuilt requests.

Raw samples are fetched an hour at a time. So neither the limit of 11,000 points on a range query applies, nor
the extrapolation by which increase() would blur the counts.
"""

import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.options import ReadOptions
from tracefit.replay.traces.rebuilding import METRICS, Engine, Floats, rebuild
from tracefit.replay.traces.remote import Unavailable, public_name, remotely
from tracefit.replay.traces.sources import Source

if TYPE_CHECKING:
    import httpx

SCHEMES = ("prometheus+http://", "prometheus+https://")
TOKEN_VARIABLE = "PROMETHEUS_TOKEN"
_FIRST_PERIOD = timedelta(days=7)
_SETTLING = timedelta(minutes=1)  # the latest scrapes may still be on their way
_HOUR_S, _TIMEOUT_S = 3600, 120
_MATCHER = r"""\s*[a-zA-Z_]\w*\s*(=|!=|=~|!~)\s*("([^"\\\n]|\\.)*"|'([^'\\\n]|\\.)*')\s*"""
_COVERED = re.compile(r" \((\S+) to (\S+)\)$")

_Labels = tuple[tuple[str, str], ...]
_Period = tuple[datetime, datetime]


class _Series(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, float]]


class _Data(msgspec.Struct):
    result: list[_Series]


class _Reply(msgspec.Struct):
    data: _Data
    warnings: list[str] = []


def days(url: str, options: ReadOptions, read_before: Iterable[str], now: datetime) -> list[Source]:
    """The period, without what the sources named in `read_before` cover. By default it goes on from those."""
    name, selector = public_name(url), (options.selector or "").strip().removeprefix("{").removesuffix("}")
    if selector and not re.fullmatch(f"{_MATCHER}(,{_MATCHER})*", selector):
        raise InputError("""--selector takes label matchers, such as 'namespace="prod",pod=~"chat-.*"'.""")
    covered = _covered(name, read_before)
    since, until = options.period
    until = min(until or now, datetime.now(UTC) - _SETTLING * (until is None))
    since = since or (covered[-1][1] if covered else until - _FIRST_PERIOD)
    if not covered and since >= until:
        raise InputError("Prometheus has no settled samples of that period yet. Give an earlier --since.")
    sources = []
    for period in _uncovered_days(since.replace(microsecond=0), until.replace(microsecond=0), covered):
        found: list[str] = []
        fetch = partial(_fetch, url, selector, period, found)
        dates = " to ".join(f"{moment:%Y-%m-%dT%H:%M:%SZ}" for moment in period)
        sources.append(Source(f"{name} ({dates})", fetch, dates, table=name, warnings=found, is_period=True))
    return sources


def read_twice(ours: Sequence[str], theirs: Sequence[str]) -> list[tuple[int, int]]:
    """The periods, in microseconds, that these two lists of sources both cover from the same Prometheus."""
    found = []
    for name in {_COVERED.sub("", each) for each in theirs if each.startswith(SCHEMES)}:
        periods = _covered(name, theirs)
        for one, other in itertools.product(_covered(name, ours), periods):
            first, last = max(one[0], other[0]), min(one[1], other[1])
            if first < last:
                # Requests that ended in their first period may have arrived before it.
                early_s = _HOUR_S if first == periods[0][0] else 0
                found.append((int(first.timestamp() - early_s) * 10**6, int(last.timestamp()) * 10**6))
    return found


def _covered(name: str, sources: Iterable[str]) -> list[_Period]:
    matches = (_COVERED.search(each) for each in sources if each.startswith(f"{name} ("))
    return sorted((datetime.fromisoformat(m[1]), datetime.fromisoformat(m[2])) for m in matches if m)


def _uncovered_days(since: datetime, until: datetime, covered: list[_Period]) -> Iterator[_Period]:
    for first, last in (*covered, (until, until)):
        while since < min(first, until):
            midnight = since.replace(hour=0, minute=0, second=0) + timedelta(days=1)
            yield since, (since := min(first, until, midnight))
        since = max(since, last)


def _fetch(url: str, selector: str, period: _Period, warnings: list[str], path: Path) -> None:
    import httpx  # it takes 0.1 s, and every ingest loads this file

    start_s, end_s = (int(moment.timestamp()) for moment in period)
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[ -~]*", token):
        raise InputError(f"${TOKEN_VARIABLE} has a character that no header can hold. Set the token alone.")
    samples: dict[_Labels, dict[tuple[str, float | None], list[Floats]]] = defaultdict(
        lambda: defaultdict(list)
    )
    cache_configs: dict[_Labels, dict[str, str]] = {}
    with httpx.Client(
        timeout=_TIMEOUT_S, headers={"Authorization": f"Bearer {token}"} if token else {}
    ) as web:
        # The hour before has the counters' values at the start.
        for hour_s in range(start_s - _HOUR_S, end_s, _HOUR_S):
            until_s = min(hour_s + _HOUR_S, end_s)
            # OpenTelemetry's collector may write the colon as an underscore.
            names = f'__name__=~"vllm[:_]({"|".join(METRICS)}|cache_config_info)"'
            query = f"{{{names},{selector}}}[{until_s - hour_s}s]"
            for series in remotely(url, partial(_ask, web, url, query, until_s)):
                metric, edge = series.metric.pop("__name__")[5:], series.metric.pop("le", None)
                labels = tuple(sorted(series.metric.items()))
                if metric == "cache_config_info":
                    cache_configs[labels] = series.metric | {"at": str(series.values[-1][0])}
                else:
                    samples[labels][metric, (edge and float(edge)) or None].append(np.array(series.values))
    engines = [
        Engine.of(dict(labels), {key: np.concatenate(each) for key, each in own.items()}, cache)
        for labels, own in samples.items()
        for cache in [_cache_tokens(dict(labels), cache_configs.values())]
    ]
    requests, found = rebuild([each for each in engines if each], start_s, end_s)
    warnings += found
    if requests is None:
        path.touch()
    else:
        requests.write_parquet(path)


def _ask(web: "httpx.Client", url: str, query: str, at_s: int) -> list[_Series]:
    import httpx

    address = httpx.URL(url.removeprefix("prometheus+"))
    address = address.copy_with(path=f"{address.path.rstrip('/')}/api/v1/query")
    reply = web.get(address.copy_merge_params({"query": query, "time": at_s}))
    if reply.status_code in (400, 422):
        cause = reply.json().get("error") if "json" in reply.headers.get("content-type", "") else "no reason"
        raise Unavailable(
            f"{public_name(url)} refused the query ({cause}). Check --selector, or choose fewer pods."
        )
    reply.raise_for_status()
    answer = msgspec.json.decode(reply.content, type=_Reply, strict=False)
    if answer.warnings:  # such as that one of its stores did not answer
        raise ConnectionError(f"the answer may lack samples: {answer.warnings[0]}")
    return answer.data.result


def _cache_tokens(labels: dict[str, str], configs: Iterable[dict[str, str]]) -> int | None:
    """The size of an engine's KV cache, which is in the labels of a series that also has the engine's own."""
    own = (each for each in configs if all(each.get(key, value) == value for key, value in labels.items()))
    config = max(own, key=lambda each: float(each["at"]), default={})
    for names in (("kv_cache_size_tokens",), ("num_gpu_blocks", "block_size")):
        if all(config.get(name, "").isdecimal() for name in names):
            return math.prod(int(config[name]) for name in names)
    return None

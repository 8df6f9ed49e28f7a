"""Tasks that can safely be repeated. A measurement is never one of them."""

from collections.abc import Callable
from typing import Any, TypeVar

from prefect import task
from prefect.cache_policies import NO_CACHE

from tracefit.replay.errors import InputError

T = TypeVar("T")

DELAYS_S: list[float] = [5, 30, 120]


def _may_pass(_task: Any, _run: Any, state: Any) -> bool:
    return not isinstance(state.data, InputError)


def retried(name: str, work: Callable[[], T]) -> T:
    """Do `work` as a task that is tried again unless the input is at fault. It has no parameters to store."""
    repeatable = task(
        name=name,
        cache_policy=NO_CACHE,
        retries=len(DELAYS_S),
        retry_delay_seconds=DELAYS_S,
        retry_condition_fn=_may_pass,
    )
    return repeatable(lambda: work())()

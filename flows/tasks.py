"""How tracefit's tasks meet failure: what is transient is retried, and paid work is not cut short."""

from contextlib import AbstractContextManager
from typing import Any, TypeVar

from prefect import Task
from prefect._internal.concurrency.cancellation import shield

from tracefit.replay.core.errors import InputError

T = TypeVar("T", bound=Task[..., Any])

DELAYS_S: list[float] = [5, 30, 120]


def _may_pass(_task: Any, _run: Any, state: Any) -> bool:
    return not isinstance(state.data, InputError)


def retrying(task: T) -> T:
    """The task, tried again unless its input is at fault. A measurement never is: it would be another."""
    again: Any = task.with_options(
        retries=len(DELAYS_S), retry_delay_seconds=DELAYS_S, retry_condition_fn=_may_pass
    )
    return again  # type: ignore[no-any-return]


def paid_work() -> AbstractContextManager[None]:
    """Prefect ends a run that loses its deployment's concurrency lease. Within this block, that waits.

    A user's cancellation comes as a signal, and still stops it at once.
    """
    return shield()

"""Keeping to `[budget] max_usd`, on a rented machine or on any other that has a price."""

import math

from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.core.prices import seconds_bought, usd
from tracefit.replay.rental import leases

_TEAR_DOWN_S = 30  # stopping the jobs and deleting the machine is paid for too


class BudgetReached(RunError):
    """The run must stop. What it has finished is kept."""


def over_budget(planned_usd: float, spent_usd: float, max_usd: float) -> InputError:
    """The refusal of a plan, before anything is started."""
    spent = f", on top of ${spent_usd:.2f} that earlier attempts spent" if spent_usd else ""
    return InputError(
        f"The plan is likely to cost ${planned_usd:.2f}{spent}, and max_usd is {max_usd:g}, so it was not "
        "started. Raise max_usd under [budget], or choose fewer rounds or a shorter window."
    )


class Allowance:
    """A meter that runs from now on. `deadline` is a Unix time that ends it whatever has been spent."""

    def __init__(self, max_usd: float, spent_usd: float, deadline: float = math.inf) -> None:
        self.price_per_hour = 0.0  # for the time since the meter started, or since `switch`
        self._max_usd, self._spent_usd, self._deadline, self._since = (
            max_usd,
            spent_usd,
            deadline,
            leases.now(),
        )

    def switch(self, price_per_hour: float) -> None:
        """Pay another price from now on."""
        now = leases.now()
        self._spent_usd += usd(self.price_per_hour, now - self._since)
        self.price_per_hour, self._since = price_per_hour, now

    def check(self) -> None:
        """Raise in time for everything to be stopped within the budget."""
        left_s = seconds_bought(self._max_usd - self._spent_usd, self.price_per_hour)
        allowed_s = min(left_s, self._deadline - self._since)
        if leases.now() - self._since >= allowed_s - min(_TEAR_DOWN_S, allowed_s / 4):
            raise BudgetReached(
                f"The budget of ${self._max_usd:.2f} is used up, so the run stopped. Finished positions are "
                "kept: raise max_usd under [budget], and go on with --resume."
            )

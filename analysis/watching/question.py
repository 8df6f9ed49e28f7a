"""What `watch` is asked: a plan's question, about one day."""

from typing import Self

from pydantic import Field, model_validator

from tracefit.analysis.jobs.job import Request
from tracefit.analysis.planning.question import Question

HORIZON_DAYS = 30


class WatchRequest(Question, Request):
    horizon_days: int = Field(HORIZON_DAYS, ge=0, le=365)
    """Alert when today's fleet is projected to miss the SLO within this many days."""

    @model_validator(mode="after")
    def _takes_the_day_as_it_was(self) -> Self:
        chosen = self.selection
        changed = chosen.since, chosen.window, chosen.limit, chosen.fraction, self.users != 1, self.speed != 1
        if any(changed):
            raise ValueError(
                "watch judges one whole day as it was logged. Drop since, window, limit, fraction, growth "
                "and speed; until sets the end of the day"
            )
        return self

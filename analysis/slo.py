"""The latency promise that runs are judged by."""

from typing import Self

from pydantic import Field, model_validator

from tracefit.replay.workload.options import Options


class Slo(Options):
    """A request meets the SLO if it succeeds within every limit that is set."""

    ttft_ms: float | None = Field(None, gt=0, le=1e9)
    """The longest time from arrival to the first token."""
    tpot_ms: float | None = Field(None, gt=0, le=1e9)
    """The longest mean time between a reply's tokens. A one-token reply is not judged on it."""
    attainment: float = Field(0.95, gt=0, le=1)
    """The share of all requests, failed ones included, that must meet the limits."""

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if self.ttft_ms is None and self.tpot_ms is None:
            raise ValueError("an SLO needs ttft_ms, tpot_ms or both")
        return self

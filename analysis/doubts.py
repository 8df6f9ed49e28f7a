"""Moved to `metrics.validity`."""

from tracefit.analysis.metrics.validity import DRAIN_SHARE

__all__ = ["DRAIN_SHARE"]

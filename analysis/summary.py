"""Moved to `metrics.summary`."""

from tracefit.analysis.metrics.summary import Summary, backlog_grows, summarize

__all__ = ["Summary", "backlog_grows", "summarize"]

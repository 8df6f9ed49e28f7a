"""Moved to `analysis.fitting`."""

from tracefit.analysis.fitting import fit_trace

__all__ = ["fit_trace"]

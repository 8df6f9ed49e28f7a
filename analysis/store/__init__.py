"""The store: immutable Parquet parts under a DuckDB file of views. docs/store.md describes the format."""

from tracefit.analysis.store.opening import open_store
from tracefit.analysis.store.store import Store

__all__ = ["Store", "open_store"]

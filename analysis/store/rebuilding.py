"""A stored run's flags and requests, as the simulator needs them to run it again."""

import json
from collections.abc import Mapping
from typing import Any

import polars as pl

from tracefit.analysis.store import Store
from tracefit.analysis.store.loading import load_trace
from tracefit.replay.deployment.flags import flag
from tracefit.replay.simulator.flags import MODELLED
from tracefit.replay.workload.offered import offered

_DRAFTING = ("method", "model", "num_speculative_tokens")
_NOT_THE_SERVERS = ("step_ms", "token_ms", "revision", "dtype")


def stored_runs(store: Store, condition: str, params: list[str]) -> pl.DataFrame:
    """Rows of `runs`, with all that the two functions below read."""
    rates = "(SELECT run_id, acceptance_rate FROM parts.run_ends)"
    return store.query(
        f"SELECT * FROM runs LEFT JOIN {rates} USING (run_id) WHERE {condition} ORDER BY run_id", params
    )


def server_flags(run: Mapping[str, Any]) -> dict[str, Any]:
    """What the run asked for, under what was read back from its server."""
    requested, effective = (json.loads(run[key] or "{}") for key in ("requested_config", "effective_config"))
    # What the server reported goes through the table too, so that a run is never taken for a plainer one.
    flags = requested | {
        name: value
        for name, value in effective.items()
        if value is not None and (name in MODELLED or flag(name).effect == "not_simulated")
    }
    flags |= {"replicas": run["replicas"]}
    if isinstance(drafting := flags.get("speculative_config"), dict):  # a server fills in dozens of keys
        flags["speculative_config"] = {key: drafting[key] for key in _DRAFTING if drafting.get(key)}
        flags["acceptance_rate"] = run["acceptance_rate"]
    flags = {key: value for key, value in flags.items() if key not in _NOT_THE_SERVERS}
    return flags | {"vllm_version": run["engine_version"], "max_model_len": run["max_model_len"] or "auto"}


def with_trace(
    store: Store, run: Mapping[str, Any], rows: pl.DataFrame, *columns: str
) -> tuple[pl.DataFrame, int | None]:
    """The run's `rows` with these columns of its trace, if it ran stored requests; and the hashes' size."""
    if not run["trace_version"]:
        return rows, None
    trace = offered(load_trace(store, run["trace"], run["trace_version"]))
    logged = trace.requests.select("request_id", *columns)
    return rows.join(logged, "request_id", "left", maintain_order="left"), trace.hash_block_size

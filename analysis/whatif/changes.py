"""The changes to a deployment that `cache` and `explain` both try."""

from typing import get_args

from tracefit.analysis.jobs.requests import OFFLOAD_GIB
from tracefit.replay.simulator.flags import Routing
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.validation import why_no_offload

Change = dict[str, str | float | bool]  # flags and their new values


def more_cache(fleet: Fleet, offload_gib: float = OFFLOAD_GIB) -> dict[str, Change]:
    """By name, the changes that give it more cache than it has. `offload_gib` is host memory for each GPU."""
    changes: dict[str, Change] = {}
    if not fleet.replica.scheduler.enable_prefix_caching:
        changes["prefix caching"] = {"enable_prefix_caching": True}
    if fleet.replica.kv_value_bytes > 1:
        changes["fp8 KV cache"] = {"kv_cache_dtype": "fp8"}
    size_gib = offload_gib * fleet.replica.parallel.tensor * fleet.replica.parallel.pipeline
    if size_gib > (fleet.replica.flags.kv_offloading_size or 0):
        changes["CPU offload"] = {"kv_offloading_size": size_gib}
    return changes


def other_routers(fleet: Fleet) -> dict[str, Change]:
    return {f"{name} router": {"routing": name} for name in get_args(Routing) if name != fleet.routing}


def why_not(changed: Fleet) -> str | None:
    """Why a changed deployment would not start, or cannot be simulated."""
    return changed.refusal() or (
        why_no_offload(changed.replica) if changed.replica.flags.kv_offloading_size else None
    )

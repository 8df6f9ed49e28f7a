"""The one list of changes to a fleet that `cache` and `explain` try."""

from typing import get_args

from tracefit.analysis.jobs.requests import RemedyOptions
from tracefit.replay.simulator.flags import Routing
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.validation import why_no_offload

Change = dict[str, str | float | bool]  # flags and their new values


def other_limits(fleet: Fleet) -> list[list[Change]]:
    """For each of the scheduler's and the memory's limits, the values to try, the smallest step first."""
    replica = fleet.replica
    config, fixed = replica.scheduler, replica.flags.num_gpu_blocks_override
    seqs, budget = config.max_num_seqs, config.max_num_batched_tokens
    room = replica.with_flags(num_gpu_blocks_override=None).scheduler.num_gpu_blocks if replica.gpu else 0
    values: dict[str, list[float]] = {
        "max_num_seqs": [
            *(seqs << n for n in range(1, 8) if seqs << n <= 2048),
            *(seqs >> n for n in (1, 2, 3)),
        ],
        "max_num_batched_tokens": [2 * budget, 4 * budget, *(budget >> n for n in (1, 2, 3, 4))],
        "long_prefill_token_threshold": [] if config.long_prefill_token_threshold else [budget // 4],
        "num_gpu_blocks_override": [room] if fixed and room > fixed else [],
        "gpu_memory_utilization": [0.95] if replica.setting("gpu_memory_utilization") < 0.95 else [],
    }
    return [[{name: value} for value in tried if value] for name, tried in values.items()]


def more_cache(fleet: Fleet, options: RemedyOptions) -> dict[str, Change]:
    """By name, the changes that give it more cache than it has."""
    changes: dict[str, Change] = {}
    if not fleet.replica.scheduler.enable_prefix_caching:
        changes["prefix caching"] = {"enable_prefix_caching": True}
    if options.lower_precision and fleet.replica.kv_value_bytes > 1:
        changes["fp8 KV cache"] = {"kv_cache_dtype": "fp8"}
    offload_gib = options.offload_gib or (fleet.replica.gpu.offload_gib if fleet.replica.gpu else 0)
    size_gib = offload_gib * fleet.replica.parallel.tensor * fleet.replica.parallel.pipeline
    if size_gib > fleet.replica.offload_gib:
        changes["CPU offload"] = {"kv_offloading_size": size_gib}
    return changes


def other_routers(fleet: Fleet) -> dict[str, Change]:
    return {
        f"{name} router": {"routing": name}
        for name in get_args(Routing)
        if name not in (fleet.routing, "random")
    }


def why_not(changed: Fleet) -> str | None:
    """Why a changed deployment would not start, or cannot be simulated."""
    return changed.refusal() or (why_no_offload(changed.replica) if changed.replica.offload_gib else None)

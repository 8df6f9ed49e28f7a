"""Every reason not to act on a comparison. Each says what was seen and what to do about it."""

import json
from collections.abc import Collection, Iterator
from typing import Any

import polars as pl

from tracefit.analysis.comparison.metrics import AT_CAPACITY, LATENCIES
from tracefit.replay.live import OTHER_TRAFFIC

HARDWARE = {"gpu", "gpu_count", "host"}
_CACHE_SIZE_FLAGS = {
    "gpu_memory_utilization",
    "num_gpu_blocks_override",
    "kv_cache_memory_bytes",
    "watermark",
}
_FULL_CACHE = 0.9
# A column of `runs`, and the keys of a config that change it on purpose.
_IDENTITY = {
    "model": {"model", "engine", "url"},
    "model_revision": {"model", "revision", "engine"},
    "engine_version": {"engine", "command", "image", "url", "vllm_version"},
    "gpu": HARDWARE | {"url"},
    "gpu_uuid": HARDWARE | {"url"},
}


def voiding_reasons(runs: pl.DataFrame, varied: Collection[str], unforced: Collection[str]) -> Iterator[str]:
    """What makes the difference between two configs' runs meaningless."""
    for column, on_purpose in _IDENTITY.items():
        groups = ["config"] if on_purpose & set(varied) else []
        groups += ["machine"] if column == "gpu_uuid" else []  # a resume on another machine is accounted for
        for part in runs.partition_by(groups) if groups else [runs]:
            if len(seen := part[column].drop_nulls().unique(maintain_order=True)) > 1:
                yield (
                    f"The verdict is void: {column} changed between positions ({' to '.join(seen)}). Pin it "
                    "and run again."
                )
    for (config,), part in runs.group_by("config", maintain_order=True):
        if changed := _differing(part["effective_config"]).keys() - {
            "num_gpu_blocks"
        }:  # measured at each start
            yield f"The verdict is void: {', '.join(sorted(changed))} changed between positions of {config}."
    if wrong := sorted(set(unforced) & set(runs["run_id"])):
        configs = ", ".join(runs.filter(pl.col("run_id").is_in(wrong))["config"].unique(maintain_order=True))
        yield (
            f"The verdict is void: the server of {configs} cannot force the length, or shortened replies. "
            "Check its `force` setting and its context size."
        )


def reasons(runs: pl.DataFrame, varied: Collection[str], load: str) -> Iterator[str]:
    """What casts doubt on every metric of a baseline's and a config's runs."""
    for source in set(runs["source"]) - {"measured"}:
        yield f"The figures are {source}, not measured. Confirm them on a real server."
    if (
        runs["config"].value_counts()["count"].min() == runs["block"].max()
        and "simulated" not in runs["source"]
    ):
        yield "One round cannot tell a change from noise. Set rounds to 3."
    if load != AT_CAPACITY and (failed := runs["failed"].sum()):
        yield f"{failed:,} requests failed, so the configs did not do the same work. See the `requests` view."
    if runs.group_by("block").agg(pl.col("workload_digest").n_unique())["workload_digest"].max() != 1:
        yield "Unequal work: the configs got different requests. Give them one max_model_len."
    if flags := sorted(set(runs["unverified"].explode().drop_nulls())):
        yield (
            f"Unverified config: the server does not report {', '.join(flags)}. For vLLM, set "
            "VLLM_SERVER_DEV_MODE=1."
        )
    if runs["client_late"].any():
        yield "The client fell behind. Give it a core of its own, or raise `processes` under [protocol]."
    if runs["warnings"].explode().str.starts_with(OTHER_TRAFFIC).any():
        yield "The server had other traffic. Measure on an idle one."
    if HARDWARE & set(varied) or "url" in varied:
        yield (
            "The configs ran on different machines, so the comparison is not drift-controlled: its "
            "interval covers each machine's own noise only."
        )
    elif runs["machine"].n_unique() > 1:
        yield (
            "The positions ran on different machines. The regression gives each its own level, which "
            "assumes that both configs feel it alike."
        )
    yield from runs["note"].drop_nulls().unique(maintain_order=True)
    yield from _unexercised(runs)


def metric_reasons(runs: pl.DataFrame, load: str, metric: str) -> Iterator[str]:
    """What casts doubt on one metric."""
    if load.startswith("speed"):
        if metric in LATENCIES and runs["overloaded"].any():
            yield "A run was overloaded, so its latency only reflects its length. Lower the speed."
        if metric not in LATENCIES and not runs["overloaded"].all():
            yield (
                "With recorded timing below saturation, every config serves the same tokens in the "
                "same time. "
                "Compare latency, or set capacity = true under [protocol]."
            )
    elif load == AT_CAPACITY and metric in LATENCIES:
        yield "Each config ran at its own capacity, so their latencies are at different loads."


def _differing(configs: pl.Series) -> dict[str, list[Any]]:
    """Each key whose value is not the same in all of these JSON objects, with its values."""
    objects = [json.loads(text) for text in configs.unique(maintain_order=True)]
    values = {key: [each.get(key) for each in objects] for each in objects for key in each}
    return {key: seen for key, seen in values.items() if any(value != seen[0] for value in seen)}


def _unexercised(runs: pl.DataFrame) -> Iterator[str]:
    asked, effective = _differing(runs["requested_config"]), _differing(runs["effective_config"])
    reported = json.loads(runs["effective_config"][0])
    if asked and asked.keys() <= reported.keys() and not asked.keys() & effective.keys():
        yield (
            f"The server reported the same {', '.join(asked)} for both configs. Check that it really "
            "switches."
        )
        return
    idle = [_why_idle(flag, effective.get(flag, values), runs) for flag, values in asked.items()]
    if idle and all(idle):
        yield f"The load is too low to exercise {', '.join(asked)}: {'; '.join(map(str, idle))}."


def _why_idle(flag: str, values: list[Any], runs: pl.DataFrame) -> str | None:
    """Why the load never reached the lower of a flag's values; None if it did, or if we cannot tell."""
    lowest = min((value for value in values if isinstance(value, int | float)), default=0)
    peak = runs.select(
        "peak_in_flight", "peak_prefill_tokens", "peak_kv_usage", "preemptions", "prefix_hit_rate"
    )
    in_flight, prefill, kv_usage, preemptions, hits = peak.max().row(0)
    if flag == "max_num_seqs" and in_flight and in_flight <= lowest:
        return f"at most {in_flight} requests were in flight, so raise the load above {lowest}"
    if flag == "max_num_batched_tokens" and in_flight and prefill + in_flight <= lowest:
        return (
            f"no step could have had over {prefill + in_flight:,} tokens, so raise the load or use "
            "longer prompts"
        )
    if flag in _CACHE_SIZE_FLAGS and kv_usage is not None and kv_usage < _FULL_CACHE and not preemptions:
        return f"the KV cache was at most {kv_usage:.0%} full, so raise the load"
    if flag == "enable_prefix_caching" and hits is not None and hits < 0.01:
        return "under 1% of prompt tokens were cached, so use a trace with shared prefixes, or prefix_reuse"
    return None

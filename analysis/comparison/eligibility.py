"""Finding the reasons not to act on a comparison. `diagnostics.py` has their words."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import polars as pl

from tracefit.analysis.comparison import diagnostics
from tracefit.analysis.comparison.metrics import AT_CAPACITY, LATENCIES
from tracefit.analysis.metrics.definitions import cache_full
from tracefit.replay.core.diagnostic import Diagnostic

HARDWARE = {"gpu", "gpu_count", "host"}
_CACHE_SIZE_FLAGS = {
    "gpu_memory_utilization",
    "num_gpu_blocks_override",
    "kv_cache_memory_bytes",
    "watermark",
}
# A column of `runs`, and the keys of a config that change it on purpose.
_IDENTITY = {
    "model": {"model", "engine", "url"},
    "model_revision": {"model", "revision", "engine"},
    "engine_version": {"engine", "command", "image", "url", "vllm_version"},
    "gpu": HARDWARE | {"url"},
    "gpu_uuid": HARDWARE | {"url"},
}


def voiding_reasons(
    runs: pl.DataFrame, varied: Collection[str], unforced: Collection[str]
) -> Iterator[Diagnostic]:
    """What makes the difference between two configs' runs meaningless."""
    for column, on_purpose in _IDENTITY.items():
        groups = ["config"] if on_purpose & set(varied) else []
        groups += ["machine"] if column == "gpu_uuid" else []  # a resume on another machine is accounted for
        for part in runs.partition_by(groups) if groups else [runs]:
            if len(seen := part[column].drop_nulls().unique(maintain_order=True)) > 1:
                yield diagnostics.IDENTITY_CHANGED(column=column, seen=" to ".join(seen))
    for (config,), part in runs.group_by("config", maintain_order=True):
        # The number of blocks is measured at each start.
        if changed := _differing(part["effective_config"]).keys() - {"num_gpu_blocks"}:
            yield diagnostics.CONFIG_CHANGED(flags=", ".join(sorted(changed)), config=config)
    if wrong := sorted(set(unforced) & set(runs["run_id"])):
        configs = runs.filter(pl.col("run_id").is_in(wrong))["config"].unique(maintain_order=True)
        yield diagnostics.LENGTH_NOT_FORCED(configs=", ".join(configs))


def reasons(
    runs: pl.DataFrame, varied: Collection[str], load: str, stored: Mapping[str, list[Diagnostic]]
) -> Iterator[Diagnostic]:
    """What holds against every metric of a baseline's and a config's runs. `stored` has their diagnostics."""
    found = [(config, each) for run_id, config in runs["run_id", "config"].rows() for each in stored[run_id]]
    errors = {(c, each.code): each for c, each in found if each.severity == "error"}
    for (config, code), error in errors.items():
        if code != "other_traffic":  # it has a reason of its own, below
            yield diagnostics.UNUSABLE_RUN(config=config, error=error)
    for source in set(runs["source"]) - {"measured"}:
        yield diagnostics.NOT_MEASURED(source=source)
    if (
        runs["config"].value_counts()["count"].min() == runs["block"].max()
        and "simulated" not in runs["source"]
    ):
        yield diagnostics.ONE_ROUND()
    if load != AT_CAPACITY and (failed := runs["failed"].sum()):
        yield diagnostics.FAILURES(failed=failed)
    if runs.group_by("block").agg(pl.col("workload_digest").n_unique())["workload_digest"].max() != 1:
        yield diagnostics.UNEQUAL_WORK()
    if flags := sorted(set(runs["unverified"].explode().drop_nulls())):
        yield diagnostics.UNVERIFIED(flags=", ".join(flags))
    if runs["client_late"].any():
        yield diagnostics.CLIENT_LATE()
    if any(each.code == "other_traffic" for _, each in found):
        yield diagnostics.SHARED_SERVER()
    if HARDWARE & set(varied) or "url" in varied:
        yield diagnostics.NOT_DRIFT_CONTROLLED()
    elif runs["machine"].n_unique() > 1:
        yield diagnostics.SEVERAL_MACHINES()
    for note in runs["note"].drop_nulls().unique(maintain_order=True):
        yield diagnostics.SEARCH_NOTE(note=note)
    yield from _unexercised(runs)


def metric_reasons(runs: pl.DataFrame, load: str, metric: str) -> Iterator[Diagnostic]:
    """What holds against one metric."""
    if load.startswith("speed"):
        if metric in LATENCIES and runs["overloaded"].any():
            yield diagnostics.OVERLOADED()
        if metric not in LATENCIES and not runs["overloaded"].all():
            yield diagnostics.BELOW_SATURATION()
    elif load == AT_CAPACITY and metric in LATENCIES:
        yield diagnostics.DIFFERENT_LOADS()


def _differing(configs: pl.Series) -> dict[str, list[Any]]:
    """Each key whose value is not the same in all of these JSON objects, with its values."""
    objects = [json.loads(text) for text in configs.unique(maintain_order=True)]
    values = {key: [each.get(key) for each in objects] for each in objects for key in each}
    return {key: seen for key, seen in values.items() if any(value != seen[0] for value in seen)}


def _unexercised(runs: pl.DataFrame) -> Iterator[Diagnostic]:
    asked, effective = _differing(runs["requested_config"]), _differing(runs["effective_config"])
    reported = json.loads(runs["effective_config"][0])
    if asked and asked.keys() <= reported.keys() and not asked.keys() & effective.keys():
        yield diagnostics.SAME_CONFIG(flags=", ".join(asked))
        return
    idle = [_why_idle(flag, effective.get(flag, values), runs) for flag, values in asked.items()]
    if idle and all(idle):
        yield diagnostics.UNEXERCISED(flags=", ".join(asked), why="; ".join(map(str, idle)))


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
    if flag in _CACHE_SIZE_FLAGS and cache_full(kv_usage, preemptions or 0) is False:
        return f"the KV cache was at most {kv_usage:.0%} full, so raise the load"
    if flag == "enable_prefix_caching" and hits is not None and hits < 0.01:
        return "under 1% of prompt tokens were cached, so use a trace with shared prefixes, or prefix_reuse"
    return None

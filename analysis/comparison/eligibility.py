"""Every reason not to act on a comparison, and how it is found. An `error` makes the verdict void."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import polars as pl

from tracefit.analysis.comparison.estimates import AT_CAPACITY, LATENCIES
from tracefit.analysis.metrics.definitions import cache_full
from tracefit.replay.core.diagnostic import Diagnostic, Rule

_VOID = "The verdict is void: "

IDENTITY_CHANGED = Rule(
    "identity_changed",
    "error",
    _VOID + "{column} changed between positions ({seen}).",
    "Pin it and run again.",
)
CONFIG_CHANGED = Rule("config_changed", "error", _VOID + "{flags} changed between positions of {config}.", "")
LENGTH_NOT_FORCED = Rule(
    "length_not_forced",
    "error",
    _VOID + "the server of {configs} cannot force the length, or shortened replies.",
    "Check its `force` setting and its context size.",
)
UNUSABLE_RUN = Rule("unusable_run", "warning", "The figures of a run of {config} cannot be used: {error}", "")
NOT_MEASURED = Rule(
    "not_measured", "warning", "The figures are {source}, not measured.", "Confirm them on a real server."
)
ONE_ROUND = Rule("one_round", "warning", "One round cannot tell a change from noise.", "Set rounds to 3.")
FEW_POSITIONS = Rule(
    "few_positions",
    "warning",
    "Too few positions have this metric to tell a change from noise.",
    "Add rounds.",
)
UNFINISHED = Rule(
    "experiment_unfinished",
    "warning",
    "Only {done} of {positions} positions are done.",
    "Finish them with --resume.",
)
OTHER_BASELINE = Rule(
    "other_baseline", "warning", "The baseline {baseline} has no result here, so {other} stands in.", ""
)
ONLY_FIGURES = Rule(
    "only_figures", "warning", "The file has only figures, so configs, work and failures are unverified.", ""
)
FAILURES = Rule(
    "compared_with_failures",
    "warning",
    "{failed:,} requests failed, so the configs did not do the same work.",
    "See the `requests` view.",
)
UNEQUAL_WORK = Rule(
    "unequal_work",
    "warning",
    "Unequal work: the configs got different requests.",
    "Give them the same max_model_len.",
)
UNVERIFIED = Rule(
    "compared_unverified",
    "warning",
    "Unverified config: the server does not report {flags}.",
    "For vLLM, set VLLM_SERVER_DEV_MODE=1.",
)
CLIENT_LATE = Rule(
    "compared_with_late_client",
    "warning",
    "The client fell behind.",
    "Give it a core of its own, or raise `processes` under [protocol].",
)
SHARED_SERVER = Rule(
    "compared_with_other_traffic", "warning", "The server had other traffic.", "Measure on an idle one."
)
NOT_DRIFT_CONTROLLED = Rule(
    "not_drift_controlled",
    "warning",
    "The configs ran on different machines, so the comparison is not drift-controlled: its interval covers "
    "each machine's own noise only.",
    "",
)
SEVERAL_MACHINES = Rule(
    "several_machines",
    "warning",
    "The positions ran on different machines. The regression fits a level for each machine, which assumes "
    "that a machine affects both configs equally.",
    "",
)
SEARCH_NOTE = Rule("capacity_not_found", "warning", "{note}", "")
SAME_CONFIG = Rule(
    "same_config",
    "warning",
    "The server reported the same {flags} for both configs.",
    "Check that the server restarts with each config's flags.",
)
UNEXERCISED = Rule("flag_unexercised", "warning", "The load is too low to exercise {flags}: {why}.", "")
OVERLOADED = Rule(
    "compared_overloaded",
    "warning",
    "A run was overloaded, so its latency only reflects its length.",
    "Lower the speed.",
)
BELOW_SATURATION = Rule(
    "below_saturation",
    "warning",
    "With recorded timing below saturation, every config serves the same tokens in the same time.",
    "Compare latency, or set capacity = true under [protocol].",
)
DIFFERENT_LOADS = Rule(
    "different_loads",
    "warning",
    "Each config ran at its own capacity, so their latencies are at different loads.",
    "",
)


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
    """The reasons why the difference between two configs' runs means nothing."""
    for column, on_purpose in _IDENTITY.items():
        groups = ["config"] if on_purpose & set(varied) else []
        groups += ["machine"] if column == "gpu_uuid" else []  # a resume on another machine is accounted for
        for part in runs.partition_by(groups) if groups else [runs]:
            if len(seen := part[column].drop_nulls().unique(maintain_order=True)) > 1:
                yield IDENTITY_CHANGED(column=column, seen=" to ".join(seen))
    for (config,), part in runs.group_by("config", maintain_order=True):
        # The number of blocks is measured at each start.
        if changed := _differing(part["effective_config"]).keys() - {"num_gpu_blocks"}:
            yield CONFIG_CHANGED(flags=", ".join(sorted(changed)), config=config)
    if wrong := sorted(set(unforced) & set(runs["run_id"])):
        configs = runs.filter(pl.col("run_id").is_in(wrong))["config"].unique(maintain_order=True)
        yield LENGTH_NOT_FORCED(configs=", ".join(configs))


def reasons(
    runs: pl.DataFrame, varied: Collection[str], load: str, stored: Mapping[str, list[Diagnostic]]
) -> Iterator[Diagnostic]:
    """The reasons to doubt every metric of a baseline's and a config's runs.

    `stored` has their diagnostics.
    """
    found = [(config, each) for run_id, config in runs["run_id", "config"].rows() for each in stored[run_id]]
    errors = {(c, each.code): each for c, each in found if each.severity == "error"}
    for (config, code), error in errors.items():
        if code != "other_traffic":  # it has a reason of its own, below
            yield UNUSABLE_RUN(config=config, error=error)
    for source in set(runs["source"]) - {"measured"}:
        yield NOT_MEASURED(source=source)
    if (
        runs["config"].value_counts()["count"].min() == runs["block"].max()
        and "simulated" not in runs["source"]
    ):
        yield ONE_ROUND()
    if load != AT_CAPACITY and (failed := runs["failed"].sum()):
        yield FAILURES(failed=failed)
    if runs.group_by("block").agg(pl.col("workload_digest").n_unique())["workload_digest"].max() != 1:
        yield UNEQUAL_WORK()
    if flags := sorted(set(runs["unverified"].explode().drop_nulls())):
        yield UNVERIFIED(flags=", ".join(flags))
    if runs["client_late"].any():
        yield CLIENT_LATE()
    if any(each.code == "other_traffic" for _, each in found):
        yield SHARED_SERVER()
    if HARDWARE & set(varied) or "url" in varied:
        yield NOT_DRIFT_CONTROLLED()
    elif runs["machine"].n_unique() > 1:
        yield SEVERAL_MACHINES()
    for note in runs["note"].drop_nulls().unique(maintain_order=True):
        yield SEARCH_NOTE(note=note)
    yield from _unexercised(runs)


def metric_reasons(runs: pl.DataFrame, load: str, metric: str) -> Iterator[Diagnostic]:
    """The reasons to doubt one metric under this load."""
    if load.startswith("speed"):
        if metric in LATENCIES and runs["overloaded"].any():
            yield OVERLOADED()
        if metric not in LATENCIES and not runs["overloaded"].all():
            yield BELOW_SATURATION()
    elif load == AT_CAPACITY and metric in LATENCIES:
        yield DIFFERENT_LOADS()


def _differing(configs: pl.Series) -> dict[str, list[Any]]:
    """Each key whose value is not the same in all of these JSON objects, with its values."""
    objects = [json.loads(text) for text in configs.unique(maintain_order=True)]
    values = {key: [each.get(key) for each in objects] for each in objects for key in each}
    return {key: seen for key, seen in values.items() if any(value != seen[0] for value in seen)}


def _unexercised(runs: pl.DataFrame) -> Iterator[Diagnostic]:
    asked, effective = _differing(runs["requested_config"]), _differing(runs["effective_config"])
    reported = json.loads(runs["effective_config"][0])
    if asked and asked.keys() <= reported.keys() and not asked.keys() & effective.keys():
        yield SAME_CONFIG(flags=", ".join(asked))
        return
    idle = [_why_idle(flag, effective.get(flag, values), runs) for flag, values in asked.items()]
    if idle and all(idle):
        yield UNEXERCISED(flags=", ".join(asked), why="; ".join(map(str, idle)))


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

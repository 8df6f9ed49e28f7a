"""Every reason not to act on a comparison. One of severity `error` makes its verdict void."""

from tracefit.replay.core.diagnostic import Rule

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
    "Give them one max_model_len.",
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
    "The positions ran on different machines. The regression gives each its own level, which assumes that "
    "both configs feel it alike.",
    "",
)
SEARCH_NOTE = Rule("capacity_not_found", "warning", "{note}", "")
SAME_CONFIG = Rule(
    "same_config",
    "warning",
    "The server reported the same {flags} for both configs.",
    "Check that it really switches.",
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

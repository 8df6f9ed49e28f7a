"""What to know about the savings that a cache or a router would bring."""

from tracefit.replay.core.diagnostic import Rule

SLO_ASSUMED = Rule(
    "slo_assumed",
    "warning",
    "No SLO was given, so replicas are counted for {slo}: {factor} times the p95 of an idle server with no "
    "cache.",
    "Give yours with --ttft-ms and --tpot-ms, or --slo.",
)
NOT_ONE_LRU = Rule(
    "cache_not_one_lru",
    "warning",
    "{model} has layers with a window or a state, whose cache the curve does not describe.",
    "Go by the simulated hit rates.",
)
CACHING_OFF = Rule(
    "prefix_caching_off",
    "warning",
    "Prefix caching is off in this deployment, so it has no hits at any size.",
    "",
)
HOST_MEMORY_NOT_PRICED = Rule(
    "host_memory_not_priced",
    "info",
    "Offload takes {gib:,.0f} GiB of host memory for each GPU, which is not priced.",
    "Say what your machines can spare with --offload-gib.",
)
FP8_CACHE_UNTESTED = Rule(
    "fp8_cache_untested", "info", "The effect of an fp8 KV cache on answers is not tested.", ""
)
OFFLOAD_TOO_SMALL = Rule(
    "offload_too_small",
    "warning",
    "The offload buffer is smaller than each GPU's own {gib:,.0f} GiB of cache, whose blocks it holds too, "
    "so it adds little.",
    "Raise --offload-gib.",
)

"""What to know about the requests that were chosen for a run."""

from tracefit.replay.core.diagnostic import Rule

_CHOSEN = "The chosen {length} carries {mean:.3g}× the trace's mean token work a second"
_PEAK = _CHOSEN + ", and the busiest {length} carries {peak:,.2f}× as much as the chosen one."
_TOO_LONG = "{over:,} of {requests:,} requests exceed max_model_len {max_model_len:,}"

BUSIEST_WINDOW = Rule("busiest_window", "info", _CHOSEN + ", and is its busiest.", "")
QUIET_WINDOW = Rule(
    "quiet_window", "warning", _PEAK + " Configs can tie on quiet traffic:", "try --window busiest:{length}."
)
BUSY_WINDOW = Rule("busy_window", "info", _PEAK, "")
PEAK_NOT_SOUGHT = Rule(
    "peak_not_sought",
    "warning",
    _CHOSEN + ". The rest of the trace was not read, and may be busier.",
    "For its peak, use --window busiest:{length}.",
)
EMPTY_LEAD_IN = Rule(
    "empty_lead_in", "warning", "No traffic comes in the lead-in, so the run starts on an empty server.", ""
)
OTHER_MODELS = Rule(
    "other_models",
    "info",
    "Only the {kept:,} requests for {models} are used; {left_out:,} requests for other models are left out.",
    "Choose others with --log-model.",
)
SEVERAL_MODELS = Rule(
    "several_models",
    "warning",
    "These requests are for several models together: {models}.",
    "Choose one with --log-model.",
)
CANCELLED_COUNT = Rule(
    "cancelled_requests",
    "info",
    "{count:,} of {requests:,} requests were cancelled or cut short. They count with the tokens that they "
    "used, or with those of similar requests where the log has none.",
    "",
)
REJECTED_COUNT = Rule(
    "rejected_requests",
    "warning",
    "{count:,} of {requests:,} requests were turned away for overload. They count as SLO misses of the "
    "logged fleet, and as load, with the lengths of similar requests.",
    "A retry counts again unless the log gives it the same request id.",
)
NO_USAGE_COUNTS = Rule(
    "no_usage_requests",
    "warning",
    "{count:,} of {requests:,} requests have no token counts in the log, and count with those of similar "
    "requests.",
    "Streams often need stream_options.include_usage.",
)
GROWTH_NOT_REACHED = Rule(
    "growth_not_reached",
    "warning",
    "Growth comes to {reached:.3g}× the requests, not {asked:.3g}×: it takes whole sessions, and the trace "
    "has few.",
    "Use a longer log, or a whole number.",
)
HASHES_REPLACED = Rule(
    "hashes_replaced", "info", "prefix_reuse replaces the prefix hashes that the trace has.", ""
)
HASHES_MISSING = Rule(
    "hashes_missing",
    "warning",
    "{missing:,} stored prefix hashes are null, and count as blocks that nothing repeats.",
    "If the log has them, as text or as unsigned integers, ingest it again with --replace.",
)
REUSE_NOT_REACHED = Rule(
    "prefix_reuse_not_reached",
    "warning",
    "Prefix reuse comes to {reached:.0%}, not {asked:.0%}: the first request finds nothing cached, and "
    "prompts share whole blocks of {block} tokens.",
    "",
)
REUSE_LOST = Rule(
    "prefix_reuse_lost",
    "warning",
    "Prefix reuse comes to {reached:.0%}, against the profile's {fitted:.0%}: sessions start with nothing "
    "cached, and a short trace cuts them.",
    "Synthesize a longer trace, and run a --window of it with a --lead-in.",
)
REUSE_UNKNOWN = Rule(
    "prefix_reuse_unknown",
    "warning",
    "Prefix reuse is unknown, so no prompt shares a prefix.",
    "Real reuse lowers the GPU count: state it with --prefix-reuse (0 for none).",
)
NO_REUSE_LOGGED = Rule(
    "no_prefix_reuse_logged",
    "info",
    "The log's cached-token counts are all zero, so no prompt shares a prefix.",
    "If its server did not report them or had no prefix cache, state the reuse with --prefix-reuse.",
)
REUSE_REBUILT = Rule(
    "prefix_reuse_rebuilt",
    "info",
    "Prefix reuse of {rebuilt:.0%} is rebuilt from {basis} (which give {implied:.0%}); the log does not say "
    "which prompts were alike.",
    "",
)
REUSE_PARTLY_KNOWN = Rule(
    "prefix_reuse_partly_known",
    "warning",
    "The prefix reuse of some profiles in this mix is unknown, so their prompts share no prefix.",
    "",
)
CURVE_FROM_SESSIONS = Rule(
    "cache_curve_from_sessions",
    "warning",
    "The curve assumes that a turn repeats its session's previous prompt, unless it is shorter. Sessions do "
    "not show a system prompt that they share, a reply that is sent back, or a history that is rewritten.",
    "Log prefix hashes to measure it.",
)
CURVE_FROM_CACHED_TOKENS = Rule(
    "cache_curve_from_cached_tokens",
    "warning",
    "Cached tokens show only what the logged fleet's cache served. So this ceiling is no more than today's "
    "hit rate, which a larger cache or another router may beat. The curve's shape is a best case: it assumes "
    "that each hit was on the session's previous turn, or else on the latest prompt that is long enough.",
    "If the log has sessions, try --reuse-from sessions; or log prefix hashes.",
)
CURVE_FROM_A_SHARE = Rule(
    "cache_curve_from_a_share",
    "warning",
    "The curve assumes that all reuse is of one common text, which a small cache keeps. It is a best case.",
    "Log prefix hashes or sessions to measure it.",
)
CURVE_RESTS_ON = {
    "sessions": CURVE_FROM_SESSIONS,
    "cached_tokens": CURVE_FROM_CACHED_TOKENS,
    "prefix_reuse": CURVE_FROM_A_SHARE,
}
SOME_TENANTS_SHOWN = Rule(
    "some_tenants_shown",
    "info",
    "Of {tenants:,} tenants, the {shown} with the most prompt tokens have curves of their own.",
    "Choose another with --tenant.",
)
COPY_DIFFERS = Rule(
    "copy_differs",
    "warning",
    "On this deployment, copies differ from their source by up to {points:.1f} points of hit rate and "
    "{change:.0%} of p95 TTFT.",
    "Decide on the trace itself, with --growth for more users.",
)
REQUESTS_CLIPPED = Rule("requests_clipped", "warning", _TOO_LONG + ": clipped.", "")
REQUESTS_SKIPPED = Rule("requests_skipped", "warning", _TOO_LONG + ": skipped.", "")
NO_PRIORITIES = Rule(
    "no_priorities",
    "info",
    "The server schedules by priority, but no request has a priority.",
    "Give a class of the SLO a priority.",
)
PRIORITIES_UNUSED = Rule(
    "priorities_unused",
    "info",
    "The SLO gives priorities, but the server does not schedule by priority.",
    "To use them, add --scheduling-policy priority.",
)

"""What to know about the requests that were chosen for a run."""

from tracefit.replay.diagnostic import Rule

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
REUSE_NOT_REACHED = Rule(
    "prefix_reuse_not_reached",
    "warning",
    "Prefix reuse comes to {reached:.0%}, not {asked:.0%}: the first request finds nothing cached, and "
    "prompts share whole blocks of {block} tokens.",
    "",
)
REUSE_UNKNOWN = Rule(
    "prefix_reuse_unknown",
    "warning",
    "Prefix reuse is unknown, so no prompt shares a prefix.",
    "Real reuse lowers the GPU count: state it with --prefix-reuse (0 for none).",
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
    "Some profiles of this mix do not know their prefix reuse, and share no prefix.",
    "",
)
REQUESTS_CLIPPED = Rule("requests_clipped", "warning", _TOO_LONG + ": clipped.", "")
REQUESTS_SKIPPED = Rule("requests_skipped", "warning", _TOO_LONG + ": skipped.", "")
NO_PRIORITIES = Rule(
    "no_priorities",
    "info",
    "The server schedules by priority, and every request has the same.",
    "Give a class of the SLO a priority.",
)
PRIORITIES_UNUSED = Rule(
    "priorities_unused",
    "info",
    "The SLO gives priorities, which the server does not schedule by.",
    "To use them, add --scheduling-policy priority.",
)

"""Every diagnostic: what was seen, and what to do about it. Codes are public, through SQL."""

from tracefit.replay.diagnostic import Rule

# A run's figures

_CLIENT_REMEDY = "Give the client a core of its own, or spread it over more with --processes N."
REQUESTS_FAILED = Rule(
    "requests_failed",
    "warning",
    "{failed:,} of {requests:,} requests failed ({reasons}). They count as SLO misses and are left out of "
    "the percentiles.",
    "See `status` in the `requests` view.",
)
CLIENT_SENT_LATE = Rule(
    "client_sent_late",
    "warning",
    "The client sent late: {late_p99_ms:.0f} ms at p99, which TTFT includes.",
    _CLIENT_REMEDY,
)
CLIENT_READ_LATE = Rule(
    "client_read_late",
    "warning",
    "The client read late: {share:.1%} of tokens have a blurred time.",
    _CLIENT_REMEDY,
)
TOKENS_MERGED = Rule(
    "tokens_merged",
    "warning",
    "{share:.0%} of tokens came merged with others, so single gaps are blurred; TPOT and throughput hold.",
    "Check --stream-interval, buffering proxies and the API server's CPU.",
)
OVERLOADED = Rule(
    "overloaded",
    "warning",
    "Overloaded: the backlog kept growing, so latency only reflects the run's length.",
    "Lower --speed, or replay one replica's share with --fraction.",
)
LONG_DRAIN = Rule(
    "long_drain",
    "warning",
    "The last requests ran on an emptying server for {drain_s:.1f} s, against a window of {span_s:.1f} s, "
    "which flatters long requests.",
    "Use a longer window{lead_in}.",
)
BROKE_OFF = Rule(
    "broke_off",
    "error",
    "The run broke off after {requests:,} of {planned:,} requests. Those in flight are missing, which "
    "flatters its figures.",
    "Run it again before you rely on them.",
)
RUN_FAILED = Rule("run_failed", "error", "{error}", "")

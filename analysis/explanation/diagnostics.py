"""What limits an explanation."""

from tracefit.replay.core.diagnostic import Rule

NOT_SIMULATED = Rule(
    "explained_without_simulation",
    "warning",
    "The run cannot be simulated, so it gets no remedies. {reason}",
    "",
)
LIMITS_NOT_LOGGED = Rule(
    "limits_not_logged",
    "warning",
    "The log does not show {limits} for most requests, so misses of that limit are not seen.",
    "Map the log's TTFT and duration, if it has them: see --map in `tracefit ingest --help`.",
)
OVER_THE_CONTEXT = Rule(
    "logged_requests_over_the_context",
    "warning",
    "{requests:,} logged requests are longer than the deployment's max_model_len of {limit:,}, and fail in "
    "the simulation.",
    "If they were served, correct --max-model-len.",
)
FAR_FROM_THE_SIMULATOR = Rule(
    "far_from_the_simulator",
    "warning",
    "In calm periods the server took {factor:.2f}× the simulated time. The simulation was scaled to match.",
    "Check the model, GPU, flags and --replicas, or pass a file from `tracefit calibrate`.",
)
NO_CALM_PERIOD = Rule(
    "no_calm_period",
    "info",
    "Too few requests lie outside the incidents to show what is usual, for the load or the server's speed.",
    "Explain a longer stretch of the log.",
)
MORE_INCIDENTS = Rule(
    "more_incidents",
    "info",
    "{count:,} further incidents, each with fewer misses, are not shown.",
    "Pick one with --at TIME.",
)
BRIEF_DIPS = Rule(
    "brief_dips",
    "info",
    "The run met its SLO as a whole, though it fell short for a while at {times}.",
    "To have such a period explained, pass --at TIME.",
)

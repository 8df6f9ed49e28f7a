"""Every diagnostic: what was seen, and what to do about it. Codes are public, through SQL."""

from tracefit.replay.core.diagnostic import Rule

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
    "{share:.0%} of tokens came merged with others, so single gaps are blurred, and TTFT is that of "
    "the first chunk.",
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

# A live server

FIRST_FAILURE = Rule("first_failure", "warning", "The first {status}: {detail}", "")
GAVE_UP = Rule(
    "gave_up",
    "error",
    "The server stopped taking connections, so the remaining requests were not sent.",
    "See its log.",
)
CLOCK_STEPPED = Rule(
    "clock_stepped",
    "info",
    "The wall clock stepped during the run.",
    "Reads around the step were timed on the monotonic clock.",
)
NO_USAGE = Rule(
    "no_usage",
    "warning",
    "{replies:,} replies had no usage, so their tokens were counted by events and their prompts not at all.",
    "Have the gateway pass stream_options on.",
)
STREAM_BUFFERED = Rule(
    "stream_buffered",
    "error",
    "The tokens of {replies:,} replies came in bursts, so a proxy buffers the stream: TTFT and the gaps "
    "are the proxy's, and not the engine's.",
    "Turn its buffering off, as with proxy_buffering off in nginx.",
)
COUNTERS_FELL = Rule(
    "counters_fell",
    "warning",
    "The server's counters went down: it restarted, or the URL spreads requests over several servers.",
    "Behind a balancer, name each replica with --metrics-url.",
)
OTHER_TRAFFIC = Rule(
    "other_traffic",
    "error",
    "The server had other traffic: it {counted}, and {ours:,} were ours.",
    "The run is invalid. Measure on a server that nobody else uses.",
)
FLAGS_UNVERIFIED = Rule(
    "flags_unverified",
    "warning",
    "The server does not report {flags}, so this may be another config.",
    "vLLM reports most flags when started with VLLM_SERVER_DEV_MODE=1.",
)
NO_METRICS = Rule(
    "no_metrics",
    "info",
    "The server has no vLLM /metrics, so KV use, preemptions and other traffic are not known.",
    "If it is a gateway, name each engine behind it with --metrics-url.",
)
ENGINES_HIDDEN = Rule(
    "engines_hidden",
    "warning",
    "A router or gateway answers for the engines, so their kind, version, GPUs, cache use and other "
    "traffic are not known.",
    "Name each replica with --metrics-url.",
)
REPLICAS_DIFFER = Rule(
    "replicas_differ",
    "warning",
    "The replicas differ in {settings}, and the run records those of the first.",
    "Start them alike.",
)
TRIAL_FAILED = Rule(
    "trial_failed",
    "warning",
    "A trial request failed ({answer}), so what the endpoint takes is not known.",
    "See the server's log.",
)
TEXT_PROMPTS = Rule(
    "text_prompts",
    "info",
    "The endpoint refuses token ids, so prompts are text of the exact length, on {route}.",
    "Their TTFT includes tokenizing.",
)
SHORT_CORPUS = Rule(
    "short_corpus",
    "warning",
    "The corpus has {tokens:,} tokens and the longest prompt {longest:,}, so prompts repeat their own text, "
    "which flatters speculative decoding.",
    "Give --prompts a longer file.",
)
SPECULATION_ON_RANDOM_TOKENS = Rule(
    "speculation_on_random_tokens",
    "error",
    "The server decodes speculatively, and on random tokens its drafts are accepted at another rate than on "
    "text.",
    "The run is invalid. Cut the prompts from your own text, with --prompts FILE.",
)
OTHER_GPU = Rule(
    "other_gpu", "warning", "The GPU is {found}, and not {wanted}.", "The figures are for {found}."
)
REVISION_UNPINNED = Rule(
    "revision_unpinned",
    "info",
    "The model's revision is not pinned, so a new upload could change it between runs.",
    "Set revision under [server] to a commit.",
)
CANNOT_START = Rule("cannot_start", "error", "{error}", "")

# A simulation

NEVER_FITS = Rule(
    "never_fits",
    "warning",
    "{requests:,} requests can never fit the KV cache of {room:,} tokens, and failed as never_fits.",
    "Give the cache more memory, or lower --max-model-len and clip them.",
)
CONTEXT_OVER_CACHE = Rule(
    "context_over_cache",
    "warning",
    "vLLM starts only if one request of max_model_len ({max_model_len:,} tokens) fits the KV cache, which "
    "holds {room:,}.",
    "Set --max-model-len to {room:,} or less, or to auto.",
)
SHAPE_TOO_LONG = Rule(
    "shape_too_long",
    "warning",
    "The shape is longer than max_model_len {max_model_len:,}, so vLLM rejects it.",
    "Raise --max-model-len.",
)
OUTSIDE_TESTED = Rule(
    "outside_tested",
    "warning",
    "The step-time model was not tested with {conditions}, so its range may not hold.",
    "Measure a run like this one, and `tracefit calibrate` on it.",
)
KERNEL_TUNING = Rule(
    "kernel_tuning",
    "warning",
    "Kernel tuning is carried along and not simulated: {flags}.",
    "Measure it on a real server to see what it changes.",
)
QUANTIZATION_ASSUMED = Rule(
    "quantization_assumed",
    "warning",
    "The config.json of {model} names no quantization, so 16-bit weights are assumed.",
    "Pass --quantization if that is wrong.",
)
PRICE_ASSUMED = Rule(
    "price_assumed",
    "info",
    "Costs use ${price_per_hour:.2f} an hour ({source}).",
    "Give yours with --price, or price_per_hour in an experiment file.",
)

# A calibration

CALIBRATION_FOR_OTHERS = Rule(
    "calibration_for_others",
    "warning",
    "The calibration is for {covered}, so the built-in coefficients are used here.",
    "Calibrate on this model and GPU.",
)
CALIBRATION_NOT_MEASURED = Rule(
    "calibration_not_measured",
    "warning",
    "{calibration} was fitted to simulated or emulated runs, not to a real GPU.",
    "Calibrate on a measured run.",
)
FITTED_TO_SIMULATIONS = Rule(
    "fitted_to_simulations",
    "warning",
    "Some of these runs were simulated or emulated, so the fit says nothing of a real GPU.",
    "Name only measured runs.",
)
POOR_FIT = Rule(
    "poor_fit",
    "warning",
    "The fit is poor for {metric}.",
    "Check the model, the GPU, the flags and the replicas, and whether the server uses something that is not "
    "modelled.",
)
RANGE_NOT_FITTED = Rule(
    "range_not_fitted",
    "info",
    "Too little was measured to judge {metric}, so it keeps the built-in range.",
    "Add runs or points.",
)

# A plan

EXAMPLE_PRICES = Rule(
    "example_prices",
    "warning",
    "The price of {gpus} is built in, and no quote ({source}).",
    "Give yours with --gpu-file. A plan can also take --prices runpod.",
)
PLAN_OUTSIDE_TESTED = Rule(
    "plan_outside_tested",
    "warning",
    "The step-time model was not tested with {conditions}, so the range of {setup} may not hold.",
    "Measure it with --verify.",
)
OUT_OF_STOCK = Rule(
    "out_of_stock",
    "warning",
    "The provider has no {gpu} in stock just now.",
    "Check before you commit to it.",
)
LEADER_NOT_CALIBRATED = Rule(
    "leader_not_calibrated",
    "warning",
    "{gpu} leads, but only other GPUs are calibrated.",
    "Measure it too before you choose it.",
)
QUALITY_UNTESTED = Rule(
    "quality_untested",
    "warning",
    "Setups marked * lower the precision. Whether answers stay as good was not tested:",
    "evaluate them first.",
)
CALIBRATION_UNUSED = Rule(
    "calibration_unused", "warning", "{path} is for another model or GPU, so it was not used.", "Drop it."
)
SIZED_FOR_A_FRACTION = Rule(
    "sized_for_a_fraction",
    "warning",
    "The fleet is sized for a fraction {fraction} of the traffic.",
    "Drop --fraction to size it all.",
)
FEW_REQUESTS = Rule(
    "few_requests",
    "warning",
    "The peak has only {requests:,} requests, so a few of them decide the plan.",
    "Use a longer log.",
)
SHORT_PEAK = Rule(
    "short_peak",
    "warning",
    "Long replies take about {drain_s:,.0f} s, against a peak of {window_s:,.0f} s that starts on empty "
    "servers, so a lasting load may need more replicas.",
    "Use a longer log, or a --window with a --lead-in.",
)
NO_LOGGED_LATENCIES = Rule(
    "no_logged_latencies",
    "info",
    "The log has no latencies, so the simulator could not be checked against today's fleet.",
    "Map its TTFT or duration with `ingest --map`, if it has them.",
)
OFF_ON_TODAY = Rule(
    "off_on_today",
    "error",
    "The simulator is off by {error_pct:+.0f}% on today's {metric}, which is outside its range, so do not "
    "rely on this plan.",
    "Check --current, then `tracefit calibrate` on the log.",
)
YARN_NEEDS_LENGTH = Rule(
    "yarn_needs_length",
    "warning",
    "This version of vLLM does not let YaRN alone lift max_model_len above the model's {stated:,} tokens.",
    'On the real server, add "max_position_embeddings": {max_model_len} to --hf-overrides.',
)

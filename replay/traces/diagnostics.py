"""What a log may show about its traffic. These follow the trace into every run, plan and report."""

from tracefit.replay.core.diagnostic import Rule

FILES_SET_ASIDE = Rule(
    "trace_files_set_aside",
    "warning",
    "{count:,} file(s) could not be read and were set aside, so the trace lacks their requests: {files}.",
    "Repair them and append again: a file that has changed is read again.",
)

# Traces from vLLM's metrics

REBUILT = Rule(
    "trace_rebuilt",
    "warning",
    "The trace is rebuilt from vLLM's metrics, which were scraped every {scrape_s:g} s. Its rates and token "
    "totals are real, and each request is a draw from the histograms. Bursts within a scrape are not known, "
    "so a plan's range is wider. Prefix hits are taken to come from one shared prompt.",
    "If they come from conversations, keep today's router and at least today's KV cache, or use a request "
    "log.",
)
METRICS_GAP = Rule(
    "trace_metrics_gap",
    "warning",
    "On {day}, a pod was not scraped for {minutes:,.0f} minutes. Its requests were spread evenly over that "
    "time, so a peak in it is missing.",
    "Choose a period without that day, if it may have been the busiest.",
)
METRICS_UNCOUNTED = Rule(
    "trace_metrics_uncounted",
    "warning",
    "{share:.0%} of the tokens that vLLM generated are in no finished request, as when clients hang up. The "
    "trace lacks that load.",
    "Add it to a plan with --growth.",
)

# Counts

IMPOSSIBLE_COUNT = Rule(
    "trace_impossible_count",
    "warning",
    "{count:,} record(s) with over {prompt:,} prompt or {output:,} output tokens were set aside, since no "
    "context window holds them (first: {where}).",
    "Check whether the log has rows of totals.",
)
TOKENS_ESTIMATED = Rule(
    "trace_tokens_estimated",
    "warning",
    "The trace's token counts are an estimate, from lengths in characters at {ratio:g} a token, and so is "
    "every figure that rests on them.",
    "Log the API's usage, or count the text with --tokenizer.",
)
TOTAL_DIFFERS = Rule(
    "trace_total_differs",
    "warning",
    "{count:,} requests state a total that their prompt and output do not add up to (first: {where}), so "
    "part of a count may be missing or counted twice.",
    "See the fields with --dry-run, and name the parts with --map prompt_tokens=A+B or output_tokens=A+B.",
)
PARTS_ADDED = Rule(
    "trace_parts_added",
    "warning",
    "The log often has more {part} than {count}, which therefore cannot include them, so they were added.",
    "If that is wrong, name the whole count with --map prompt_tokens=COLUMN or output_tokens=COLUMN.",
)
CACHED_OVER_PROMPT = Rule(
    "trace_cached_over_prompt",
    "warning",
    "{count:,} requests have more cached than prompt tokens (first: {where}), which is impossible. Their "
    "cached tokens were cut to the prompt.",
    "If the log's prompt count leaves them out, add them with --map prompt_tokens=PROMPT+CACHED.",
)
RUNNING_TOTALS = Rule(
    "trace_running_totals",
    "warning",
    "The log's counts are running totals, so each request is the difference from the record before it.",
    "If each record has its own counts, ingest with --counts own.",
)

# Requests that are reported more than once

CORRECTED = Rule(
    "trace_corrected",
    "info",
    "{count:,} request(s) came again under their id with token counts that differ, and now have the "
    "corrected counts.",
    "",
)
COPIES_DROPPED = Rule(
    "trace_copies_dropped",
    "info",
    "{count:,} row(s) have the counts of another and its time to the millisecond, and were dropped as "
    "duplicates.",
    "If they are separate requests, ingest with --repeats keep.",
)
LOOKS_REPEATED = Rule(
    "trace_looks_repeated",
    "warning",
    "{share:.0%} of the log's first requests have the token counts of the one before. Their ids differ, so "
    "they count as separate requests.",
    "If one request is logged under several ids, add --repeats drop, or name its id with --map id=COLUMN.",
)
NESTED_CALLS = Rule(
    "trace_nested_calls",
    "warning",
    "{count:,} calls ran around other calls whose counts differ from theirs, and all were kept.",
    "If the outer ones only add up the inner ones, leave them out of the export.",
)

# Times

COARSE_CLOCK = Rule(
    "trace_coarse_clock",
    "warning",
    "The log's clock is coarse: it ticks every {tick_s:.5g} s,",
    "so runs spread the requests of each tick over it at random. Bursts shorter than a tick are not "
    "in the log.",
)
TIMES_ARE_ENDS = Rule(
    "trace_times_are_ends",
    "info",
    "The log's {column} marks the end of each reply, so an arrival is that time minus the duration.",
    "If it is the arrival, ingest with {flag}.",
)
STRAYS_SET_ASIDE = Rule(
    "trace_strays_set_aside",
    "warning",
    "{count:,} request(s) with a stray time, far from the other arrivals, were set aside (the farthest: "
    "{where}, at {time}).",
    "Check the clock that wrote them.",
)
LATENCY_UNREADABLE = Rule(
    "trace_latency_unreadable",
    "warning",
    "{count:,} requests have a latency that cannot be read as a time (first: {where}). It was left out.",
    "Check the column with --dry-run, and name another with --map duration_ms=COLUMN or ttft_ms=COLUMN.",
)
SAME_TIME = Rule(
    "trace_same_time", "warning", "{count:,} requests have the very same time.", "Check the time column."
)
TIME_UNIT_ASSUMED = Rule(
    "trace_time_unit_assumed",
    "warning",
    "The log's times were taken as milliseconds, which gives {rate:,.0f} requests a second.",
    "If they are seconds, ingest with --time-unit s. --time-unit ms confirms them.",
)
STRAY_ARRIVAL = Rule(
    "trace_stray_arrival",
    "warning",
    "The trace has {count:,} stray arrival(s), up to {gap} from the rest (the farthest: {where}, at {time}). "
    "Its span is then mostly idle, so rates come out far too low, and costs a token far too high.",
    "Correct or delete that record, and ingest again with --replace, or choose the rest with {flags}.",
)
TTFT_TOO_SHORT = Rule(
    "trace_ttft_too_short",
    "warning",
    "{count:,} requests have a logged TTFT under {limit_ms:g} ms (first: {where}), which is impossible. It "
    "was left out, so calibration does not use it.",
    "Check the column and its unit with --dry-run, and correct them with --map ttft_s=COLUMN.",
)
TTFT_IS_DURATION = Rule(
    "trace_ttft_is_duration",
    "warning",
    "{count:,} requests have a logged TTFT as long as their whole duration (first: {where}), which is "
    "impossible for a stream. It was left out, so calibration does not use it.",
    "Check for a proxy that buffers replies, or name another column with --map ttft_ms=COLUMN.",
)
OUTPUT_TOO_FAST = Rule(
    "trace_output_too_fast",
    "warning",
    "{count:,} requests show over {limit:,} output tokens a second in one stream (first: {where}), which is "
    "impossible. Those latencies were left out, so calibration does not use them.",
    "Check the duration's unit (--map duration_s=COLUMN), and whether a cache or a buffering proxy answered.",
)

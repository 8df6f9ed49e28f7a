"""What a format is, and what it gives for a file."""

from dataclasses import dataclass, field

from tracefit.replay.traces.record import NULL
from tracefit.replay.traces.times import Time
from tracefit.replay.traces.trace import NO_USAGE as NO_USAGE

FAILED, NOT_GENERATION, ZERO_TOKENS = "failed", "not_generation", "zero_tokens"
CACHE_HIT, WRAPPER = "response_cache_hit", "wrapper_of_another_span"

# FIELD -> COLUMN as --map takes them. A time's unit is kept apart, as the field `duration_unit` and so on.
Columns = dict[str, str]


@dataclass(frozen=True)
class Format:
    """One layout of log. formats.toml describes the fields."""

    name: str
    detect: list[str]
    usage: list[str] = field(default_factory=list)
    map: dict[str, str] = field(default_factory=dict)
    skip: dict[str, str] = field(default_factory=dict)
    causes: list[str] = field(default_factory=list)
    note: str | None = None
    hash_block_size: int | None = None
    guess: bool = False
    reply: bool = False
    may_be_end: bool = False


@dataclass
class Fields:
    """SQL for each staged column. The prompt includes cached tokens, and the output reasoning."""

    prompt_tokens: str = NULL
    output_tokens: str = NULL
    arrival: Time | None = None
    tenant: str = NULL
    model: str = NULL
    session: str = NULL
    hash_ids: str = NULL  # a JSON array
    log_id: str = NULL
    cached_tokens: str = NULL
    logged_ttft_ms: str = NULL
    logged_e2e_ms: str = NULL
    think_s: str = NULL
    node: str = NULL  # a span's id, and
    parent: str = NULL  # that of the span that it ran in
    previous_turn: str = NULL
    stated_total: str = NULL
    running_total: str = NULL  # of tokens so far, where the log has that beside each request's own
    failure: str = NULL  # the outcome of a failed record, if it was still demand
    unread_latency: str = NULL  # holds where a latency is there and is no number
    may_be_end: bool = False  # whether only the data can tell that `arrival` is not the reply's end
    skip: list[tuple[str, str]] = field(default_factory=list)  # the first condition that holds counts
    other_records: str = NULL  # holds for a record that has no counts because it is no request
    hash_block_size: int | None = None
    columns: Columns = field(default_factory=dict)  # what all this was taken from
    notes: list[str] = field(default_factory=list)  # what the user must know about this reading
    warnings: list[str] = field(default_factory=list)  # and about every run of the trace

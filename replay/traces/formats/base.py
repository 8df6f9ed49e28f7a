"""What a format module provides."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tracefit.replay.traces.documents import Unpack
from tracefit.replay.traces.record import NULL, Record
from tracefit.replay.traces.times import Time

FAILED, NOT_GENERATION, NO_USAGE = "failed", "not_generation", "no_usage"
CACHE_HIT, WRAPPER = "response_cache_hit", "wrapper_of_another_span"


@dataclass
class Fields:
    """SQL for each column of a trace. The prompt includes cached tokens, and the output reasoning."""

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
    node: str = NULL  # where records form a tree, for `Format.finish`
    parent: str = NULL
    skip: dict[str, str] = field(default_factory=dict)  # reason -> condition; the first that holds counts
    hash_block_size: int | None = None
    notes: list[str] = field(default_factory=list)  # what the user must know about this reading


@dataclass(frozen=True)
class Format:
    """One layout of log."""

    name: str
    detect: Callable[[Record], bool]
    fields: Callable[[Record], Fields]
    unpack: Unpack | None = None  # for a format whose JSON documents hold many records
    finish: str | None = None  # SQL on the table `staged`, once every file is in it


def elapsed_ms(start: Time | None, end: Time | None) -> str:
    """SQL for the time between two moments."""
    return f"({end.sql} - {start.sql}) / 1e3" if start and end else NULL


def http_error(record: Record, *paths: str) -> str:
    """SQL: the status is there, and is not a success."""
    return f"try_cast({record.raw(*paths)} AS DOUBLE) NOT BETWEEN 200 AND 299"


def other_endpoint(record: Record, *paths: str) -> str:
    """SQL: the request's path is one that generates no text."""
    endpoints = "models|embeddings|rerank|score|moderations|images|audio|files|tokenize|count_tokens|health"
    return f"regexp_matches({record.word(*paths)}, '/({endpoints})(/?$|\\?|/(generations|speech|trans))')"

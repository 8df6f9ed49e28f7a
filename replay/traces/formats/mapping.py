"""What a format is, and the SQL for its columns. Formats, guesses and `--map` all name columns alike."""

import dataclasses
import re
import shlex
from collections.abc import Mapping, Sequence
from difflib import get_close_matches

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces import diagnostics
from tracefit.replay.traces.containers.envelopes import ENVELOPE
from tracefit.replay.traces.record import NULL, Record, first_of, plus
from tracefit.replay.traces.spellings import MICROSECONDS, Time, has_unit, unit_in_name, written_ms
from tracefit.replay.traces.vocabulary import CACHED, OUTPUT, PROMPT, REASONING, TOTAL, WRITTEN, plain

FAILED, NOT_GENERATION, ZERO_TOKENS = "failed", "not_generation", "zero_tokens"
CACHE_HIT, WRAPPER = "response_cache_hit", "wrapper_of_another_span"

# FIELD -> COLUMN as --map takes them. A time's unit is kept apart, as the field `duration_unit` and so on.
Columns = dict[str, str]


@dataclasses.dataclass(frozen=True)
class Format:
    """One layout of log. formats.toml describes the fields."""

    name: str
    detect: list[str]
    usage: list[str] = dataclasses.field(default_factory=list)
    map: dict[str, str] = dataclasses.field(default_factory=dict)
    skip: dict[str, str] = dataclasses.field(default_factory=dict)
    causes: list[str] = dataclasses.field(default_factory=list)
    note: str | None = None
    hash_block_size: int | None = None
    guess: bool = False
    reply: bool = False
    may_be_end: bool = False


@dataclasses.dataclass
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
    logged_usd: str = NULL
    logged_replicas: str = NULL
    logged_kv_tokens: str = NULL
    node: str = NULL  # a span's id, and
    parent: str = NULL  # that of the span that it ran in
    previous_turn: str = NULL
    stated_total: str = NULL
    running_total: str = NULL  # of tokens so far, where the log has that beside each request's own
    failure: str = NULL  # the outcome of a failed record, if it was still demand
    unread_latency: str = NULL  # holds where a latency is there and is no number
    may_be_end: bool = False  # whether only the data can tell that `arrival` is not the reply's end
    skip: list[tuple[str, str]] = dataclasses.field(
        default_factory=list
    )  # the first condition that holds counts
    other_records: str = NULL  # holds for a record that has no counts because it is no request
    hash_block_size: int | None = None
    columns: Columns = dataclasses.field(default_factory=dict)  # what all this was taken from
    notes: list[str] = dataclasses.field(default_factory=list)  # what the user must know about this reading
    warnings: list[str] = dataclasses.field(default_factory=list)  # and about every run of the trace


NONE = "none"  # as a column, it turns a guess off
NAMES = {"tenant": "tenant", "model": "model", "session": "session", "id": "log_id"}
TIMED = ("arrival", "end", "first_token", "duration", "ttft", "think")  # each may carry a unit: duration_ms
FIELDS = (
    *TIMED,
    *(PROMPT, OUTPUT, CACHED, WRITTEN, REASONING, TOTAL, "running_total", "requests"),
    *("prompt_text", "output_text", "prompt_chars", "output_chars"),
    *(*NAMES, "trace", "span", "parent", "hash_ids"),
    *("status", "error", "success", "cache_hit", "endpoint", "streamed"),
    *("cost_usd", "replicas", "kv_cache_tokens"),
)
_LONG_ID = 16  # some servers draw a reply's id from a thousand


def parse_map(pairs: Sequence[str]) -> Columns:
    """The user's FIELD=COLUMN pairs."""
    columns: Columns = {}
    for pair in pairs:
        field, equals, column = (part.strip() for part in pair.partition("="))
        if not equals or not column:
            raise InputError(f"--map takes FIELD=COLUMN, such as prompt_tokens=usage.input, not {pair!r}.")
        stem, _, unit = field.lower().rpartition("_")
        timed = unit in MICROSECONDS and stem in TIMED
        name = stem if timed else field.lower()
        if name not in FIELDS:
            raise InputError(f"--map has no field {field!r}. The fields are: {', '.join(FIELDS)}.")
        columns |= {name: column} | ({f"{name}_unit": unit} if timed else {})
    return columns


def parts(record: Record, column: str) -> list[list[str]]:
    """A column's alternatives (a|b), each as the paths that it adds up (a+b)."""
    whole = [column] if (column,) in record.sampled else re.split(r"\s*\|\s*", column)
    return [[each] if (each,) in record.sampled else re.split(r"\s*\+\s*", each) for each in whole]


def checked(record: Record, told: Columns) -> Columns:
    """The user's columns, which must exist. A path may be as the file has it, container and all."""

    def located(field: str, path: str) -> str:
        if record.has_any(path):
            return path
        if found := next(filter(record.has, (path, f"{ENVELOPE}.{path}", path.partition(".")[2])), None):
            return found
        near = get_close_matches(path, record.paths, 1)
        hint = f"Did you mean {near[0]}?" if near else f"It has: {column_list(record)}."
        raise InputError(f"--map {field}: {record.table.name} has no column {path}. {hint}")

    return {
        field: column
        if column == NONE or field not in FIELDS
        else "|".join("+".join(located(field, path) for path in each) for each in parts(record, column))
        for field, column in told.items()
    }


def shown(record: Record, columns: Mapping[str, str]) -> dict[str, str]:
    """The columns that the sample has, as --map would name them."""
    found = {}
    for field in (field for field in FIELDS if columns.get(field, NONE) != NONE):
        sums = (
            "+".join(map(record.name, filter(record.has_any, each)))
            for each in parts(record, columns[field])
            if record.has_any(each[0])
        )
        if column := "|".join(dict.fromkeys(sums)):
            unit = columns.get(f"{field}_unit")
            found[f"{field}_{unit}" if unit and unit != unit_in_name(column) else field] = column
    return found


def map_line(columns: Mapping[str, str]) -> str:
    """Flags to paste and edit."""
    return " ".join(f"--map {shlex.quote(f'{field}={column}')}" for field, column in columns.items())


def column_list(record: Record) -> str:
    """The file's columns, for a message. Long names are left out, since they may be the text of a prompt."""
    names = [name for name in record.paths if len(name) < 60]
    return ", ".join(names[:40]) + (", ..." if len(names) > 40 else "")


def sums_refused(name: str, evidence: str) -> InputError:
    """The refusal of a usage report."""
    return InputError(
        f"Each record of {name} is the sum of many requests, not one request ({evidence}), so it shows "
        "neither their lengths nor their arrivals. Use an export with a row for each request: your "
        "gateway's log, OpenTelemetry spans, or the API's own responses. If each record is one request after "
        f"all, add:\n  {map_line({'requests': NONE})}"
    )


def apply(record: Record, fields: Fields, told: Columns) -> None:
    """Fill in the SQL for `fields.columns`."""
    paths = {field: parts(record, column) for field, column in fields.columns.items() if field in FIELDS}
    either = {field: [path for each in found for path in each] for field, found in paths.items()}
    for field in (PROMPT, OUTPUT, CACHED):
        setattr(fields, field, first_of(*(plus(*map(record.count, each)) for each in paths.get(field, []))))
    _add_parts(record, fields, either, told)
    for side in ("prompt", "output"):
        _count_text(record, fields, side, either)
    for field, attribute in NAMES.items():
        setattr(fields, attribute, record.text(*either.get(field, [])))
    fields.logged_usd, fields.logged_replicas, fields.logged_kv_tokens = (
        record.number(*either.get(field, [])) for field in ("cost_usd", "replicas", "kv_cache_tokens")
    )
    if "span" in paths:
        trace = f"coalesce({record.text(*either['trace'])} || '/', '') || " if "trace" in paths else ""
        fields.node, fields.parent = (
            trace + record.text(*either.get(field, [])) for field in ("span", "parent")
        )
        if "trace" in paths and "id" in paths and "id" not in told:
            fields.log_id = f"if(strlen({fields.log_id}) >= {_LONG_ID}, {fields.log_id}, NULL)"
        fields.log_id = first_of(fields.log_id, fields.node)
    if "hash_ids" in paths:
        fields.hash_ids = record.raw(*either["hash_ids"])
        prompt = either.get(PROMPT, [PROMPT])[0]
        fields.hash_block_size = _hash_block_size(
            record, prompt, either["hash_ids"][0], fields.hash_block_size
        )
        if fields.hash_block_size is None:
            raise InputError(
                f"Say how many tokens a hash of {record.table.name} covers, with --hash-block-size."
            )
    _apply_times(record, fields, paths, either)


def _add_parts(record: Record, fields: Fields, paths: dict[str, list[str]], told: Columns) -> None:
    """Add the cached and reasoning tokens that a record's total shows to be missing from its counts."""
    sums = parts(record, fields.columns[TOTAL]) if TOTAL in paths else []
    total = first_of(*(plus(*(record.number(path, whole=True) for path in each)) for each in sums))
    written, reasoning, fields.running_total = (
        record.number(*paths.get(field, []), whole=True) for field in (WRITTEN, REASONING, "running_total")
    )
    fields.stated_total = total
    if told.get(OUTPUT) == NONE and total != NULL:
        fields.output_tokens = f"{total} - ({fields.prompt_tokens})"
    prompt, output = fields.prompt_tokens, fields.output_tokens
    cache = plus("0", fields.cached_tokens, written)
    if PROMPT not in told and cache != "0":
        gap = f"{total} - ({prompt}) - ({output})"
        shown = [] if total == NULL else [f"{gap} IN ({cache}, {plus(cache, reasoning)})"]
        if any("cached" not in plain(path) for field in (CACHED, WRITTEN) for path in paths.get(field, [])):
            shown.append(f"{cache} > {prompt}")  # only OpenAI's word promises that they are inside
        if shown:
            fields.prompt_tokens = record.once(f"{prompt} + if({' OR '.join(shown)}, {cache}, 0)")
    if OUTPUT not in told and NULL not in (total, reasoning):
        gap = f"{total} - ({fields.prompt_tokens}) - coalesce({output}, 0)"
        fields.output_tokens = (
            f"if({gap} = {reasoning} AND {reasoning} > 0, coalesce({output}, 0) + {reasoning}, {output})"
        )


def _count_text(record: Record, fields: Fields, side: str, paths: dict[str, list[str]]) -> None:
    options, name = record.options, record.table.name
    texts, lengths = paths.get(f"{side}_text"), paths.get(f"{side}_chars")
    if texts and options.tokenizer:
        counted = plus(*(f"count_tokens({record.raw(path)})" for path in texts))
        fields.columns.pop(f"{side}_chars", None)
        fields.notes.append(
            f"Text was counted with {options.tokenizer}. The counts leave out the chat template, "
            "and any images, tool definitions and reasoning that the text does not hold."
        )
    elif lengths and options.chars_per_token:
        characters = plus(*map(record.count, lengths))
        counted = f"greatest(round(({characters}) / {options.chars_per_token:e}), sign({characters}))"
        fields.columns.pop(f"{side}_text", None)
        fields.warnings.append(diagnostics.TOKENS_ESTIMATED(ratio=options.chars_per_token))
    elif f"{side}_tokens" in paths:
        return
    elif lengths:
        both = paths.get("prompt_chars", []) + paths.get("output_chars", [])
        raise InputError(
            f"In {name}, {' and '.join(both)} count characters, not tokens. Count the text with --tokenizer "
            "MODEL if the log has it, or give --chars-per-token (about 4 for English) for an estimate. If "
            f"it has counts of tokens, name them:\n  {map_line({PROMPT: 'COLUMN', OUTPUT: 'COLUMN'})}"
        )
    elif texts:
        missing = {field: "COLUMN" for field in (PROMPT, OUTPUT) if field not in paths}
        raise InputError(
            f"{name} has text in {texts[0]} and no count of its tokens. Count it with --tokenizer MODEL (it "
            f"needs the tokenizer extra), or name a count:\n  {map_line(missing)}"
        )
    else:
        return
    setattr(fields, f"{side}_tokens", first_of(getattr(fields, f"{side}_tokens"), counted))


def _apply_times(
    record: Record, fields: Fields, paths: dict[str, list[list[str]]], either: dict[str, list[str]]
) -> None:
    columns = fields.columns

    def milliseconds(field: str) -> str:
        if field in paths and any(map(has_unit, record.values(*either[field])[:1])):
            return record.once(written_ms(record.raw(*either[field])))
        if field not in paths or (number := record.number(*either[field])) == NULL:
            return NULL
        if not (unit := columns.get(f"{field}_unit") or unit_in_name(columns[field])):
            raise InputError(
                f"{record.table.name}: {columns[field]} may be seconds or milliseconds. Say which with "
                f"{map_line({f'{field}_s': columns[field]})} or {map_line({f'{field}_ms': columns[field]})}."
            )
        return f"({number} * {MICROSECONDS[unit] / 1e3:e})"

    def moment(field: str) -> Time | None:
        if field not in paths:
            return None
        if len(paths[field][0]) == 1:
            present = [path for path in either[field] if record.has(path)] or either[field][:1]
            return record.time(*present, unit=columns.get(f"{field}_unit", columns.get("arrival_unit")))
        text = " || ' ' || ".join(map(record.raw, either[field]))  # a date and a time of day
        where = f"{record.table.name}, column {columns[field]}"
        return record.written_time(f"({text})", record.values(either[field][0]), where)

    def since(start: Time | None, end: Time | None) -> str:
        return f"({end.sql} - {start.sql}) / 1e3" if start and end and start.dated == end.dated else NULL

    start, end, duration = moment("arrival"), moment("end"), milliseconds("duration")
    if start is None and end is not None:
        if duration == NULL:
            raise InputError(
                f"{record.table.name} has end times ({columns['end']}) but no arrivals. Name the duration "
                "with --map duration_ms=COLUMN or duration_s=COLUMN, or accept them with "
                f"{map_line({'arrival': columns['end']})}."
            )
        start = Time(
            f"({end.sql} - if({duration} BETWEEN 0 AND 1e12, {duration} * 1e3, NULL)::BIGINT)", end.dated
        )
    fields.arrival = start
    fields.logged_e2e_ms = first_of(duration, since(start, end))
    fields.logged_ttft_ms = first_of(milliseconds("ttft"), since(start, moment("first_token")))
    read = {"duration": duration, "ttft": milliseconds("ttft")}
    if unread := [record.unreadable(sql, *either[field]) for field, sql in read.items() if sql != NULL]:
        fields.unread_latency = f"nullif({' OR '.join(unread)}, false)"
    if "streamed" in paths and NULL not in (fields.logged_ttft_ms, fields.logged_e2e_ms):
        streamed = record.matches(either["streamed"][0], "^(true|t|yes|1)$")
        ttft = record.once(fields.logged_ttft_ms)  # a reply that comes whole has no first token
        fields.logged_ttft_ms = f"if({streamed} OR {ttft} < 0.99 * {fields.logged_e2e_ms}, {ttft}, NULL)"
    if (think := milliseconds("think")) != NULL:
        fields.think_s = f"{think} / 1e3"


_BLOCK_SIZES = [1 << power for power in range(13)]


def _hash_block_size(record: Record, prompt: str, hashes: str, usual: int | None) -> int | None:
    """The user's size; else the format's `usual` one, unless the counts of hashes show another."""
    pairs = [
        (int(tokens), len(ids) if isinstance(ids, list) else ids.count(",") + 1)
        for tokens, ids in zip(record.numbers(prompt), record.column(hashes), strict=True)
        if tokens is not None and isinstance(ids, list | str) and ids not in ([], "[]")
    ]
    stated = record.options.hash_block_size

    def share(size: int, *, exact: bool) -> float:
        fits = ((tokens // size if exact else 0) <= count <= -(-tokens // size) for tokens, count in pairs)
        return sum(fits) / len(pairs)

    if not pairs or stated:
        return stated or usual
    fitting = [size for size in _BLOCK_SIZES if share(size, exact=True) > 0.9]
    if len(fitting) == 1 and usual not in fitting:
        return fitting[0]
    if usual and share(usual, exact=False) > 0.9:
        return usual
    raise InputError(
        f"{record.table.name} has {pairs[0][1]} hashes for a prompt of {pairs[0][0]} tokens, and does not "
        "show how many tokens a hash covers. Say it with --hash-block-size."
    )

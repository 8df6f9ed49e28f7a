"""Fields from named columns: what `--map` says, and what is guessed for a table of unknown layout."""

import re
from collections.abc import Sequence
from difflib import get_close_matches

from tracefit.replay.errors import InputError
from tracefit.replay.traces.formats.base import FAILED, Fields, elapsed_ms
from tracefit.replay.traces.formats.hashes import block_size
from tracefit.replay.traces.record import NULL, Record, first_of, plus
from tracefit.replay.traces.times import MICROSECONDS, Time, unit_in_name

COUNTS = ("prompt_tokens", "output_tokens", "cached_tokens")
NAMES = {"tenant": "tenant", "model": "model", "session": "session", "id": "log_id"}
TIMED = ("arrival", "end", "duration", "ttft", "think")  # each may carry a unit, as in duration_ms
FIELDS = (*TIMED, *COUNTS, *NAMES, "hash_ids", "status", "prompt_text", "output_text")
_ALIASES = {
    "time": "arrival",
    "timestamp": "arrival",
    "arrived_at": "arrival",
    "end_time": "end",
    "e2e": "duration",
    "latency": "duration",
    "prompt": "prompt_tokens",
    "input_tokens": "prompt_tokens",
    "output": "output_tokens",
    "completion_tokens": "output_tokens",
    "request_id": "id",
}
_FAILURES = "^([45]\\d\\d(\\D|$)|err|fail|time_?d?_?out|cancel|abort|rate_?limit|throttl)"

Columns = dict[str, tuple[str, str | None]]  # field -> its column, and the unit that the field's name gave


def parse_map(pairs: Sequence[str]) -> Columns:
    """The user's FIELD=COLUMN pairs."""
    columns: Columns = {}
    for pair in pairs:
        field, equals, column = (part.strip() for part in pair.partition("="))
        if not equals or not column:
            raise InputError(f"--map takes FIELD=COLUMN, such as prompt_tokens=usage.input, not {pair!r}.")
        stem, _, unit = field.lower().rpartition("_")
        timed = unit in MICROSECONDS and _ALIASES.get(stem, stem) in TIMED
        name = stem if timed else field.lower()
        if (name := _ALIASES.get(name, name)) not in FIELDS:
            raise InputError(f"--map has no field {field!r}. The fields are: {', '.join(FIELDS)}.")
        columns[name] = column, unit if timed else None
    return columns


def column_list(record: Record) -> str:
    """The file's columns, for a message. Long names are left out, since they may be the text of a prompt."""
    names = [name for keys in record.sampled if len(name := ".".join(keys)) < 60]
    return ", ".join(names[:40]) + (", ..." if len(names) > 40 else "")


def apply(record: Record, columns: Columns, fields: Fields) -> None:
    """Take these fields from these columns, in place of what the format gave."""
    paths = {field: _paths(record, field, column) for field, (column, _) in columns.items()}
    for field in COUNTS:
        if field in paths:
            setattr(fields, field, plus(*map(record.count, paths[field])))
    for field, attribute in NAMES.items():
        if field in paths:
            setattr(fields, attribute, record.text(*paths[field]))
    for side in ("prompt", "output"):
        if f"{side}_text" in paths:
            _count_text(record, fields, side, paths[f"{side}_text"])
    if "status" in paths:
        fields.skip[FAILED] = f"regexp_matches({record.word(*paths['status'])}, '{_FAILURES}')"
    if "hash_ids" in paths:
        prompt = paths.get("prompt_tokens", ["prompt_tokens"])[0]
        fields.hash_ids = record.raw(*paths["hash_ids"])
        fields.hash_block_size = block_size(record, prompt, paths["hash_ids"][0], fields.hash_block_size)
        if fields.hash_block_size is None:
            raise InputError(
                f"Say how many tokens a hash of {record.table.name} covers, with --hash-block-size."
            )
    _apply_times(record, columns, paths, fields)


def _apply_times(record: Record, columns: Columns, paths: dict[str, list[str]], fields: Fields) -> None:
    def milliseconds(field: str) -> str:
        column, unit = columns[field]
        if not (unit := unit or unit_in_name(column)):
            raise InputError(
                f"{record.table.name}: {column} may be seconds or milliseconds. "
                f"Say which with --map {field}_s={column} or --map {field}_ms={column}."
            )
        return f"({record.number(*paths[field])} * {MICROSECONDS[unit] / 1e3:e})"

    def moment(field: str) -> Time | None:
        if len(paths[field]) == 1:
            return record.time(*paths[field], unit=columns[field][1])
        text = " || ' ' || ".join(map(record.raw, paths[field]))  # a date and a time of day
        where = f"{record.table.name}, column {columns[field][0]}"
        return record.written_time(f"({text})", record.values(paths[field][0]), where)

    if "duration" in paths:
        fields.logged_e2e_ms = milliseconds("duration")
    if "ttft" in paths:
        fields.logged_ttft_ms = milliseconds("ttft")
    if "think" in paths:
        fields.think_s = f"{milliseconds('think')} / 1e3"
    if "arrival" in paths:
        fields.arrival = moment("arrival")
    if "end" not in paths or (end := moment("end")) is None:
        return
    if "arrival" in paths:
        fields.logged_e2e_ms = first_of(fields.logged_e2e_ms, elapsed_ms(fields.arrival, end))
    elif fields.logged_e2e_ms != NULL:
        duration = fields.logged_e2e_ms
        fields.arrival = Time(
            f"({end.sql} - if({duration} BETWEEN 0 AND 1e12, {duration} * 1e3, NULL)::BIGINT)", end.dated
        )
    else:
        raise InputError(
            f"{record.table.name} has end times ({columns['end'][0]}) but no arrivals. Name the "
            "duration with "
            "--map duration_ms=COLUMN or duration_s=COLUMN, or accept them with --map "
            f"arrival={columns['end'][0]}."
        )


def _paths(record: Record, field: str, column: str) -> list[str]:
    paths = [column] if "+" not in column or (column,) in record.sampled else re.split(r"\s*\+\s*", column)
    for path in paths:
        in_list = re.match(r"(.+?)\.\d+(\.|$)", path)  # the sample does not look into lists
        if not record.has(path) and not (in_list and record.has(in_list[1])):
            near = get_close_matches(path, [".".join(keys) for keys in record.sampled], 1)
            hint = f"Did you mean {near[0]}?" if near else f"It has: {column_list(record)}."
            raise InputError(f"--map {field}: {record.table.name} has no column {path}. {hint}")
    return paths


def _count_text(record: Record, fields: Fields, side: str, paths: list[str]) -> None:
    if not record.options.tokenizer:
        raise InputError(
            f"{record.table.name} has text in {paths[0]} and no count of its tokens. Count it with "
            "--tokenizer MODEL (it needs the tokenizer extra), or name a count with --map "
            f"{side}_tokens=COLUMN."
        )
    counted = plus(*(f"count_tokens({record.raw(path)})" for path in paths))
    setattr(fields, f"{side}_tokens", first_of(getattr(fields, f"{side}_tokens"), counted))
    fields.notes.append(
        f"Text was counted with {record.options.tokenizer}. The counts leave out the chat template, "
        "and any images, tool definitions and reasoning that the text does not hold."
    )

"""From records to requests. A format is a table in formats.toml, with code only in special cases."""

import re
import tomllib
from importlib.resources import files
from typing import Any

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.formats import guessed, mapping, outcomes, usage
from tracefit.replay.traces.formats.guessed import may_be_end
from tracefit.replay.traces.formats.mapping import Fields, Format
from tracefit.replay.traces.formats.special_cases import ADJUSTMENTS
from tracefit.replay.traces.record import Record

_CONTAINERS = ("csv", "tsv", "json", "jsonl", "parquet", "xlsx")  # these are seen from a file's bytes


def _load() -> list[Format]:
    rows: dict[str, dict[str, Any]] = tomllib.loads(
        files(__name__).joinpath("formats.toml").read_text("utf-8")
    )
    for key, row in rows.items():
        like = rows.get(row.pop("like", ""), {})
        columns = mapping.parse_map([f"{field}={column}" for field, column in row.get("map", {}).items()])
        row |= like | {"name": key} | row | {"map": like.get("map", {}) | columns}
    return [Format(**row) for row in rows.values()]


FORMATS = _load()
TABLE = FORMATS[-1]


def named(name: str | None) -> list[Format]:
    """The layouts of the format that the user asked for, or all."""
    wanted = TABLE.name if name and name.lower() in _CONTAINERS else name
    if found := [each for each in FORMATS if not wanted or each.name == wanted.lower()]:
        return found
    names = sorted({each.name for each in FORMATS})
    raise InputError(f"There is no format {name!r}. Choose from: {', '.join(names)}.")


def interpret(record: Record) -> tuple[Format, Fields]:
    """The table's format, and the SQL that makes requests of its records."""
    table, options = record.table, record.options
    candidates = named(options.format)
    detected = _detect(record, candidates)
    found, told = detected or candidates[-1], mapping.parse_map(options.map)
    fields = Fields(hash_block_size=found.hash_block_size, notes=[found.note] if found.note else [])
    known = dict(found.map)
    if "end" in told:
        known.pop("arrival", None)
    if found.guess or not record.has_any(known.get("arrival", "")):
        known = {
            field: column
            for field, column in known.items()
            if record.has_any(known.get(field.removesuffix("_unit"), ""))
            or not (found.guess or field.startswith("arrival"))
        }
    told = mapping.checked(record, told)
    known = {field: column for field, column in known.items() if field.removesuffix("_unit") not in told}
    columns = usage.find(record, found, known | told, fields) | known | told
    columns = guessed.complete(record, found, columns, fields)
    columns |= outcomes.find(record, columns, told, everywhere=found.guess)
    fields.columns = {field: column for field, column in columns.items() if column != mapping.NONE}
    fields.skip[:0] = [
        (reason, re.sub(r"\{(.+?)\}", lambda match: record.word(match[1]), condition))
        for reason, condition in found.skip.items()
    ]
    mapping.apply(record, fields, told)
    if adjust := ADJUSTMENTS.get(found.name):
        adjust(record, fields)
    outcomes.apply(record, found, fields)
    guessed_time = found.may_be_end or (found.guess and "arrival" not in known)
    fields.may_be_end = guessed_time and "arrival" not in told and may_be_end(fields.columns)
    if not (detected or record.has_counts):
        raise InputError(
            f"{table.name} lacks the fields of the {found.name} format. Leave out --format, or name its "
            f"columns with --map. They are: {mapping.column_list(record)}."
        )
    if found.guess:
        guessed.note_guesses(record, found, told, fields)
    return found, fields


def _detect(record: Record, candidates: list[Format]) -> Format | None:
    """The first format that fits. Its fields may be under one key, where a shipper put them."""

    def holds(condition: str) -> bool:
        path, _, value = condition.partition("=")
        if path == "JSON":
            return record.table.delimiter is None
        return value in record.values(path) if value else record.has(path)

    for nested in (False, True):
        for found in candidates:
            for conditions in map(str.split, found.detect):
                if not conditions:
                    roots: list[tuple[str, ...]] = [()] if nested else []
                elif nested:
                    roots = [] if found.reply else record.parents_of(conditions[0].partition("=")[0])
                else:
                    roots = [()]
                for root in roots:
                    record.start_at(root)
                    if all(map(holds, conditions)):
                        return found
    record.start_at(())
    return None

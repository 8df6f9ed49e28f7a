"""A record's fields by name, as SQL. Formats are written against this, so each reads every kind of file."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from statistics import mode
from typing import Any

import duckdb

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.sql import identifier, literal
from tracefit.replay.traces import spellings
from tracefit.replay.traces.options import ReadOptions
from tracefit.replay.traces.spellings import Time
from tracefit.replay.traces.table import LogTable, parse_record
from tracefit.replay.traces.vocabulary import plain

Keys = tuple[str, ...]  # the path to a field

NULL = "NULL"
MAX_COUNT = 2**31 - 1
_MAX_DEPTH = 6
_MAX_PATHS = 5000
_NO_NAME = ("", "-", "null", "none", "\\n", "\\\\n")
_NOTHING = (*_NO_NAME, "nan", "na", "n/a", "#n/a", "<na>")


def first_of(*expressions: str) -> str:
    """SQL for the first expression that is not null."""
    present = [expression for expression in dict.fromkeys(expressions) if expression != NULL]
    return f"coalesce({', '.join(present)})" if len(present) > 1 else (present or [NULL])[0]


def plus(base: str, *extras: str) -> str:
    """SQL for a count plus those of its extras that the record has."""
    added = [
        f"coalesce(try_cast({extra} AS BIGINT), 0)" for extra in extras if extra != NULL and base != NULL
    ]
    return " + ".join([base, *added])


def _walk(record: dict[str, Any], above: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    for key, value in record.items():
        if key and "\0" not in key:
            yield (*above, key), value
            inner = parse_record(value) if isinstance(value, str) and value.startswith("{") else value
            if isinstance(inner, dict) and len(above) < _MAX_DEPTH:
                yield from _walk(inner, (*above, key))


class Record:
    """Each accessor takes dotted paths, tries them in turn, and gives `NULL` if the file can have none."""

    def __init__(self, table: LogTable, options: ReadOptions, partitions: dict[str, str | None]) -> None:
        """Sample a table.

        `partitions` are columns from its folders' names, which its own columns override.
        """
        self.table, self.options = table, options
        own = {plain(name) for record in table.sample[:50] for name in record} if partitions else set()
        self._partitions = {name: value for name, value in partitions.items() if plain(name) not in own}
        self.sampled: dict[Keys, list[Any]] = {}
        self._rows: list[dict[Keys, Any]] = []
        for record in table.sample:
            self._rows.append(row := {})
            for keys, value in _walk(record | self._partitions):
                if keys in self.sampled or len(self.sampled) < _MAX_PATHS:
                    values = self.sampled.setdefault(keys, [])
                    if value is not None and not (
                        isinstance(value, str) and value.lower() in (*_NO_NAME, "nan")
                    ):
                        values.append(value)
                        row[keys] = value
        self.paths = [".".join(keys) for keys in self.sampled]
        self._names = {plain(".".join(keys)): keys for keys in reversed(self.sampled)}
        self._names.update({".".join(keys): keys for keys in reversed(self.sampled)})
        self._root: Keys = ()
        self._numbers: dict[tuple[Keys | None, ...], list[float | None]] = {}
        self._raw: dict[Keys, str] = {}
        self._steps: dict[str, str] = {}  # SQL -> the name of its value, so that each is computed once
        self._native_numbers: set[str] = set()
        self._bad_counts: list[str] = []
        self.has_counts = False  # whether the sample has a field of any count that was asked for

    def find(self, path: str) -> Keys | None:
        """The sampled field of that name. *NAME is the first whose path ends in NAME."""
        names = [".".join([*self._root, path]), path] if self._root else [path]
        if path.startswith("*") and path not in self._names:
            ending = plain(path)
            names = [name for name in self.paths if plain(name).endswith(ending) and self.values(name)][:1]
        found = (self._names.get(spelling) for name in names for spelling in (name, plain(name) or name))
        return next(filter(None, found), None) if path else None

    def name(self, path: str) -> str:
        """The field's name as the file spells it."""
        return ".".join(self.find(path) or [path])

    def parents_of(self, path: str) -> list[Keys]:
        """The objects that have a field of that name."""
        ending, size = plain(path), path.count(".") + 1
        split = (".".join(keys).split(".") for keys in self.sampled)
        return [
            tuple(keys[:-size])
            for keys in split
            if len(keys) > size and plain("".join(keys[-size:])) == ending
        ]

    def start_at(self, root: Keys) -> None:
        """Look for every field under this object first."""
        self._root = root
        self.paths = [".".join(keys).removeprefix(".".join([*root, ""])) for keys in self.sampled]

    def has_any(self, column: str) -> bool:
        """Whether the sample has one of the fields in a|b or a+b."""
        paths = re.split("[|+]", column)  # the sample does not look into lists
        return any(self.has(path) or self.has(re.sub(r"\.\d+(\..*|$)", "", path)) for path in paths)

    def column(self, path: str) -> list[Any]:
        """The field's value, or None, in each sampled record."""
        keys = self.find(path) or ()
        return [row.get(keys) for row in self._rows]

    def numbers(self, *paths: str) -> list[float | None]:
        """The first of these fields that is a number, for each sampled record."""
        if (key := tuple(map(self.find, paths))) not in self._numbers:
            found: list[float | None] = [None] * len(self._rows)
            for path in filter(self.values, reversed(paths)):
                mark = spellings.proven_mark(self.values(path)) or self._told_mark or self._file_mark
                for row, value in enumerate(self.column(path)):
                    if spellings.is_number(value) and math.isfinite(
                        number := spellings.to_float(value, mark)
                    ):
                        found[row] = number
            self._numbers[key] = found
        return self._numbers[key]

    def has(self, *paths: str) -> bool:
        """Whether the sample has all of these fields."""
        return all(self.find(path) for path in paths)

    def values(self, *paths: str) -> list[Any]:
        """The sampled values of these fields, without the empty ones."""
        return [value for path in paths for value in self.sampled.get(self.find(path) or (), [])]

    def raw(self, *paths: str) -> str:
        """The text as it stands; JSON for a nested value."""
        return first_of(*map(self._column, paths))

    def text(self, *paths: str) -> str:
        """A name or an id. The words that stand for nothing are null."""
        columns = [column for column in map(self._trimmed, paths) if column != NULL]
        return first_of(*(self.once(f"if({_is_among(c, _NO_NAME)}, NULL, {c})") for c in columns))

    def word(self, *paths: str) -> str:
        """SQL for a field's text in lower case, for comparing."""
        text, usual = f"{self.raw(*paths)}::VARCHAR", self._usual(*paths)
        return self.once(
            f"if({text} = {literal(usual)}, {literal(usual.strip().lower())}, lower(trim({text})))"
        )

    def matches(self, path: str, pattern: str) -> str:
        """SQL for whether a field's text, in lower case, matches the pattern."""
        if (text := self.raw(path)) == NULL:
            return NULL
        usual, test = self._usual(path), f"regexp_matches(lower(trim({text})), {literal(pattern)})"
        return f"if({text} = {literal(usual)}, {bool(re.search(pattern, usual.strip().lower()))}, {test})"

    def number(self, *paths: str, whole: bool = False) -> str:
        """A finite DOUBLE."""
        numbers = [number for path in paths if (number := self._number(path, whole=whole)) != NULL]
        return first_of(*(f"if(isfinite({number}), {number}, NULL)" for number in numbers))

    def count(self, *paths: str) -> str:
        """A count of tokens. A value that is there and is no count makes the line bad."""
        counts = []
        for path in paths:
            if (number := self._number(path, whole=True)) != NULL:
                valid = f"{number} BETWEEN 0 AND {MAX_COUNT} AND {number} = trunc({number})"
                counts.append(count := self.once(f"if({valid}, {number}::INTEGER, NULL)"))
                absent = _is_among(self._column(path), _NOTHING)
                self.has_counts |= self.has(path.split(".")[0]) or self.has(path)
                self._bad_counts.append(f"if({count} IS NULL, NOT {absent}, false)")
        return first_of(*counts)

    def unreadable(self, value: str, *paths: str) -> str:
        """SQL: the field has something, and yet `value`, which was read from it, is null."""
        return f"if({value} IS NULL, NOT {_is_among(self.raw(*paths), _NOTHING)}, false)"

    def time(self, *paths: str, unit: str | None = None) -> Time | None:
        """A moment. `unit` is the format's own for numbers that are not dates."""
        if (text := self.raw(*paths)) == NULL:
            return None
        values = self.values(*paths)
        numbers = [value for value in values if spellings.is_number(value)]
        where = self._where(next((path for path in paths if self.has(path)), paths[0]))
        if 2 * len(numbers) > len(values) and not re.match(
            spellings.COMPACT_TIME + r"(\D|$)", str(numbers[0])
        ):
            if re.fullmatch(r"\d([.,]\d{1,5})?E\+\d\d", str(numbers[0])):
                raise InputError(
                    f"{where} was rounded to {numbers[0]} by a spreadsheet. Use the original log."
                )
            mark = self._mark(where, numbers, whole=False) or "."
            number = self._time_number(text, values, mark)
            sample = [spellings.to_float(value, mark) for value in numbers]
            usual = spellings.unit_in_name(where.rpartition(", column ")[2]) or unit
            time = spellings.numeric_time(where, number, sample, self.options.time_unit, usual)
            if time.dated and len(numbers) < len(values):
                return Time(self.once(first_of(time.sql, self.written_time(text, values, where).sql)))
            return Time(self.once(time.sql), time.dated)
        return self.written_time(text, values, where)

    def written_time(self, text: str, values: list[Any], where: str) -> Time:
        """A moment from SQL text that is a date and time, or now and then a number since 1970."""
        order = self.options.date_order or self._date_order(text, values, where)
        iso = self.once(spellings.iso_time(text, self.options.timezone))
        other = first_of(spellings.epoch_sql(f"try_cast({text} AS DOUBLE)"), spellings.respelled(text, order))
        return Time(self.once(f"if({iso} >= 0 OR {text} IS NULL, {iso}, {other})"))

    @property
    def bad_count(self) -> str:
        """SQL: one of the counts that were asked for cannot be read."""
        return " OR ".join(dict.fromkeys(self._bad_counts)) or "false"

    def emptiness(self) -> tuple[str, str]:
        """SQL: the record is not whole; and it is, but has none of the fields that were asked for."""
        asked = self._columns()
        others = (next(iter(row)) for row in self._rows if row and not any((name,) in row for name in asked))
        others = (keys for keys in others if keys[0] not in self._partitions)
        for keys in list(dict.fromkeys(others))[:10] if self.table.delimiter is None else ():
            self._raw.setdefault(keys[:1], f"r{len(self._raw)}")
        nulls = [f"c{index} IS NULL" for index in range(len(self._columns()))]
        return " AND ".join(nulls), " AND ".join(nulls[: len(asked)]) if len(nulls) > len(asked) else NULL

    def query(self) -> str:
        """The table, with every value that was asked for."""
        query = select_fields(self.table, self._raw, self.sampled, self._native_numbers)
        for sql, name in self._steps.items():
            query = f"SELECT *, {sql} AS {name} FROM ({query})"
        return query

    def _columns(self) -> list[str]:
        return list(dict.fromkeys(keys[0] for keys in self._raw))

    def _time_number(self, text: str, values: list[Any], mark: str) -> str:
        """SQL for a time that is a number. JSON's own numbers are read directly, which is faster."""
        top_level = any(name == text and len(keys) == 1 for keys, name in self._raw.items())
        if top_level and not self.table.fixed_columns and not any(isinstance(v, str) for v in values):
            self._native_numbers.add(text)
            return f"{text}_number"
        return self.once(spellings.number_sql(text, mark))

    def _trimmed(self, path: str) -> str:
        """SQL for a field without its padding. Trimming is slow, so only padded fields get it."""
        column, values = self._column(path), self.values(path)
        padded = any(isinstance(value, str) and value != value.strip() for value in values)
        if column != NULL and self.table.delimiter and self.table.fixed_columns:
            return f"if(prefix({column}, ' ') OR suffix({column}, ' '), trim({column}), {column})"
        if values and all(isinstance(value, str) and value[0] == value[-1] == '"' for value in values):
            return f"""trim({column}, '"')"""  # MLflow writes each attribute as JSON
        return f"trim({column})" if padded else column

    def _usual(self, *paths: str) -> str:
        """The most common text, for which most rows then need no work."""
        texts = (str(value).lower() if isinstance(value, bool) else value for value in self.values(*paths))
        return mode(
            [str(text) for text in texts if isinstance(text, str | int) and len(str(text)) < 60] or [""]
        )

    def once(self, sql: str) -> str:
        """A name for a value, so that it is computed once."""
        return self._steps.setdefault(sql, f"v{len(self._steps)}")

    def _where(self, path: str) -> str:
        return f"{self.table.name}, column {self.name(path)}"

    def _column(self, path: str) -> str:
        keys = self.find(path)
        if keys and keys[0] in self._partitions:
            value = self._partitions[keys[0]]
            return "NULL::VARCHAR" if value is None else f"{literal(value)}::VARCHAR"
        if keys is None:  # it may still come after the sample
            names = [*self._root, *path.split(".")]
            size = next((n for n in range(len(names) - 1, 0, -1) if self.has(".".join(names[:n]))), 0)
            if path[:1] in "*" or (not size and (self.table.fixed_columns or self.table.delimiter)):
                return NULL
            taken = (column for column in self._columns() if column.lower() == names[0].lower())
            known = self.find(".".join(names[:size])) or (next(taken, names[0]),)
            keys = (*known, *names[size or 1 :])
        for size in range(len(keys) - 1, 1, -1):  # JSON inside the text of a nested field
            if any(isinstance(value, str) and value[0] == "{" for value in self.sampled.get(keys[:size], [])):
                text = self._column(".".join(keys[:size]))
                return self.once(f"try(json_extract_string({text}, {literal(pointer(keys[size:]))}))")
        return self._raw.setdefault(keys, f"r{len(self._raw)}")

    def _number(self, path: str, *, whole: bool) -> str:
        if (text := self._column(path)) == NULL:
            return NULL
        mark = self._mark(self._where(path), self.values(path), whole=whole)
        return self.once(spellings.number_sql(text, mark if whole else mark or "."))

    def _mark(self, where: str, values: list[Any], *, whole: bool) -> str | None:
        return self._told_mark or spellings.column_mark(where, values, self._file_mark, whole=whole)

    @property
    def _told_mark(self) -> str | None:
        return {"point": ".", "comma": ",", None: None}[self.options.decimal]

    @cached_property
    def _file_mark(self) -> str | None:
        if self.table.delimiter is None:
            return "."
        cells = (value for keys, values in self.sampled.items() if len(keys) == 1 for value in values)
        return spellings.proven_mark(cells) or ("." if self.table.delimiter == "," else None)

    def _date_order(self, text: str, values: list[Any], where: str) -> str | None:
        """The order of day and month, judged on every row, since a log may reach the 13th only late."""
        example = next((str(value) for value in values if re.match(spellings.NUMERIC_DATE, str(value))), None)
        if example is None:
            return None
        first, second = (
            f"max(try_cast(regexp_extract({text}, {literal(spellings.NUMERIC_DATE)}, {group}) AS INT))"
            for group in (1, 3)
        )
        with duckdb.connect() as db:
            (largest,) = db.execute(f"SELECT {first}, {second} FROM ({self.query()})").fetchall()
        return spellings.date_order(where, largest[0] or 0, largest[1] or 0, example)


def _is_among(text: str, words: tuple[str, ...]) -> str:
    return f"if(strlen({text}) > 4, false, lower(trim({text})) IN ({', '.join(map(literal, words))}))"


def select_fields(
    table: LogTable, names: Mapping[Keys, str], sampled: Mapping[Keys, list[Any]], numbers: Collection[str]
) -> str:
    """A query with each field as text under its name, beside the columns c0, c1, ... that hold them.

    The fields in `numbers` also come as a DOUBLE, under their name plus `_number`.
    """
    types: dict[str, str] = {}
    parsed, chosen = ["*"], ["*"]
    for index, column in enumerate(dict.fromkeys(keys[0] for keys in names)):
        own = names.get((column,))
        nested = {keys: name for keys, name in names.items() if keys[0] == column and len(keys) > 1}
        types[column] = "DOUBLE" if own in numbers else "VARCHAR"
        if own:
            chosen.append(
                f"c{index}::VARCHAR AS {own}" + (f", c{index} AS {own}_number" if own in numbers else "")
            )
        if not nested:
            continue
        if not table.fixed_columns and (struct := _struct((column,), [*names], sampled)):
            types[column] = struct
            chosen += [
                f"c{index}.{'.'.join(map(identifier, keys[1:]))} AS {name}" for keys, name in nested.items()
            ]
        else:  # JSON inside text: one call, so that it is parsed once
            pointers = ", ".join(literal(pointer(keys[1:])) for keys in nested)
            parsed.append(f"try(json_extract_string(c{index}::VARCHAR, [{pointers}])) AS j{index}")
            chosen += [f"j{index}[{place}] AS {name}" for place, name in enumerate(nested.values(), 1)]
    return f"SELECT {', '.join(chosen)} FROM (SELECT {', '.join(parsed)} FROM ({table.scan(types)}))"


def _struct(path: Keys, wanted: list[Keys], sampled: Mapping[Keys, list[Any]]) -> str | None:
    """The type of the wanted fields under `path`, if the sample shows plain objects all the way to them."""
    children = list(dict.fromkeys(k[len(path)] for k in wanted if k[: len(path)] == path and k != path))
    if not children:
        return "VARCHAR"
    distinct = len({child.lower() for child in children}) == len(children)  # SQL's names ignore case
    objects = all(isinstance(value, dict) for value in sampled.get(path, []))
    if (
        path in wanted
        or not distinct
        or not objects
        or any(child.isdigit() or not child for child in children)
    ):
        return None
    members = [_struct((*path, child), wanted, sampled) for child in children]
    if None in members:
        return None
    return (
        f"STRUCT({', '.join(f'{identifier(c)} {kind}' for c, kind in zip(children, members, strict=True))})"
    )


def pointer(keys: Keys) -> str:
    """The path as a JSON pointer."""
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)

"""JSON that holds records: API pages, search and query results, and tracing exports."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from tracefit.replay.traces import vocabulary
from tracefit.replay.traces.spellings import is_number
from tracefit.replay.traces.vocabulary import plain

# Gives the records of a document that a format knows, and None for any other.
Unpack = Callable[[dict[str, Any]], list[dict[str, Any]] | None]
Path = tuple[str, ...]

ENVELOPE = "envelope"  # the key under which a record has the fields of what held it


def _keys(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Keys, without case or punctuation, of lists that always hold records,
_RECORDS = _keys(
    "resourcespans scopespans instrumentationlibraryspans spans resourcelogs scopelogs logrecords "
    "observations hits logevents"
)
# that do at the top of a page,
_PAGES = _keys("data results records items logs requests rows batches traces")
# and that do even beside counts, which are then their sum.
_PARTS = _keys("spans observations requests calls llmcalls results records children childruns steps turns")
_BODIES = _keys("input inputs output outputs request attributes")  # their lists repeat earlier calls
_SETTINGS = _keys("config settings spec args params parameters")  # their lengths are asked for, not served
_SUM = re.compile(r"accumulated|cumulative|total|stats|summary|model_?usage", re.IGNORECASE)
_WRAPPED = _keys("_source jsonPayload textPayload")
PAYLOADS = _keys("log message raw line msg logentry logmessage logline")
_COLUMNS = _keys("columns meta fields schema rowtype columninfo columnmetadata header headers")
_ROWS = _keys("rows data values datarows dataarray records results")
_SHARED = re.compile(r"time(stamp)?$|date|^ts$|edat$|ingat$|model|session|conversation|thread|tenant|userid")
_FAILED = re.compile(r"error|fail|incomplete|cancel|abort")


class Entry(NamedTuple):
    """A record, a line of text, or None for one that is damaged."""

    line: int
    value: Any
    envelope: dict[str, Any]


def flatten(entries: Iterable[Entry], unpack: Unpack, *, whole: bool = False) -> Iterator[Entry]:
    """What the entries hold, at any depth. A `whole` document's only list is taken for its records."""

    def inside(line: int, value: Any, envelope: dict[str, Any], depth: int) -> Iterator[Entry]:
        if isinstance(value, dict) and _is_span(tuple(value)):  # the usual case, which needs no search
            inner: list[Any] | None = None
            value = _with_attributes(value)
        elif isinstance(value := _mapping(value) or value, list):
            inner = value
        elif not isinstance(value, dict):
            inner = None
        elif key := next(iter(_WRAPPED & value.keys()), None):
            inner, envelope = [value[key]], envelope | without(value, key)
        elif (inner := _contents(value, unpack, depth, whole)) is None:
            value = _with_attributes(value)
        else:  # an id or a status of the whole says nothing of each record
            shared = (envelope | value).items()
            envelope = {key: each for key, each in shared if _is_shared(key, each)}
        if inner is None:
            yield Entry(line, value, envelope)
        for each in inner or ():
            yield from inside(line, each, envelope, depth + 1)

    for entry in entries:
        yield from inside(*entry, 0)


def is_container(record: dict[str, Any], unpack: Unpack) -> bool:
    """Whether a record holds other records or attributes that `flatten` would take out."""
    return next(flatten([Entry(0, record, {})], unpack), Entry(0, None, {})).value is not record


def without(document: dict[str, Any], key: str) -> dict[str, Any]:
    """The fields around a payload."""
    return {other: value for other, value in document.items() if other != key}


@lru_cache(maxsize=256)
def _is_span(keys: tuple[str, ...]) -> bool:
    """Whether these keys are a span's with no spans inside. Its events and logs are not records."""
    names = set(map(plain, keys))
    return "spanid" in names and names.isdisjoint(_PARTS) and _WRAPPED.isdisjoint(keys)


def _is_shared(key: str, value: Any) -> bool:
    return isinstance(value, str | int | float) and len(key) < 60 and bool(_SHARED.search(plain(key)))


def has_counts(value: Any, parent: str = "", *, in_lists: bool = False, depth: int = 8) -> bool:
    """Whether a value holds a count of prompt or output tokens, at any depth."""
    if isinstance(value, list):
        return in_lists and any(has_counts(each, in_lists=True, depth=depth - 1) for each in value[:1000])
    if not isinstance(value, dict) or depth <= 0 or (not in_lists and _by_id(value, parent)):
        return False
    for key, each in value.items():
        if isinstance(each, dict | list):
            if has_counts(each, key, in_lists=in_lists, depth=depth - 1):
                return True
        elif (name := vocabulary.side_of(f"{parent}.{key}")) and (
            name.rank <= vocabulary.TOKENS if each is None else is_number(each)
        ):
            return True
    return False


def _contents(document: dict[str, Any], unpack: Unpack, depth: int, whole: bool) -> list[Any] | None:
    """The entries of a document, or None if it is a record itself."""
    try:
        if (records := unpack(document)) is not None:
            return records
        lists = dict(_lists(document))
        if not lists:
            return None
        if (records := _query_result(lists) or (_by_column(document) if whole else None)) is not None:
            return records
    except (TypeError, AttributeError, KeyError, ValueError):  # it has a known layout's keys, not its shape
        return [None]
    lists = {path: each for path, each in lists.items() if not each or isinstance(each[0], dict | list | str)}
    own = has_counts(document) or any(plain(key) == "spanid" for key in document)
    paths = [path for path in lists if _BODIES.isdisjoint(path) and _SETTINGS.isdisjoint(path)]
    if own:
        parts = (path for path in paths if path[-1] in _PARTS or path[0] in _PARTS)
        chosen = [path for path in parts if has_counts(lists[path], in_lists=True)]
        chosen = [path for path in chosen if path[-1] in _PARTS] or chosen
        name, total = _prompt_count(document) or ("", 0)
        if not chosen and _SUM.search(name):  # under any name, a list that adds up to it has its requests
            chosen = [path for path in paths if _prompts_in(lists[path]) == total > 0][:1]
    elif not (chosen := [path for path in paths if path[-1] in _RECORDS][:1]):
        holding = [path for path in paths if _holds_records(lists[path])]
        pages = [path for path in holding if path[0] in _PAGES]
        chosen = [path for path in pages if path[-1] in _PAGES] or pages or holding
    if chosen:  # lists beside each other are records with different outcomes
        return [
            {**each, "outcome": "failed"} if isinstance(each, dict) and _FAILED.search(path[-1]) else each
            for path, entries in lists.items()
            if path in chosen or (len(path) > 1 and path[:-1] == chosen[0][:-1] and _FAILED.search(path[-1]))
            for each in entries
        ]
    if own or depth or _is_request(document):
        return None
    top = {path: each for path, each in lists.items() if not each or isinstance(each[0], dict)}
    paged = [each for path, each in top.items() if len(path) == 1 and path[0] in _PAGES]
    others = [each for path, each in top.items() if each and _SETTINGS.isdisjoint(path)]
    return max(paged, key=bool) if paged else others[0] if whole and len(others) == 1 else None


def _prompt_count(document: dict[str, Any], above: str = "") -> tuple[str, float] | None:
    """The path and the value of its first prompt count that is not inside a list."""
    for key, value in document.items():
        path = f"{above}.{key}"
        if isinstance(value, dict) and (found := _prompt_count(value, path)):
            return found
        name = vocabulary.side_of(key) if isinstance(value, int | float) else None
        if name and name.role == vocabulary.PROMPT:
            return path, value
    return None


def _prompts_in(entries: list[Any]) -> float:
    """The sum of the entries' prompt counts. An entry that has none counts those in its own lists."""
    return sum(
        found[1] if (found := _prompt_count(entry)) else sum(_prompts_in(each) for _, each in _lists(entry))
        for entry in entries
        if isinstance(entry, dict)
    )


def _is_request(document: dict[str, Any]) -> bool:
    """Whether a document has text, or counts that we do not understand. A paging token is neither."""
    keys = (key for key in map(str.lower, document) if not key.startswith(("next", "page", "continuation")))
    return any(key in ("usage", "messages", "choices") or "token" in key for key in keys)


def _lists(document: dict[str, Any], above: Path = ()) -> Iterator[tuple[Path, list[Any]]]:
    if _by_id(document, above[-1] if above else ""):
        yield above or ("",), list(document.values())
        return
    for key, value in document.items():
        if isinstance(value, list):
            yield (*above, plain(key)), value
        elif isinstance(value, dict) and len(above) < 3:
            yield from _lists(value, (*above, plain(key)))


def _by_id(document: dict[str, Any], name: str) -> bool:
    """Whether a document's values are records, each under an id with a digit. Usage by model is not."""
    if name and plain(name) not in _PAGES | _PARTS:
        return False
    keyed = all(isinstance(value, dict) and re.search(r"\d", key) for key, value in document.items())
    return keyed and len(document) > 1 and any(map(has_counts, document.values()))


def _holds_records(entries: list[Any]) -> bool:
    first = entries[0] if entries else None
    if isinstance(first, list):
        first = _mapping(first)
    if not isinstance(first, dict):
        return False
    timed = any("time" in key.lower() for key in first)
    shipped = timed and any(plain(key) in PAYLOADS for key in first)
    nested = not _WRAPPED.isdisjoint(first) or any(plain(key) in _RECORDS for key in first)
    found = shipped or nested or has_counts(first) or has_counts(entries, in_lists=True)
    return found or _query_result(dict(_lists(first))) is not None


def _query_result(lists: dict[Path, list[Any]]) -> list[Any] | None:
    """Rows that are lists of cells, under named columns."""
    header = next((each for path, each in lists.items() if path[-1] in _COLUMNS and each), None)
    rows = next((each for path, each in lists.items() if path[-1] in _ROWS and each), None)
    if rows is None or not isinstance(_cell(rows[0]), list):
        return None
    if header is None:  # Loki's pairs of a time and a line
        pairs = ("values",) in lists and [type(cell) for cell in rows[0][:2]] == [str, str]
        return [{"timestamp": row[0], "line": row[1]} for row in rows] if pairs else None
    names = [_name(column) for column in header]
    cells = ([_cell(cell) for cell in _cell(row)] for row in rows)
    return [
        dict(zip(names, row, strict=True)) if len(row) == len(names) else None
        for row in cells
        if row != names
    ]


def _by_column(document: dict[str, Any]) -> list[Any] | None:
    """A list for each column. Lists of token ids have the same names, but not the same length."""
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    sides = {
        name.role: len(value)
        for key, value in lists.items()
        if (name := vocabulary.side_of(key)) and name.rank < vocabulary.BARE and is_number(value[0])
    }
    if len(sides) < 2 or len(set(sides.values())) > 1:
        return None
    columns = {key: value for key, value in lists.items() if len(value) in sides.values()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _name(column: Any) -> str:
    if isinstance(column, dict):
        return str(next((column[key] for key in ("name", "Name", "ColumnName", "text") if key in column), ""))
    return str(column)


def _cell(value: Any) -> Any:
    """A value without the object that names its type, as in {"intValue": 7} or BigQuery's {"v": 7}."""
    if isinstance(value, dict) and len(value) == 1:
        ((key, inner),) = value.items()
        if key == "kvlistValue":
            return _mapping(inner.get("values") or [])
        if key.endswith("Value") or key in ("f", "v", "Data"):
            return inner
    return value


def _mapping(pairs: Any) -> dict[str, Any] | None:
    """A list of keys and values as an object."""
    first = pairs[0] if isinstance(pairs, list) and pairs and isinstance(pairs[0], dict) else {}
    key = next((name for name in ("key", "field") if name in first), None)
    if key is None or not first.keys() <= {key, "value", "type"}:
        return None
    return {str(pair.get(key)): _cell(pair.get("value")) for pair in pairs if isinstance(pair, dict)}


def _with_attributes(record: dict[str, Any]) -> dict[str, Any]:
    changed: dict[str, Any] = {
        key: found for key in ("attributes", "tags") if (found := _mapping(record.get(key)))
    }
    if isinstance(body := record.get("body"), dict) and (inner := _cell(body)) is not body:  # OTLP logs
        changed |= {"body": None, "message": inner}
    return record | changed if changed else record

"""Fields that no format names are guessed from their names and values, and the guesses are said."""

import re
from statistics import median
from typing import Any

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.sql import literal
from tracefit.replay.traces.containers.envelopes import ENVELOPE
from tracefit.replay.traces.formats import mapping
from tracefit.replay.traces.formats.mapping import WRAPPER, Columns, Fields, Format
from tracefit.replay.traces.record import NULL, Record
from tracefit.replay.traces.spellings import MICROSECONDS, has_unit, is_number, unit_in_name
from tracefit.replay.traces.vocabulary import OUTPUT, PROMPT, plain

_UNIT = (
    "(utc|iso|iso8601|local|unix|epoch)?(in)?"
    "(s|secs?|seconds|ms|msec|millis|milliseconds|us|micros|ns|nanos?)?"
)
_AT = f"(at|time|datetime|timestamp|ts)?{_UNIT}"
_OF = "(llm|ai|genai|api|request|req|call)?"
# For each field, patterns for a column's plain name, the surest first.
_NAMES = {
    "arrival": [
        f"{_OF}(arrival|arrived|start|started|starting|received|sent|submit|submitted|requested){_AT}",
        f"(request|event)?(timestamp|ts|datetime){_UNIT}",
        f"(request|event)?(created?(at|time|on)?|timegenerated){_UNIT}",
        f"(request|event)?(time|t|date|offset|epoch|unixtime){_UNIT}",
    ],
    "end": [f"{_OF}(end|ended|ending|finish|finished|completed|lastchunk|lasttoken){_AT}"],
    "first_token": [f"(firsttoken|firstchunk|completionstart){_AT}"],
    "duration": [
        f"{_OF}(total|e2e|endtoend)?(duration|latency|elapsed(time)?){_UNIT}|e2el?{_UNIT}",
        f"(response|total|generation|processing)time{_UNIT}",
        f"(request)?time{_UNIT}",  # beside a date
    ],
    "ttft": [f"(ttft|timetofirst(token|chunk)|(llm)?firsttoken(latency|duration)){_UNIT}"],
    "think": [f"think(time)?{_UNIT}"],
    "streamed": ["(is)?stream(ed|ing|completion)?"],
    "tenant": ["tenant(id|name)?", "(team|customer|org|organization|account)(id|name)?", "user(id)?"],
    "model": [f"{_OF}model(name|id)?", "(response)?model(version|slug|permaslug|used)?"],
    "session": ["(session|conversation|thread)(id)?"],
    "id": ["(response|generation|completion|message)id", "x?(request|req)id", "id|rid|(correlation|call)id"],
    "parent": ["(operation)?parent(span|run|observation|call|event)?id", "(span)?parent(s|ids)"],
    "span": ["(span|run|observation|call|event)id", "id"],
    "endpoint": ["(request|http)?(path|url|uri)", "endpoint|route"],
    "hash_ids": ["hashids|blockhashes"],
    "prompt_text": ["messages|prompt(text)?|input(text)?|question|query"],
    "output_text": ["(completion|response|output|generated|answer|reply)(text)?|choices"],
    "requests": [
        "(num|n|numberof|total|successful)?(model|api|llm|completed)?"
        "(requests|calls|invocations|generations|(request|call|invocation)s?count)(total)?"
        "|(doc)?count|completed|numprompts"
    ],
}
_KINDS = (
    "(event|run|span|record|log|call)?(type|kind|name)|event|role|msg|message|object|operation(name)?|action"
)
_CALLS = {"llm", "llm_call", "generation", "chat_model", "assistant"}
_SUMS = {"chain", "agent", "workflow", "trace", "result", "summary", "total"}  # of those beside them
_DRAWN_ID = re.compile(r"\d+$|(chatcmpl|cmpl|msg|resp|req|gen|run|call)[-_]|.*[^\W_]{12}|.{24}")
_LIKE_A_REQUEST = "stream|chat|complet|generat|llm|assistant|infer"
_NAME = re.compile(
    r"[^\s\[{]\S{0,199}( \S{1,40}){0,2}|[^\Wa-z]\S*( ([^\sa-z]\S*|[a-z']{1,4})){0,6} [^\sa-z][^\s?!]*"
)


class _Guesser:
    """Judges each field on the sampled records that have counts."""

    def __init__(self, record: Record, columns: Columns, fields: Fields) -> None:
        self.record, self.fields = record, fields
        self.prompt, self.output = (
            record.numbers(*(first for first, *_ in mapping.parts(record, columns.get(side, ""))))
            for side in (PROMPT, OUTPUT)
        )
        counted = [row for row, tokens in enumerate(self.prompt) if tokens and self.output[row]]
        self.rows = counted or list(range(len(self.prompt)))
        self.near = mapping.parts(record, columns.get(PROMPT, ""))[0][0].split(".")[:-1]
        self.taken = {record.find(path) for column in columns.values() for path in re.split("[|+]", column)}
        self._values: dict[str, list[Any]] = {}
        self.names = {path: _names(path) for path in record.paths if len(path) < 200}

    def values(self, path: str) -> list[Any]:
        if path not in self._values:
            column = self.record.column(path)
            self._values[path] = [column[row] for row in self.rows if column[row] is not None]
        return self._values[path]

    def best(self, field: str, under: str | None = None) -> str | None:
        """The best column for a field.

        Common columns beat rare ones, and a record's own beat its envelope's.
        """
        found = {
            path: rank
            for rank, pattern in reversed(list(enumerate(map(re.compile, _NAMES[field]))))
            for path, names in self.names.items()
            if any(map(pattern.fullmatch, names))
            and under in (None, path.rpartition(".")[0])
            and (field == "span" or self.record.find(path) not in self.taken)
            and self._suits(field, path)
        }
        most = max((len(self.values(path)) for path in found), default=0)

        def order(path: str) -> tuple[int, ...]:
            values, parents = self.values(path), path.split(".")[:-1]
            rare = len(values) < (0.9 if field in mapping.TIMED else 0.5) * most
            constant = field == "arrival" and len(values) > 2 and len(set(values)) == 1
            shared = sum(a == b for a, b in zip(parents, self.near, strict=False))
            undated = field == "arrival" and found[path] == 3 and self._is_small(path)
            return (
                rare,
                constant,
                undated,
                path.startswith((ENVELOPE, "@")),
                found[path],
                -shared,
                len(parents),
            )

        best, *others = [*sorted(found, key=order), ""]
        # Records of two APIs in one log each have their own name for it.
        for other in others[:-1] if field == "arrival" and not best.startswith(ENVELOPE) else ():
            columns = [self.record.column(path) for path in (*best.split("|"), other)]
            if all(sum(column[row] is not None for column in columns) <= 1 for row in self.rows):
                best += f"|{other}"
        if field == "id":  # the same id may also stand where the request's other records have it
            same = [path for path in found if self.values(path) == self.values(best)]
            best = max([best, *same], key=lambda path: len(self.record.values(path)))
        if field == "parent" and any(isinstance(value, list) for value in self.record.values(best)):
            best += ".0"
        return best or None

    def _suits(self, field: str, path: str) -> bool:
        if field == "parent" or not (values := self.values(path)):
            return field == "parent"
        numeric = 2 * sum(map(is_number, values[:40])) >= len(values[:40])
        if field.endswith("_text") or field == "hash_ids":
            return not numeric
        if any(isinstance(value, dict | list) for value in values):
            return False
        if field == "requests":
            return numeric and self._counts_requests(path)
        if field in mapping.NAMES and not self._is_name(field, path, values):
            return False
        if field == "id":
            return self._identifies(path)
        if field in mapping.TIMED and path.startswith(ENVELOPE) and len(values) > 1 and len(set(values)) == 1:
            return False  # the time of the export
        if plain(path) == "completed" and self._is_small(path):
            return False
        if field == "duration" and re.fullmatch(_NAMES[field][-1], self.names[path][0]) and numeric:
            return self._is_small(path)
        if field in mapping.TIMED and not numeric:
            text = str(values[0])
            return has_unit(text) if field in DURATIONS else bool(re.search(r"\d", text))
        return True

    def _is_small(self, path: str) -> bool:
        """Whether a column holds numbers that are too small to be dates."""
        return max(filter(None, self.record.numbers(path)), default=1e9) < 1e9

    def _is_name(self, field: str, path: str, values: list[Any]) -> bool:
        """Whether a column holds names. One such as `user` may hold a prompt, which must not be stored."""
        texts = {str(value).strip() for value in values}
        named = sum(bool(_NAME.fullmatch(text)) for text in texts)
        plain_word = re.fullmatch("user|conversation|thread|session|customer", self.names[path][0])
        if named == len(texts) or (
            not plain_word and all(len(t) <= 200 and t[:1] not in "[{" for t in texts)
        ):
            return True
        self.fields.notes.append(
            f"{path} is left out, as it may hold text. Keep it with --map {field}={path}."
        )
        return False

    def _identifies(self, path: str) -> bool:
        """Whether a column is a request id. An id that several prompts share names something larger."""
        parents, column = path.split(".")[:-1], self.record.column(path)
        if plain(path.rpartition(".")[2]) == "id" and parents not in (self.near[: len(parents)], ["request"]):
            return False
        vague = not any(re.fullmatch("|".join(_NAMES["id"][:-1]), name) for name in self.names[path])
        if vague and not _DRAWN_ID.match(str(self.values(path)[0])):
            return False  # it may name a data set's prompt, which is sent again and again
        first: dict[Any, int] = {}
        repeats = [
            self.prompt[row] == self.prompt[earlier]
            for row in self.rows
            if column[row] is not None and (earlier := first.setdefault(column[row], row)) != row
        ]
        return 2 * sum(repeats) >= len(repeats) and (len(first) > 1 or len(repeats) < 50)

    def _counts_requests(self, path: str) -> bool:
        """Whether a column counts requests: it exceeds 1 somewhere, and is not a row number."""
        numbers = [number for number in self.record.numbers(path) if number is not None]
        numbered = len(numbers) > 2 and numbers == [numbers[0] + row for row in range(len(numbers))]
        parents = path.split(".")[:-1]
        if plain(path) in ("completed", "numprompts") and len(numbers) > 1:  # a setting, on every row
            return False
        beside = parents == self.near[: len(parents)] or parents[-1:] in (["metrics"], ["usage"])
        return max(numbers, default=0) > 1 and not numbered and beside

    def other_records(self, columns: Columns) -> str:
        """SQL: a record with no counts is no request, but a tool call, a user's turn or the like."""
        record, tests = self.record, []
        kinds = [
            path
            for path, names in self.names.items()
            if re.fullmatch(_KINDS, names[0]) and path.count(".") < 2
        ]
        for path in kinds[:6]:
            seen = {str(value).strip().lower() for value in self.values(path)}
            if seen & _CALLS and (sums := seen & _SUMS):
                self.fields.skip.append(
                    (WRAPPER, f"{record.word(path)} IN ({', '.join(map(literal, sums))})")
                )
            if len(seen) <= 10 and not any(isinstance(value, dict | list) for value in record.values(path)):
                kind, known = record.word(path), ", ".join(map(literal, {*seen, ""}))
                tests.append(
                    f"({kind} NOT IN ({known}) AND NOT regexp_matches({kind}::VARCHAR, '{_LIKE_A_REQUEST}'))"
                )
        marks = [columns[field] for field in ("model", "id") if field in columns]
        if (
            marks
            and record.table.delimiter is None
            and all(len(self.values(m)) == len(self.rows) for m in marks)
        ):
            tests.append(f"{record.text(*marks)} IS NULL")
        return (
            f"if(greatest(prompt_tokens, output_tokens) > 0, false, {' OR '.join(tests)})" if tests else NULL
        )


def _names(path: str) -> list[str]:
    """The plain names of its last part, its last two, and so on."""
    parts = path.removesuffix(".value").split(".")
    return [plain("".join(parts[-count:])) for count in range(1, len(parts) + 1)]


def complete(record: Record, found: Format, known: Columns, fields: Fields) -> Columns:
    """The known columns and the guessed ones. A format that guesses nothing else may still lack a time."""
    if not found.guess and {"arrival", "end"} & known.keys():
        return known
    guesser, columns = _Guesser(record, known, fields), dict(known)
    for field in _NAMES if found.guess else ["arrival"]:
        wanted = {
            "arrival": "end" not in known,
            "span": "parent" in columns,
            "id": "span" not in known,
            "prompt_text": PROMPT not in known,
            "output_text": OUTPUT not in known,
        }.get(field, not (field in mapping.NAMES and "span" in known))
        under = columns.get("parent", "").removesuffix(".0").rpartition(".")[0] if field == "span" else None
        if field not in known and wanted and (path := guesser.best(field, under) or guesser.best(field)):
            columns[field] = path
            guesser.taken |= set(map(record.find, path.split("|")))
    if found.guess:
        _settle_times(record, columns, known, guesser.output, fields.notes)
        if "span" not in columns and "parent" not in known:
            columns.pop("parent", None)
        if "parent" in columns and columns.get("requests", mapping.NONE) != mapping.NONE:
            fields.skip.append((WRAPPER, f"{record.number(columns.pop('requests'))} > 1"))
        _refuse_what_has_no_counts(record, columns)
        fields.other_records = guesser.other_records(columns)
    return columns


def _refuse_what_has_no_counts(record: Record, columns: Columns) -> None:
    if columns.get("requests", mapping.NONE) != mapping.NONE:
        raise mapping.sums_refused(record.table.name, f"{columns['requests']} counts them")
    missing = [
        side
        for side in ("prompt", "output")
        if not {f"{side}_{k}" for k in ("tokens", "text", "chars")} & columns.keys()
    ]
    lists = (path for path in record.paths if "requests" in path.split(".") and record.values(path))
    if missing and (
        empty := next((path for path in lists if all(v == [] for v in record.values(path))), None)
    ):
        raise InputError(
            f"{record.table.name} is a report that lists no single requests ({empty} is empty). Save it "
            "again with a record for each request."
        )
    if missing:
        guesses = {
            field: column for field, column in columns.items() if not field.endswith(("_text", "_chars"))
        }
        counts = {field: "COLUMN" for field in (PROMPT, OUTPUT) if field not in columns}
        line = mapping.map_line(mapping.shown(record, guesses) | counts)
        unnamed = ", which has no row of column names," if record.paths[:1] == ["column1"] else ""
        raise InputError(
            f"Cannot tell which column of {record.table.name}{unnamed} holds the {' and the '.join(missing)} "
            "tokens. "
            f"The columns are: {mapping.column_list(record)}. Put one in place of COLUMN, and add:\n  {line}"
        )


def note_guesses(record: Record, found: Format, told: Columns, fields: Fields) -> None:
    """Tell the user which columns were guessed."""
    shown = mapping.shown(
        record, {f: c for f, c in fields.columns.items() if f not in told and c != found.map.get(f)}
    )
    if shown and "span" not in found.map:
        said = ", ".join(f"{field}={column}" for field, column in shown.items())
        fields.notes.insert(0, f"Guessed {said}. Correct any with --map FIELD=COLUMN.")


# What guessed times mean, and their units

Numbers = list[float | None]  # one for each sampled record

DURATIONS = ("duration", "ttft", "think")
_MS_A_TOKEN = (2.0, 200.0)  # less than the factor of 1,000 between two units
_EVENT_TIME = re.compile("timestamp|time|ts")
SAYS_START = re.compile("arriv|start|received|sent|submit|request")


def _settle_times(
    record: Record, columns: Columns, known: Columns, output: Numbers, notes: list[str]
) -> None:
    """Complete the guessed time columns, and drop those that cannot be understood."""
    if "arrival" not in known:
        _find_arrival(record, columns)
    _drop_other_clocks(record, columns, known)
    for field in DURATIONS:
        if columns.get(field, mapping.NONE) == mapping.NONE or f"{field}_unit" in columns:
            continue
        if unit := _duration_unit(record, field, columns, output):
            columns[f"{field}_unit"] = unit
        elif field not in known and (field != "duration" or "arrival" in columns or "end" not in columns):
            column = columns.pop(field)
            notes.append(
                f"{column} is left out, as its unit is unknown. Keep it with --map {field}_ms={column} or "
                f"{field}_s."
            )
    if "arrival" in columns and "arrival" not in known:
        _judge_arrival(record, columns, output)
    if "first_token" in columns and "first_token" not in known:  # by that name it may be a duration too
        firsts, starts = (record.numbers(columns.get(field, "")) for field in ("first_token", "arrival"))
        early = any(first < start for first, start in zip(firsts, starts, strict=True) if first and start)
        if "ttft" in columns or "arrival" not in columns or early or any(firsts) != any(starts):
            del columns["first_token"]


def may_be_end(columns: Columns) -> bool:
    """Whether the time that was taken for the arrival could as well be the end of the logged duration."""
    timed = {"arrival", "duration"} <= columns.keys() and not {"end", "first_token"} & columns.keys()
    return timed and not _says_start(columns["arrival"])


def _says_start(column: str) -> bool:
    return bool(SAYS_START.search(plain(column.rpartition(".")[2])))


def _drop_other_clocks(record: Record, columns: Columns, known: Columns) -> None:
    """Drop small times beside an arrival that is a date: they come from a monotonic clock."""

    def is_small(field: str) -> bool:
        return max(filter(None, record.numbers(columns[field])), default=1e9) < 1e9

    if "arrival" in columns and not is_small("arrival"):
        for field in ("end", "first_token"):
            if field in columns and field not in known and is_small(field):
                del columns[field]


def _find_arrival(record: Record, columns: Columns) -> None:
    """The only column with dates and times, whatever its name; that of a record's first event; or a date
    with its time of day."""

    def holds(path: str, pattern: str) -> bool:
        return bool(re.match(pattern, str((record.values(path) or [""])[0])))

    if not {"arrival", "end"} & columns.keys():
        dated = [path for path in record.paths if holds(path, r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}[ T]\d\d?:\d\d")]
        if len(dated) == 1 and not dated[0].startswith(ENVELOPE):
            columns["arrival"] = dated[0]
        for path in (path for path in record.paths if not dated and re.search("event|timing|timeline", path)):
            first = next((each[0] for each in record.values(path) if isinstance(each, list) and each), None)
            if key := isinstance(first, dict) and next(filter(_EVENT_TIME.fullmatch, first), None):
                columns["arrival"] = f"{path}.0.{key}"
    apart = record.has("date") and holds("time", r"\d\d?:\d\d")
    if apart and plain(columns.get("arrival", "")) in ("date", "time"):
        columns["arrival"] = "date+time"


def _judge_arrival(record: Record, columns: Columns, output: Numbers) -> None:
    """Take a logger's time beside a duration as the end, since the line is written after the reply."""
    arrival = columns["arrival"]
    if "duration" in columns and not _says_start(arrival) and arrival.startswith((ENVELOPE, "@")):
        columns.setdefault("end", columns.pop("arrival"))
        return
    if "end" in columns and not unit_in_name(arrival):
        pairs = zip(record.numbers(arrival), record.numbers(columns["end"]), strict=True)
        taken = [end - start if start is not None and end else None for start, end in pairs]
        own_clock = max(filter(None, record.numbers(arrival)), default=1e9) < 1e9
        if own_clock and (unit := _unit_that_fits(taken, output, *_MS_A_TOKEN)):
            columns["arrival_unit"] = unit


def _duration_unit(record: Record, field: str, columns: Columns, output: Numbers) -> str | None:
    """A duration's unit, from its text, its name, a field beside it, or the speed that it implies."""
    path = columns[field]
    stated = record.values(path.removesuffix("value") + "unit") if path.endswith(".value") else []
    if any(map(has_unit, record.values(path)[:1])):
        return "ms"
    if unit := unit_in_name(str(stated[0]) if stated else path):
        return unit
    if field == "duration":
        return _unit_that_fits(record.numbers(path), output, *_MS_A_TOKEN)
    if field == "ttft" and "duration_unit" in columns:  # as a share of the duration
        scale = MICROSECONDS[columns["duration_unit"]] / 1e3
        return _unit_that_fits(record.numbers(path), record.numbers(columns["duration"]), scale / 500, scale)
    return None


def _unit_that_fits(times: Numbers, per: Numbers, low_ms: float, high_ms: float) -> str | None:
    ratios = [time / size for time, size in zip(times, per, strict=True) if time and size]
    fitting = (unit for unit, us in MICROSECONDS.items() if low_ms <= median(ratios) * us / 1e3 <= high_ms)
    return next(fitting, None) if len(ratios) >= 3 else None

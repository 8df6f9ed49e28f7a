"""Any other table: columns are guessed from common names, and the guesses are said."""

import re

from tracefit.replay.errors import InputError
from tracefit.replay.traces import numerals
from tracefit.replay.traces.formats import mapping
from tracefit.replay.traces.formats.base import Fields, Format
from tracefit.replay.traces.record import Record, plain
from tracefit.replay.traces.times import unit_in_name

_UNIT = "(utc|iso|unix|epoch)?(s|secs?|seconds|ms|millis|milliseconds|us|ns|nanos?)?"
_PROMPT, _OUTPUT = (
    "(prompt|input|in|context|prefill|request|req)",
    "(output|completion|out|generated|generation|gen|decode|response|resp)",
)


def _count_names(side: str, short: str) -> list[str]:
    return [
        f"(num|n|total)?{side}(tokens?|toks?)(count|used)?",
        f"(tokens?|toks?)(count)?{side}|{short}",
        f"{side}(len|length)",
        side,
    ]


# For each field, patterns for a column's plain name, the surest first.
_NAMES = {
    "prompt_tokens": _count_names(_PROMPT, "isl"),
    "output_tokens": _count_names(_OUTPUT, "osl|candidatestokencount"),
    "cached_tokens": ["(num)?cached(prompt|input)?tokens|cacheread(input)?tokens|cachedcontenttokencount"],
    "arrival": [
        f"(request)?(arrival|arrived|start|started|received|sent)(at|time|timestamp|ts)?{_UNIT}",
        f"(request|event)?(timestamp|ts|datetime|created|createdat){_UNIT}",
        f"(request|event)?(time|t|date|offset|epoch|unixtime){_UNIT}",
    ],
    "end": [f"(request)?(end|ended|finish|finished|completed)(at|time|timestamp|ts)?{_UNIT}"],
    "duration": [f"(request|total)?(duration|latency|e2e|e2elatency|elapsed|elapsedtime){_UNIT}"],
    "ttft": [f"(ttft|timetofirsttoken){_UNIT}"],
    "think": [f"think(time)?{_UNIT}"],
    "tenant": ["tenant(id|name)?", "(team|customer|org|organization|account)(id|name)?", "user(id)?"],
    "model": ["model(name|id)?"],
    "session": ["(session|conversation|thread)(id)?"],
    "id": ["x?(request|req)id"],
    "status": ["(http|response)?status(code)?"],
    "hash_ids": ["hashids|blockhashes"],
    "prompt_text": ["messages|prompt(text)?|input(text)?|question"],
    "output_text": ["(completion|response|output|generated|answer|reply)(text)?|choices"],
}


def _guess(record: Record, field: str) -> str | None:
    columns = sorted(record.sampled, key=len)
    for pattern in _NAMES[field]:
        for keys in columns:
            path, values = ".".join(keys), record.sampled[keys]
            named = any(re.fullmatch(pattern, plain(name)) for name in (path, path.rpartition(".")[2]))
            if named and values and _suits(field, values):
                return path
    return None


def _suits(field: str, values: list[object]) -> bool:
    numeric = 2 * sum(map(numerals.is_number, values[:200])) >= len(values[:200])
    if field in (*mapping.COUNTS, "duration", "ttft", "think"):
        return numeric
    if field.endswith("_text"):
        return not numeric
    if field in mapping.NAMES:  # a column such as `user` may hold a prompt, which must not be stored
        return all(re.fullmatch(r"[^\s\[{]\S{0,199}( \S{1,40}){0,2}", str(value).strip()) for value in values)
    return field == "hash_ids" or not isinstance(values[0], dict | list)


def _dates_column(record: Record) -> str | None:
    """The only column that holds dates and times, whatever its name."""
    dated = [
        ".".join(keys)
        for keys, values in record.sampled.items()
        if values and re.match(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}[ T]\d\d?:\d\d", str(values[0]))
    ]
    return dated[0] if len(dated) == 1 else None


def _add_parts_outside(record: Record, found: dict[str, str]) -> None:
    """Anthropic's names leave cached tokens out. Elsewhere, only a total can show that a part is outside."""
    prompt, output = found.get("prompt_tokens"), found.get("output_tokens")
    if not prompt or not output:
        return

    def sibling(*names: str) -> list[str]:
        parent = prompt[: prompt.rfind(".") + 1]
        return [parent + name for name in names if record.has(parent + name)]

    def total(*paths: str) -> float:
        return sum(numerals.to_float(v, ".") for v in record.values(*paths) if numerals.is_number(v))

    totals = sibling("total_tokens", "totalTokenCount")
    cached = sibling("cache_read_input_tokens", "cache_creation_input_tokens")
    other_cached = [found["cached_tokens"]] if "cached_tokens" in found and not cached else []
    reasoning = sibling("reasoning_tokens", "thoughtsTokenCount")
    choices = [([], []), (cached + other_cached, []), ([], reasoning), (cached + other_cached, reasoning)]
    matching = [(a, b) for a, b in choices if totals and total(prompt, output, *a, *b) == total(*totals)]
    outside = cached if plain(prompt).endswith("inputtokens") else []
    to_prompt, to_output = matching[0] if matching else (outside, [])
    found["prompt_tokens"] = "+".join([prompt, *(outside or to_prompt)])
    found["output_tokens"] = "+".join([output, *to_output])


def _fields(record: Record) -> Fields:
    told = mapping.parse_map(record.options.map)
    taken = {record.find(column) for column, _ in told.values()}
    guesses = {field: _guess(record, field) for field in _NAMES if field not in told}
    found = {field: path for field, path in guesses.items() if path and record.find(path) not in taken}
    for side in ("prompt", "output"):
        if f"{side}_tokens" in found | told:
            found.pop(f"{side}_text", None)
        elif f"{side}_text" not in found | told:
            raise InputError(
                f"Cannot tell which column of {record.table.name} holds the {side} tokens. Name it with "
                f"--map {side}_tokens=COLUMN. The columns are: {mapping.column_list(record)}."
            )
    if "end" in told:
        found.pop("arrival", None)
    elif not {"arrival", "end"} & {*found, *told} and (dates := _dates_column(record)):
        found["arrival"] = dates
    if record.has("date", "time") and plain(found.get("arrival", "")) in ("date", "time"):
        found["arrival"] = (
            "date+time" if re.match(r"\d\d?:\d\d", str(record.values("time")[:1])[2:]) else found["arrival"]
        )
    needs_duration = "arrival" not in found | told and "end" in found | told
    notes = []
    for field in ("duration", "ttft", "think"):
        if field in found and not unit_in_name(found[field]) and not (field == "duration" and needs_duration):
            column = found.pop(field)
            notes.append(
                f"{column} is left out, as its unit is unknown. Keep it with --map {field}_ms={column} or "
                f"{field}_s."
            )
    _add_parts_outside(record, found)
    if found:
        said = ", ".join(f"{field}={column}" for field, column in found.items())
        notes.insert(0, f"Guessed {said}. Correct any with --map FIELD=COLUMN.")
    fields = Fields(notes=notes)
    mapping.apply(record, {field: (column, None) for field, column in found.items()} | told, fields)
    return fields


FORMAT = Format("table", lambda record: True, _fields)

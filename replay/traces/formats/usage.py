"""Which fields are a record's counts, and which parts they leave out. All formats find theirs here."""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces import diagnostics, vocabulary
from tracefit.replay.traces.containers.envelopes import ENVELOPE
from tracefit.replay.traces.formats import mapping
from tracefit.replay.traces.formats.mapping import Columns, Fields, Format
from tracefit.replay.traces.record import Record
from tracefit.replay.traces.vocabulary import CACHED, OUTPUT, PREFIX, PROMPT, REASONING, TOTAL, WRITTEN

CUMULATIVE = re.compile(r"\b(cum|cumulative|running|lifetime|accumulated)\b")
MAYBE_CUMULATIVE = re.compile(r"\b(totals?|session)\b")
_SECOND_BEST = re.compile(r"\b(billed|estimated?|approx|expected|requested|target)\b")
_TEXT = re.compile(r"(\w+ )*(prompt|input|question|query|output|response|completion|answer|reply)( text)?")


@dataclass
class _Group:
    """A prompt count, and the counts beside it by their role, the surest first."""

    prompt: str
    name: vocabulary.Name
    beside: dict[str, list[str]]
    rows: set[int]  # the sampled records that have it
    model_in: tuple[str, ...]  # the object that has such a group under each model's name, if any

    @property
    def summed(self) -> bool:
        return any(words.search(self.name.prefix) for words in (CUMULATIVE, MAYBE_CUMULATIVE))


def find(record: Record, found: Format, known: Columns, fields: Fields) -> Columns:
    """The columns of the counts, as far as the format or the vocabulary shows them."""
    counts, spans = _sampled_counts(record), "trace" in found.map
    if PROMPT in known and not found.usage:
        groups = [_group(record, known[PROMPT], counts)] if found.guess else []
    else:
        groups = _guess(record, counts, spans=spans) if found.guess else []
        groups = groups or [_group(record, path, counts) for path in found.usage]
    outputs = _ranked(
        record, [path for path in counts if _is(path, OUTPUT) and not _taken(record, path, known)]
    )
    if not groups:
        return _as_tokens(record, {OUTPUT: outputs[0]}, known) if outputs and found.guess else {}
    if found.guess and outputs and not any(record.values(*group.beside[OUTPUT]) for group in groups):
        groups[0].beside[OUTPUT] = outputs[:1]
    alternatives: dict[str, list[str]] = defaultdict(list)
    for group in groups:
        for role, each in _whole(record, group, fields, by_row=spans).items():
            alternatives[role] += each
    if groups[0].model_in and found.guess:  # a record has the sum of its models
        for role in (PROMPT, OUTPUT, TOTAL):
            sums = [each for each in alternatives[role] if record.has(each.partition("+")[0])]
            alternatives[role] = ["+".join(sums[start:]) for start in range(len(sums))]
    columns = {role: "|".join(dict.fromkeys(each)) for role, each in alternatives.items() if each}
    if found.guess and PROMPT not in known:
        columns |= _running_total(record, groups[0], counts)
    return _as_tokens(record, columns, known) if found.guess else columns


def _sampled_counts(record: Record) -> list[str]:
    """The sampled fields that are counts. One that is only 0 or 1, and names no tokens, is a flag."""

    def is_count(path: str) -> bool:
        numbers = [number for number in record.numbers(path) if number is not None]
        flag = vocabulary.readings(path)[0].role == CACHED and "tok" not in path.lower()
        return 2 * len(numbers) >= len(record.values(path)) > 0 and not (flag and max(numbers) <= 1)

    named = (path for path in record.paths if vocabulary.readings(path) and not path.startswith(ENVELOPE))
    return [path for path in named if is_count(path)]


def _is(path: str, role: str) -> bool:
    return (name := vocabulary.side_of(path)) is not None and name.role == role


def _taken(record: Record, path: str, known: Columns) -> bool:
    return any(record.find(path) == record.find(column) for column in known.values())


def _rows(record: Record, path: str) -> set[int]:
    return {row for row, number in enumerate(record.numbers(path)) if number}


def _ranked(record: Record, paths: list[str]) -> list[str]:
    """Paths in order of preference: common before rare, and then the surest name."""
    rows = {path: len(_rows(record, path)) for path in paths}
    names = {path: vocabulary.readings(path)[0] for path in paths}
    most = max((rows[path] for path in paths if names[path].rank < vocabulary.BARE), default=0)

    def order(path: str) -> tuple[int, ...]:
        name = names[path]
        second = any(words.search(name.prefix) for words in (CUMULATIVE, MAYBE_CUMULATIVE, _SECOND_BEST))
        rare, native = rows[path] < most / 5, "native" in name.prefix
        return rare, name.rank, second, -rows[path], path.endswith("total"), not native, path.count(".")

    return sorted(paths, key=order)


def _group(record: Record, prompt: str, counts: list[str]) -> _Group:
    beside: dict[str, list[str]] = defaultdict(list)
    name = vocabulary.side_of(prompt) or vocabulary.Name(PROMPT, vocabulary.TOKENS, "\0")
    parent, dot, leaf = prompt.rpartition(".")
    usual = [parent + dot + other for other in vocabulary.DIALECTS.get(leaf, "").split()]
    for path in [*_ranked(record, counts), *(path for path in usual if not record.values(path))]:
        each = next((each for each in vocabulary.readings(path) if each.prefix == name.prefix), None)
        bare_total = each and each.role == TOTAL and each.rank == vocabulary.BARE and not name.prefix
        if each and not bare_total:  # a column called `total` may be a price
            beside[each.role].append(path)
    if outputs := beside[OUTPUT]:  # a count of tokens is never filled in with a length
        rank = max(vocabulary.readings(outputs[0])[0].rank, vocabulary.TOKENS)
        beside[OUTPUT] = [path for path in outputs if vocabulary.readings(path)[0].rank <= rank]
    *above, key, _ = ("", "", *(record.find(prompt) or ()))
    return _Group(prompt, name, beside, _rows(record, prompt), tuple(above) if re.search(r"\d", key) else ())


def _guess(record: Record, counts: list[str], *, spans: bool) -> list[_Group]:
    """The best group, and those that other records of the log have in its place."""
    prompts = _ranked(record, [path for path in counts if _is(path, PROMPT)])
    if not prompts:
        return []
    first, *others = (_group(record, path, counts) for path in prompts)
    groups, covered, rank = [first], set(first.rows), max(first.name.rank, vocabulary.TOKENS)
    parents = {str(value) for value in record.values("parent_id", "parent_span_id", "parent_run_id")}
    sums = {row for row, own in enumerate(record.column("id")) if str(own) in parents}
    for group in others:
        extra = group.rows - covered
        if not extra or group.name.rank > rank or group.summed:
            continue
        ours, theirs = record.numbers(first.prompt), record.numbers(group.prompt)
        agree = all(ours[row] == theirs[row] for row in group.rows & first.rows)
        depths = [len(record.find(each.prompt) or ()) for each in (first, group)]
        if (agree and (depths[0] == depths[1] or spans)) or first.model_in == group.model_in != ():
            groups.append(group)
            covered |= group.rows
    left = (each for each in others if each.rows - covered - sums and record.values(*each.beside[OUTPUT]))
    if other := next((each for each in left if each.name.rank <= rank and not each.summed), None):
        own = dict(zip((PROMPT, OUTPUT), [first.prompt, *first.beside[OUTPUT]], strict=False))
        elsewhere = {PROMPT: other.prompt, OUTPUT: other.beside[OUTPUT][0]}
        both = {role: f"{path}|{elsewhere[role]}" for role, path in own.items()}
        raise InputError(
            f"Some records of {record.table.name} have counts in {other.prompt} and none in {first.prompt}. "
            f"If they are requests of their own, add:\n  {mapping.map_line(both)}\nIf they repeat or add up "
            f"other records, add:\n  {mapping.map_line(own)}"
        )
    return groups


def _whole(record: Record, group: _Group, fields: Fields, *, by_row: bool) -> dict[str, list[str]]:
    """A part is added where its API leaves it out, or where the log shows parts larger than their whole.

    Spans come from many libraries in one file, so there that is judged `by_row`, in mapping.py.
    """
    beside, prompt = group.beside, group.prompt
    outputs, totals = beside[OUTPUT], record.numbers(*beside[TOTAL])
    prompts, replies = record.numbers(prompt), record.numbers(*outputs)

    def left_out(count: str, counts: list[float | None], roles: tuple[str, ...]) -> list[str]:
        named = [
            part
            for role in roles
            for part in [part for part in beside[role] if vocabulary.is_outside(count, part)][:1]
        ]
        if any(map(record.values, named)) or by_row:
            return named
        parts = [beside[role][0] for role in roles if record.values(*beside[role][:1])]
        sums = [sum(filter(None, row)) for row in zip(*map(record.numbers, parts), strict=True)]
        rows = [row for row, size in enumerate(sums) if size and counts[row] is not None]
        # Where a total has room for the part, it is added by that total, record by record.
        over = [
            row
            for row in rows
            if sums[row] > (counts[row] or 0)
            and (totals[row] or 0) < sums[row] + (prompts[row] or 0) + (replies[row] or 0)
        ]
        promised = all("cached" in vocabulary.plain(part) for part in parts)  # OpenAI's word for inside
        if not over or (promised and len(over) < max(2, len(rows) / 4)):
            return named
        added = diagnostics.PARTS_ADDED(part=" and ".join(parts), count=count)
        (fields.warnings if promised else fields.notes).append(added)
        return list(dict.fromkeys(parts + named))

    whole = [prompt, *left_out(prompt, prompts, (CACHED, WRITTEN)), *left_out(prompt, prompts, (PREFIX,))]
    served_prefix = [path for path in beside[PREFIX] if path.endswith("prefix_tokens") and path not in whole]
    thoughts = left_out(outputs[0], replies, (REASONING,)) if outputs else []
    stated = [
        total == (tokens or 0) + (reply or 0)
        for total, tokens, reply, part in zip(
            totals, prompts, replies, record.numbers(*thoughts), strict=True
        )
        if total and part
    ]
    if stated and all(stated):  # some versions of Gemini's API count thoughts as output too
        thoughts = []
    alone = [*outputs[1:], *thoughts]  # a reply may be all thoughts
    return {
        PROMPT: ["+".join(dict.fromkeys(whole))],
        OUTPUT: ["+".join([*outputs[:1], *thoughts]), *alone] if outputs else [],
        CACHED: [*beside[CACHED], *served_prefix],
        TOTAL: beside[TOTAL],
        **{role: [path for path in beside[role] if record.values(path)] for role in (WRITTEN, REASONING)},
    }


def _running_total(record: Record, own: _Group, counts: list[str]) -> Columns:
    """A count that grows by each request's own. A record in which it stands still is no new request."""
    sizes = record.numbers(own.prompt)
    for path in counts:
        if _is(path, PROMPT) and path != own.prompt and _group(record, path, counts).summed:
            so_far = record.numbers(path)
            steps = [
                (so_far[row] or 0) - (so_far[before] or 0) == sizes[row]
                for before, row in pairwise(sorted(own.rows))
                if so_far[row] != so_far[before]
            ]
            if 2 * sum(steps) >= len(steps):
                return {"running_total": path}
    return {}


def _as_tokens(record: Record, columns: Columns, known: Columns) -> Columns:
    """The columns, with lengths in characters renamed or refused, so that none passes for tokens."""
    sides = {
        role: (columns[role].partition("+")[0].partition("|")[0])
        for role in (PROMPT, OUTPUT)
        if role in columns and not {role, role.replace("tokens", "chars")} & known.keys()
    }
    ranks = {role: vocabulary.readings(path)[0].rank for role, path in sides.items()}
    lengths = [role for role in sides if ranks[role] == vocabulary.LENGTH]
    proven = any(_measures_text(record, sides[role]) for role in lengths)
    characters = [
        role for role in sides if ranks[role] == vocabulary.CHARACTERS or (proven and role in lengths)
    ]
    # Load generators, which count tokens, say `output`. Applications say `response`, and mostly count text.
    unsure = OUTPUT in lengths and not re.search("out|decode|gen", sides[OUTPUT].lower().rpartition(".")[2])
    if record.options.chars_per_token or record.options.tokenizer:
        characters += lengths if unsure or record.options.chars_per_token else []
    elif unsure and not characters:
        line = mapping.map_line({role: sides[role] for role in lengths})
        raise InputError(
            f"{record.table.name}: {' and '.join(sides[role] for role in lengths)} may count characters or "
            f"tokens. If characters, give --chars-per-token (about 4 for English) for an estimate. If tokens:"
            f"\n  {line}"
        )
    for role in (PROMPT, OUTPUT):
        if role in characters or role.replace("tokens", "chars") in known:
            columns.pop(role, None)
    return columns | {role.replace("tokens", "chars"): sides[role] for role in characters}


def _measures_text(record: Record, length: str) -> bool:
    """Whether a text beside it has that many characters or bytes, where it was not cut short."""
    for path in record.paths:
        if _TEXT.match(" ".join(vocabulary.words(path))):
            pairs = [
                (size, text)
                for size, text in zip(record.numbers(length), record.column(path), strict=True)
                if size and isinstance(text, str)
            ]
            longest = max((len(text) for _, text in pairs), default=0)
            uncut = [pair for pair in pairs if len(pair[1]) < longest - 3] or pairs
            if 2 * sum(size in (len(text), len(text.encode(errors="replace"))) for size, text in uncut) > len(
                uncut
            ):
                return True
    return False

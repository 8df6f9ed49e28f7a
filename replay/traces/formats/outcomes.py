"""Failures, response-cache hits and calls that generate no text, under the names that any log gives them."""

import re

from tracefit.replay.core.sql import literal
from tracefit.replay.traces.containers.envelopes import ENVELOPE
from tracefit.replay.traces.formats import mapping
from tracefit.replay.traces.formats.mapping import CACHE_HIT, FAILED, NOT_GENERATION, Columns, Fields, Format
from tracefit.replay.traces.record import NULL, Record
from tracefit.replay.traces.spellings import is_number
from tracefit.replay.traces.trace import CANCELLED, REJECTED
from tracefit.replay.traces.vocabulary import plain, words

_NAMES = {
    "status": "(http|response|request|upstream|result|otel)*(status(code)?|state|outcome)"
    "|(http|response|result)code|level|severity(text)?|(finish|stop|done)reason(normalized)?",
    "error": "(err|errors?|exception|failure)(code|type|class|kind|name|reason|msg|message|str|text)?"
    "|blockreason|(is|was|has)?(error|errored|failed|cancell?ed|aborted|timedout)",
    "success": "(is|was)?(success|successful|succeeded|ok)",
    "cache_hit": "(is|was|response)?cached|(is|served)?fromcache"
    "|(is|x|response|semantic)?cache(hit|status|result)?",
}
_SHIPPERS = re.compile(rf"{ENVELOPE}\.(level|severity|status$)", re.IGNORECASE)  # stderr is an error to them
# An outcome stands beside the counts, above them, or under these. Elsewhere it may be the user's own data.
_NEUTRAL = {"response", "http", "status", "error", "cache", "info", "attributes", "tags", "otel", "prompt"}
_NEUTRAL |= {"feedback", "span", ENVELOPE}
_GUESSED_NEUTRAL = _NEUTRAL | {"metadata", "meta", "result", "metrics", "properties", "fields", "data", "llm"}
_GRADING = re.compile(r"^(grading|assertion)[^.]*$", re.IGNORECASE)
_YES = r"^(true|t|yes|y|1(\.0)?|wahr|vrai|verdadero)$"
_NO = r"^(false|f|no|n|0(\.0)?|falsch|faux|falso)$"
_NOTHING = rf"{_NO}|^(|-|none|null|nil|nan|n/?a|\\n|ok|success|no.?error|2\d\d|\{{\}}|\[\])$"
_FAILURE = (
    r"^[45]\d\d(\D|$)|(^|[^a-z])(fail|time_?d?[_ ]?out|cancel|abort|rate[_ ]?limit|throttl"
    r"|disconnect|interrupt|refused|reject|denied|blocked|expired|fatal|unavailable|overload|too.many|client.closed)"
    r"|^err|([^o_ ]|[^n]o)[_ .]?error$|exception$"
)
_CODE = r"(^|[ :(\"'])({})(\.0)?($|[ :,)\"'}}])"
_OVERLOAD = _CODE.format("429|503|529") + (
    "|rate.?limit|throttl|overload|too.?many.?req|resource.?exhausted|unavailable|queue.*full|^rejected$"
)
_NOT_PAID_FOR = "insufficient.?quota|budget|billing"  # these come as a 429 too
_CUT_SHORT = _CODE.format("408|499|504") + "|cancel|abort|disconnect|interrupt|client.?closed|time.?d?.?out"
_SERVER_ERROR = _CODE.format(r"5\d\d")  # after some output, it has used the GPU as a cancelled request has
_CAUSE = re.compile(r"(^|\.)(error|exception|status)[\w.]*(code|type|class|name|message)$", re.IGNORECASE)
_HIT = rf"{_YES}|^(\w+[ _-])?hit\b"
_OTHER_ENDPOINT = (
    r"(^|/)(models|embeddings|rerank|score|moderations|images|audio|files|tokenize|count_tokens|health"
    r"|metrics)(/?$|\?|/(generations|speech|trans))"
)


def find(record: Record, columns: Columns, told: Columns, *, everywhere: bool) -> Columns:
    """Every column that tells an outcome, with those that the format names."""
    above = set(words(mapping.parts(record, columns.get("prompt_tokens", ""))[0][0].rpartition(".")[0]))
    neutral = above | (_GUESSED_NEUTRAL if everywhere else _NEUTRAL)
    found = {field: [columns[field]] if field in columns else [] for field in _NAMES if field not in told}
    used = {record.find(path) for column in columns.values() for path in re.split("[|+]", column)}
    graded = everywhere and any(_GRADING.search(path) for path in record.paths)
    for path in record.paths:
        parent, _, leaf = path.rpartition(".")
        if graded and not parent:  # there a test harness has its verdict on a reply that did come
            continue
        if len(leaf) > 40 or record.find(path) in used or not neutral.issuperset(words(parent)):
            continue
        names = re.sub("^(genai|ai|llm)", "", plain(leaf)), plain(parent.rpartition(".")[2] + leaf)
        field = next((f for f in reversed(found) if any(re.fullmatch(_NAMES[f], n) for n in names)), None)
        if field and not _SHIPPERS.match(path) and _suits(record, field, path, columns):
            found[field].append(path)
    if everywhere and not graded and "error" in found:  # the first failure may come after the sample
        found["error"] += [path for path in ("error", "error_code") if not record.has(path)]
    return {field: "|".join(paths) for field, paths in found.items() if paths}


def _suits(record: Record, field: str, path: str, columns: Columns) -> bool:
    values = record.values(path)
    if values and isinstance(values[0], dict):  # an error may be there with nothing in it
        return field == "error" and all(isinstance(value, dict) and any(value.values()) for value in values)
    if field != "cache_hit":
        return field == "error" or not any(isinstance(value, list) for value in values)
    if any(is_number(value) and str(value) not in ("0", "1", "0.0", "1.0") for value in values):
        return False
    # A flag that goes with part of the prompt being cached is about the prefix cache.
    hits = [bool(re.search(_HIT, str(value).lower())) for value in record.column(path)]
    cached = record.numbers(*columns.get("cached_tokens", "").split("|"))
    return not any(hits) or hits != [bool(tokens) for tokens in cached]


def apply(record: Record, found: Format, fields: Fields) -> None:
    """Skip what these columns mark, and tell the failures that were still demand from the others."""

    def any_of(field: str, pattern: str, negate: str = "") -> list[str]:
        paths = (
            [path for (path, *_) in mapping.parts(record, fields.columns[field])]
            if field in fields.columns
            else []
        )
        return [f"{negate}{test}" for path in paths if (test := record.matches(path, pattern)) != NULL]

    failed = any_of("status", _FAILURE) + any_of("error", _NOTHING, "NOT ") + any_of("success", _NO)
    cut_short = []
    for path in fields.columns.get("status", "").split("|"):
        if 200 in record.numbers(path):  # then 0 and -1 stand for a reply that never came
            failed.append(f"try_cast({record.raw(path)} AS DOUBLE) NOT BETWEEN 200 AND 299")
            cut_short.append(f"try_cast({record.raw(path)} AS DOUBLE) <= 0")
    other = any_of("endpoint", _OTHER_ENDPOINT)
    if fields.model != NULL:
        other.append("if(output_tokens > 0, false, regexp_matches(model::VARCHAR, '(?i)embed|rerank'))")
    conditions = {FAILED: failed, NOT_GENERATION: other, CACHE_HIT: any_of("cache_hit", _HIT)}
    late = [entry for entry in fields.skip if entry[0] == CACHE_HIT]
    fields.skip = [entry for entry in fields.skip if entry not in late]
    fields.skip += [(reason, " OR ".join(each)) for reason, each in conditions.items() if each] + late

    told = [
        path for field in ("status", "error") for path in fields.columns.get(field, "").split("|") if path
    ]
    flags = [path for path in told if re.search(_CUT_SHORT, plain(path))]  # such as `cancelled: true`
    cut_short += [f"NOT {test}" for path in flags if (test := record.matches(path, _NOTHING)) != NULL]
    paths = dict.fromkeys([*told, *found.causes, *[*filter(_CAUSE.search, record.paths)][:8]])
    if texts := [text for path in paths if (text := record.raw(path)) != NULL]:

        def any_has(pattern: str) -> str:
            return " OR ".join(f"regexp_matches(lower(trim({text})), {literal(pattern)})" for text in texts)

        fields.failure = f"""CASE
            WHEN {" OR ".join([*other, any_has(_NOT_PAID_FOR)])} THEN NULL
            WHEN {any_has(_OVERLOAD)} THEN '{REJECTED}'
            WHEN {fields.other_records} THEN NULL
            WHEN {" OR ".join([*cut_short, any_has(_CUT_SHORT)])} THEN '{CANCELLED}'
            WHEN output_tokens > 0 AND ({any_has(_SERVER_ERROR)}) THEN '{CANCELLED}' END"""

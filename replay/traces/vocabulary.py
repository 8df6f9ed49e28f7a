"""The names that logs give to token counts: OpenAI's, Anthropic's, Gemini's, Bedrock's, OpenTelemetry's.

A name is a prefix and a role, so `usage.prompt_tokens` and `genai_tokens_input` are both prompts. Counts that
share a prefix belong together.
"""

import re
from functools import lru_cache
from typing import NamedTuple

PROMPT, OUTPUT, TOTAL = "prompt_tokens", "output_tokens", "total_tokens"
CACHED, WRITTEN, REASONING, PREFIX = "cached_tokens", "cache_write_tokens", "reasoning_tokens", "prefix"
# How sure it is that a count is of tokens, the surest first.
WHOLE, TOKENS, LENGTH, BARE, CHARACTERS = range(5)

_N = "(num|number|numberof|n)?"
_TOKENS = "((tokens?|toks?)(counts?|used|num)?)"
_IN = "(prompt|input|in|context|prefill|request|req)"
_OUT = "(output|completion|out|generated|generation|gen|decode|response|resp|candidates?|predicted)"


def _part(side: str, name: str) -> str:
    return f"{_N}{_TOKENS}?{side}?{_TOKENS}?(details?)?({name})(content|{side})?{_TOKENS}?"


def _side(role: str, side: str, whole: str, others: str, text: str) -> list[tuple[str, int, str]]:
    return [
        (role, WHOLE, whole),
        (role, TOKENS, f"{_N}(uncached)?{side}{_TOKENS}(total)?|{_N}{_TOKENS}{side}|{others}"),
        (role, LENGTH, f"({side}|{text})(len|length)"),
        (role, BARE, side),
        (role, CHARACTERS, f"{_N}({side}|{text})(len|length)?(in)?char(acter)?s?(count|len|length)?"),
        (role, CHARACTERS, f"{_N}char(acter)?s?(count)?({side}|{text})"),
    ]


_ROLES = [
    (role, rank, re.compile(pattern))
    for role, rank, pattern in [
        (CACHED, TOKENS, _part(_IN, "cached|cachereads?") + f"|{_IN}?cachehit{_TOKENS}|cachen"),
        (WRITTEN, TOKENS, _part(_IN, "cachecreat(ion|e)|cachewrites?")),
        (REASONING, TOKENS, _part(_OUT, "reasoning|thoughts?|thinking")),
        (PREFIX, TOKENS, f"(shared)?prefix(len|length|{_TOKENS})|tooluseprompttokencount"),
        (TOTAL, TOKENS, f"{_N}total({_TOKENS}|units)|{_TOKENS}total"),
        (TOTAL, BARE, "total"),
        *_side(
            PROMPT,
            _IN,
            "isl|inputseq(uence)?len(gth)?|promptn",
            "promptevalcount|tokensevaluated|requnits|tokenssent",
            "question|query",
        ),
        *_side(
            OUTPUT,
            _OUT,
            "osl|outputseq(uence)?len(gth)?",
            "evalcount|predictedn|resunits|tokensreceived",
            "answer|reply",
        ),
    ]
]
# A prefix with one of these words makes a count a limit, a price, a statistic or a part.
_NOT_A_COUNT = re.compile(
    r"\b(max|min|limits?|remaining|budget|avg|average|mean|median|p\d\d|per|costs?|prices?|pricing|usd|bytes"
    r"|cached?|reasoning|thinking|audio|image|video|accepted|rejected|embeddings?|headers|error|time|first"
    r"|system|tool|grading|grader|judge|text$|prompt eval$)\b"
)
# What stands beside each API's prompt count, though a log's first records may not show it.
DIALECTS = {
    "prompt_tokens": "completion_tokens total_tokens prompt_tokens_details.cached_tokens",
    "prompt_token": "completion_token",
    "input_tokens": "output_tokens total_tokens input_tokens_details.cached_tokens cache_read_input_tokens "
    "cache_creation_input_tokens",
    "promptTokenCount": "candidatesTokenCount totalTokenCount cachedContentTokenCount thoughtsTokenCount "
    "toolUsePromptTokenCount",
    "inputTokens": "outputTokens totalTokens cacheReadInputTokens cacheWriteInputTokens",
    "inputTokenCount": "cacheReadInputTokenCount cacheWriteInputTokenCount",
}
# Parts that an API leaves out of a count, as the plain names of the count and of the part.
_OUTSIDE = re.compile(
    r"(?!.*genai).*inputtoken\w* .*cache(read|write|creation)inputtoken\w*"  # Anthropic, Bedrock
    r"|.*uncached\w* .*cache\w*|.*promptn .*cachen"
    r"|.*candidatestokencount .*thoughtstokencount|.* .*tooluseprompttokencount"  # Gemini
)


class Name(NamedTuple):
    """One way to read a field's name."""

    role: str
    rank: int
    prefix: str  # its words, with spaces between


@lru_cache(maxsize=1 << 14)
def plain(name: str) -> str:
    """A name without its case and punctuation, so that `Prompt Tokens` finds `prompt_tokens`."""
    return re.sub(r"[\W_]+", "", name.casefold())


def words(name: str) -> list[str]:
    """The words of a name in snake case, camel case or plain English."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", name).casefold())


@lru_cache(maxsize=1 << 14)
def readings(path: str) -> tuple[Name, ...]:
    """What count a dotted path may be, with the shortest prefix first."""
    if len(path) > 200:
        return ()
    path = path.removesuffix(".value")  # a value with its unit beside it
    parts, leaf = words(path), len(words(path.rpartition(".")[0]))
    return tuple(
        Name(role, rank, prefix)
        for start in range(len(parts))
        if not _NOT_A_COUNT.search(prefix := " ".join(parts[:start]))
        for role, rank, pattern in _ROLES
        if (rank != BARE or start == leaf) and pattern.fullmatch("".join(parts[start:]))
    )


@lru_cache(maxsize=1 << 14)
def side_of(path: str) -> Name | None:
    """A path's reading as a whole prompt or output, if it has one."""
    return next((name for name in readings(path)[:1] if name.role in (PROMPT, OUTPUT)), None)


def is_outside(count: str, part: str) -> bool:
    """Whether the names alone show that a count leaves a part out."""
    return bool(_OUTSIDE.fullmatch(f"{plain(count)} {plain(part)}"))

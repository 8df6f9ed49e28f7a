"""The words of a command as it stands in a script, without running anything."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.harmless import VARIABLE

END = "\0"  # stands for an operator that ends the command, such as | or >
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_VARIABLE = (
    r"\$(?:\{(?P<braced>\w+)(?::?-(?P<default>[^}]*)|(?P<required>:?\?[^}]*))?\}|(?P<bare>[A-Za-z_]\w*))"
)
_PIECES = re.compile(
    rf"""(?P<joined>\\[ \t]*\r?\n)|\\.|'[^']*'|(?P<quoted>"(?:[^"\\]|\\.)*")|{_VARIABLE}"""
    r"|(?P<comment>(?<!\S)#.*?$)|(?P<end>(?:(?<!\S)\d)?[|&;<>]+)",
    re.DOTALL | re.MULTILINE,
)
_IN_QUOTES = re.compile(rf"(?P<joined>\\\r?\n)|\\(?P<plain>[$`])|\\.|{_VARIABLE}", re.DOTALL)
_MARKED = re.compile(r"\x01(\w+)(\?)?(?:\x02(.*?))?\x03", re.DOTALL)


def split(text: str) -> list[str]:
    """Line continuations and comments are dropped. Variables stay marked, for `expand`."""

    def marked(piece: re.Match[str]) -> str:
        parts = piece.groupdict()
        if name := parts["braced"] or parts["bare"]:
            default = "" if parts["default"] is None else f"\x02{parts['default']}"
            return f"\x01{name}{'?' if parts['required'] else ''}{default}\x03"
        if parts.get("quoted"):
            return _IN_QUOTES.sub(marked, piece[0])
        if parts["joined"] or parts.get("comment"):
            return ""
        return f" {END} " if parts.get("end") else parts.get("plain") or piece[0]

    try:
        return shlex.split(_PIECES.sub(marked, text))
    except ValueError as error:
        raise InputError(f"The serve line cannot be read: {str(error).lower()}. Check its quotes.") from None


def expand(
    word: str, assigned: Mapping[str, str], by_name: Literal["none", "withheld", "outside", "all"] = "none"
) -> str:
    """Fill in each variable from the line's own assignments, else from the environment.

    `by_name` says which stay as `${NAME}`: those that stand for a withheld value and are not set, those from
    outside the line, or all.
    """

    def value(variable: re.Match[str]) -> str:
        name, required, default = variable.groups()
        if by_name == "all" or (by_name == "outside" and name not in assigned and default is None):
            return f"${{{name}:?}}" if required or default else f"${{{name}}}"
        if name in assigned and by_name == "withheld":  # as in `export TP=$GPUS`
            return expand(_marked_again(assigned[name]), {}, by_name)
        if (found := assigned.get(name, os.environ.get(name, default))) is not None:
            return found
        if required and by_name != "none":
            return f"${{{name}:?}}"
        raise InputError(f"The serve line uses ${name}, which is not set. Set it, or write its value.")

    return _MARKED.sub(value, word)


def fill(value: Any) -> Any:
    """Flags or variables of a plan's line, with each `${NAME}` read from the environment."""
    if isinstance(value, dict):
        return {key: fill(item) for key, item in value.items()}
    if isinstance(value, list):
        return [fill(item) for item in value]
    return expand(_marked_again(value), {}) if isinstance(value, str) else value


def _marked_again(text: str) -> str:
    return VARIABLE.sub(lambda each: f"\x01{each['name']}{'?' if each['required'] else ''}\x03", text)


def join(words: Iterable[str]) -> str:
    """Words as a shell reads them back, with each `${NAME}` left for it to fill in."""

    def quoted(word: str) -> Iterable[str]:
        end = 0
        for variable in VARIABLE.finditer(word):
            if variable.start() > end:
                yield shlex.quote(word[end : variable.start()])
            yield f'"{variable[0]}"' if variable["required"] else f'"${variable["name"]}"'
            end = variable.end()
        if end < len(word) or not word:
            yield shlex.quote(word[end:])

    return " ".join("".join(quoted(word)) for word in words)

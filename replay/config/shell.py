"""The words of a command as it stands in a script, without running anything."""

import os
import re
import shlex

from tracefit.replay.errors import InputError

END = "\0"  # stands for an operator that ends the command, such as | or >
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_VARIABLE = r"\$(?:\{(?P<braced>\w+)(?::?-(?P<default>[^}]*))?\}|(?P<bare>[A-Za-z_]\w*))"
_PIECES = re.compile(
    rf"""(?P<joined>\\[ \t]*\r?\n)|\\.|'[^']*'|(?P<quoted>"(?:[^"\\]|\\.)*")|{_VARIABLE}"""
    r"|(?P<comment>(?<!\S)#.*?$)|(?P<end>(?:(?<!\S)\d)?[|&;<>]+)",
    re.DOTALL | re.MULTILINE,
)
_IN_QUOTES = re.compile(rf"(?P<joined>\\\r?\n)|\\(?P<plain>[$`])|\\.|{_VARIABLE}", re.DOTALL)
_MARKED = re.compile(r"\x01(\w+)(?:\x02(.*?))?\x03", re.DOTALL)


def split(text: str) -> list[str]:
    """Line continuations and comments are dropped. Variables stay marked, for `expand`."""

    def marked(piece: re.Match[str]) -> str:
        parts = piece.groupdict()
        if name := parts["braced"] or parts["bare"]:
            return f"\x01{name}" + ("" if parts["default"] is None else f"\x02{parts['default']}") + "\x03"
        if parts.get("quoted"):
            return _IN_QUOTES.sub(marked, piece[0])
        if parts["joined"] or parts.get("comment"):
            return ""
        return f" {END} " if parts.get("end") else parts.get("plain") or piece[0]

    try:
        return shlex.split(_PIECES.sub(marked, text))
    except ValueError as error:
        raise InputError(f"The serve line cannot be read: {str(error).lower()}. Check its quotes.") from None


def expand(word: str, assigned: dict[str, str]) -> str:
    """Fill in each variable from the line's own assignments, else from the environment."""

    def value(variable: re.Match[str]) -> str:
        name, default = variable.groups()
        if (found := assigned.get(name, os.environ.get(name, default))) is None:
            raise InputError(f"The serve line uses ${name}, which is not set. Set it, or write its value.")
        return found

    return _MARKED.sub(value, word)

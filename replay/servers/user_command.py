"""The commands that users write in an experiment file, and their {placeholders}."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from tracefit.replay.core.errors import InputError

Command = str | Sequence[str]
_PIECE = re.compile(r"""\\.|['"]|(?<!\$)\{(\w+)\}""", re.DOTALL)
_INERT = re.compile(r"[\w.:+-]+", re.ASCII)  # the same to a shell, however it is quoted


def filled(
    command: Command, values: Mapping[str, str], flags: Sequence[str] | None = None
) -> tuple[list[str], dict[str, str]]:
    """The words and the variables of a user's command. A list runs as it is, and a string in the shell.

    Each value is there as {name} and as $TRACEFIT_NAME, in quotes or not, and never becomes shell code.
    {flags} is a word for each of `flags`; within a word or in quotes, it is all of them, quoted for a shell.
    """
    values = {**values, **({} if flags is None else {"flags": shlex.join(flags)})}
    env = {f"TRACEFIT_{name.upper()}": value for name, value in values.items()}
    if isinstance(command, str):
        return ["sh", "-c", _script(command, values), "sh", *(flags or ())], env
    words: list[str] = []
    for word in command:
        if word == "{flags}" and flags is not None:
            words += flags
        else:
            words.append(re.sub(r"\{(\w+)\}", lambda found: values.get(found[1], found[0]), word))
    return words, env


def _script(text: str, values: Mapping[str, str]) -> str:
    quote = ""

    def piece(found: re.Match[str]) -> str:
        nonlocal quote
        if (name := found[1]) not in values:
            mark = found[0][-1] if quote == "'" else found[0]  # in single quotes, a backslash escapes nothing
            if mark in ("'", '"') and quote in ("", mark):
                quote = "" if quote else mark
            return found[0]
        if name == "flags" and not quote:
            return '"$@"'
        if _INERT.fullmatch(values[name]):
            return values[name]
        variable = f"${{TRACEFIT_{name.upper()}}}"
        return {"": f'"{variable}"', '"': variable, "'": f"'\"{variable}\"'"}[quote]

    return _PIECE.sub(piece, text)


def words_of(command: Command, folder: Path) -> list[str]:
    """The words of `exec`, which runs in no shell. A program's relative path starts at `folder`."""
    try:
        program, *words = shlex.split(command) if isinstance(command, str) else command
    except ValueError:
        raise InputError("exec cannot be split into words. Write it as a list.") from None
    return [str(folder / Path(program).expanduser()) if "/" in program else program, *words]

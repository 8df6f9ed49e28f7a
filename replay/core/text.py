"""Text: decoding logs and the small files in which users describe things, and listing names in a message."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tracefit.replay.core.errors import InputError

MIB = 1 << 20
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def encoding_of(data: bytes) -> str:
    """The encoding of text that a program, an editor or a spreadsheet saved."""
    import chardet  # it takes 0.1 s, and most commands read no text

    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) or 1)
    return found["encoding"] or "utf-8"


def read_text(path: Path, limit_bytes: int, what: str, errors: str = "strict") -> str:
    """A small file's text. `what` completes "Name …" in an error, as in "an experiment file"."""
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
        if len(data) > limit_bytes:
            raise InputError(f"{path} is over {limit_bytes / MIB:g} MiB. Name {what}.")
        return data.decode(encoding_of(data), errors)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name {what}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not text in UTF-8. Save it as that, or name {what}.") from None


def read_toml(path: Path, what: str) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, MIB, what))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not TOML: {error}. Correct it, or name {what}.") from None


def first_few(names: Sequence[str], shown: int) -> str:
    """Names for a message, such as `a, b, c, and 12 more`."""
    more = f", and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more

"""Reading the small text files in which users describe things."""

import json
import tomllib
from pathlib import Path
from typing import Any

from tracefit.replay.core.errors import InputError

MIB = 1 << 20


def read_text(path: Path, limit_bytes: int, what: str, errors: str = "strict") -> str:
    """A file in any Unicode encoding. `what` completes "Name …", as in "an experiment file"."""
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
        if len(data) > limit_bytes:
            raise InputError(f"{path} is over {limit_bytes / MIB:g} MiB. Name {what}.")
        return data.decode(json.detect_encoding(data), errors)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name {what}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not text in UTF-8. Save it as that, or name {what}.") from None


def read_toml(path: Path, what: str) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, MIB, what))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not TOML: {error}. Correct it, or name {what}.") from None

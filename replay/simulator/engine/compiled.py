"""How this package is compiled, and where the machine code is kept."""

import hashlib
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

# Compiled code here allocates nothing, so reference counting, which would dominate its time, is off.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


@cache
def _cache_folder() -> Path | None:
    """Named for the content of every source file, since numba misses a change in a callee's file."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        base = Path(os.environ.get("NUMBA_CACHE_DIR") or home / "tracefit" / "numba")
        folder = base / hashlib.sha256(sources).hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


def _internal(function: Function, **options: bool | str) -> Function:
    """Compiled once: numba would make a copy for each width of integer and each constant that is passed."""
    dispatcher = numba.njit(no_cpython_wrapper=True, **options, **_OPTIONS)(function)
    resolve = dispatcher.get_call_template

    def widened(kind: Any) -> Any:
        return numba.int64 if isinstance(kind, numba.types.Integer) else numba.types.unliteral(kind)

    dispatcher.get_call_template = lambda args, kws: resolve([*map(widened, args)], kws)
    return cast(Function, dispatcher)


def compiled(function: Function) -> Function:
    """For a function that only compiled code calls."""
    return _internal(function)


def inlined(function: Function) -> Function:
    """The same, for one so small or so hot that passing the state to it would cost more than its work."""
    return _internal(function, forceinline=True)


def merged(function: Function) -> Function:
    """The same, for a large one with one caller. Each level of calls compiles all below it again."""
    return _internal(function, inline="always")


def shared(function: Function) -> Function:
    """For plain arithmetic that compiled code calls, and that Python runs as it is written."""
    return cast(Function, register_jitable(_nrt=False, error_model="numpy")(function))


def entry_point(function: Function) -> Function:
    """For a function that Python calls. It is cached on disk with all that it calls, and frees the GIL."""
    folder, usual = _cache_folder(), numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(folder)
    try:
        return cast(Function, numba.njit(cache=folder is not None, nogil=True, **_OPTIONS)(function))
    finally:
        numba.config.CACHE_DIR = usual

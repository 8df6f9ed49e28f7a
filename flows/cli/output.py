"""What commands print. Results go to stdout; warnings, progress and the status line go to stderr."""

import datetime
import decimal
import json
import logging
import math
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

from tracefit.analysis.document.result import printable, table_text
from tracefit.replay.core.diagnostic import worst_first
from tracefit.replay.core.progress import UNDER_WAY, handled_by

log = logging.getLogger(__name__)

_EVERY_S = 1.0
_PIPED_AFTER_S, _PIPED_RARELY_S = 3.0, 60.0


def say(text: str = "") -> None:
    """Print part of the result."""
    print(printable(text))


def fail(message: str, status: int) -> int:
    """Print an error and hand back the exit status."""
    print(f"error: {printable(message)}", file=sys.stderr)
    return status


def log_diagnostics(found: Iterable[str]) -> None:
    """Log diagnostics, the worst first. One of severity `info` says what was assumed, and is a note."""
    for each in worst_first(found):
        if each.severity == "info":
            log.info("note: %s", each)
        else:
            log.warning("%s", each)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


class _ReadOnce(logging.Filter):
    """A command may read a log twice, to check it and then in a flow. What it says of it is shown once."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if ".traces" not in record.name:
            return True
        new = record.getMessage() not in self._seen
        self._seen.add(record.getMessage())
        return new


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            print(self.format(record), file=sys.stderr, flush=True)  # which a status line may have replaced


def logging_to_stderr() -> AbstractContextManager[None]:
    """Show what the library logs under `tracefit`."""
    handler = _ToStderr()
    handler.setFormatter(_Formatter())
    handler.addFilter(_ReadOnce())
    return handled_by(handler)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, decimal.Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else value


def print_json(value: Any) -> None:
    """Print strict JSON: NaN and infinity become null, and times are ISO 8601."""
    print(json.dumps(_plain(value), default=str))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    say(table_text(columns, rows))


@contextmanager
def status_line(command: str) -> Iterator[None]:
    """Show what a long command is doing: on a terminal's last line, or else in a line now and then."""
    started, stack, ended = time.monotonic(), ExitStack(), threading.Event()

    def so_far() -> str:
        return next((f" {task.so_far}" for task in UNDER_WAY[:] if task.so_far), "")

    def words() -> str:
        each = {
            task.doing: task for task in UNDER_WAY[:]
        }  # of several threads that do the same, one is shown
        tasks = [f"{t.doing} {t.done / t.total:.0%}" if t.total else t.doing for t in each.values()]
        return f"{': '.join(tasks) or f'tracefit {command}'} ({time.monotonic() - started:.0f} s){so_far()}"

    def write() -> None:
        due_s, shown = 0.0, ""
        while not ended.wait(_EVERY_S):
            spent_s, found = time.monotonic() - started, so_far()
            if UNDER_WAY and spent_s >= _PIPED_AFTER_S and (spent_s >= due_s or found not in shown):
                with suppress(OSError):
                    print(printable(words()), file=sys.stderr, flush=True)
                due_s, shown = spent_s + min(spent_s, _PIPED_RARELY_S), found

    def show() -> None:
        if ended.wait(_EVERY_S):
            return
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner
        from rich.text import Text

        spinner = Spinner("line")

        def line() -> Spinner:
            spinner.update(text=Text(printable(words())))
            return spinner

        # What is printed meanwhile goes above the line.
        console = Console(file=sys.stderr, soft_wrap=True, highlight=False, markup=False, emoji=False)
        stack.enter_context(
            Live(console=console, get_renderable=line, transient=True, redirect_stdout=sys.stdout.isatty())
        )

    thread = threading.Thread(target=show if sys.stderr.isatty() else write, daemon=True)
    thread.start()
    with stack:
        try:
            yield
        finally:
            ended.set()
            thread.join()

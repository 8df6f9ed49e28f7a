"""The last line of a terminal, while a command works: what it is doing, how far it is, and for how long."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tracefit.analysis.document.terminal import printable
from tracefit.replay.core.progress import UNDER_WAY

_AFTER_S = 1.0


@contextmanager
def status_line(command: str) -> Iterator[None]:
    """A quick command shows none, and nor does one whose stderr is no terminal."""
    started, stack = time.monotonic(), ExitStack()

    def words() -> str:
        tasks = [f"{t.doing} {t.done / t.total:.0%}" if t.total else t.doing for t in UNDER_WAY[:]]
        return f"{': '.join(tasks) or f'tracefit {command}'} ({time.monotonic() - started:.0f} s)"

    def show() -> None:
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

    timer = threading.Timer(_AFTER_S, show)
    if sys.stderr.isatty():
        timer.start()
    with stack:
        try:
            yield
        finally:
            timer.cancel()
            if timer.is_alive():
                timer.join()

"""The `tracefit` command."""

import atexit
import gc
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import nullcontext

_SERVERS = ("emulate", "serve")  # they run until they are stopped


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status: 0 success, 1 a failed or invalid run, 2 bad input."""
    words = sys.argv[1:] if argv is None else list(argv)
    if argv is None:
        # What imports make lives to the end, and searching it for cycles would take a fifth of the time.
        gc.set_threshold(100_000, 20, 100)
        atexit.register(gc.freeze)
    from cyclopts import CycloptsError

    from tracefit.flows.cli import commands
    from tracefit.flows.cli.app import app
    from tracefit.flows.cli.output import fail, logging_to_stderr, status_line
    from tracefit.replay.core.errors import TracefitError, is_interruption

    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks a character still gets the rest
        sys.stdout.reconfigure(errors="backslashreplace")
    command, modules = "".join(words[:1]), [each.name for each in pkgutil.iter_modules(commands.__path__)]
    # Each module takes time to import, so the search stops at the one that has the command.
    for name in [command, "store", "jobs", "run", *modules]:
        if name in modules and (command.startswith("-") or command not in app):
            importlib.import_module(f"{commands.__name__}.{name}")
    try:
        with logging_to_stderr(), nullcontext() if command in _SERVERS else status_line(command):
            status = app(words, exit_on_error=False, print_error=False)
            sys.stdout.flush()
    except CycloptsError as error:
        return fail(f"{_invalid_options(error.__cause__) or error} (--help lists the options.)", 2)
    except TracefitError as error:
        return fail(str(error), error.exit_status)
    except (KeyboardInterrupt, RuntimeError) as error:
        if not is_interruption(error):
            raise
        return fail("Interrupted. What had finished is in the store.", 1)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        return fail(f"{error}. Check the path, its permissions and the free disk space.", 1)
    except ValueError as error:
        if not (problem := _invalid_options(error)):
            raise
        return fail(problem, 2)
    return status if isinstance(status, int) else 0


def _invalid_options(error: BaseException | None) -> str | None:
    """The words for pydantic's error, if it is one. Commands that only read the store do without pydantic."""
    from pydantic import ValidationError

    from tracefit.replay.core.options import explain

    return explain(error) if isinstance(error, ValidationError) else None

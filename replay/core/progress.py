"""How far long work has come. The library keeps count here, and the command line shows it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(eq=False)
class Progress:
    doing: str  # such as "Simulating"
    total: float | None = None
    done: float = 0
    so_far: str = ""  # a sentence with its first results; the outermost is shown


UNDER_WAY: list[Progress] = []  # the outermost first


@contextmanager
def tracking(doing: str, total: float | None = None) -> Iterator[Progress]:
    """Show progress within the block. Keep `done` up to date, in the unit of `total`."""
    UNDER_WAY.append(task := Progress(doing, total))
    try:
        yield task
    finally:
        UNDER_WAY.remove(task)


@contextmanager
def handled_by(handler: logging.Handler) -> Iterator[None]:
    """Send what the library logs to `handler` within the block, unless an outer block has one like it."""
    logger = logging.getLogger("tracefit")
    if any(type(other) is type(handler) for other in logger.handlers):
        yield
        return
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate

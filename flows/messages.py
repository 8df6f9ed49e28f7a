"""Where the progress and warnings that the library logs under `tracefit` go."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def handled_by(handler: logging.Handler) -> Iterator[None]:
    """Send them to `handler` within the block, unless an outer block has one of its kind."""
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

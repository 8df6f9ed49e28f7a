"""Where an experiment's configs run. `backend.py` has the protocol, and `kinds/` a module for each."""

import pkgutil
from functools import cache
from importlib import import_module
from typing import Any

from tracefit.replay.backends import kinds
from tracefit.replay.backends.backend import Backend


@cache
def backends() -> dict[str, type[Backend[Any]]]:
    """By `kind`, which is the module's name."""
    names = [module.name for module in pkgutil.iter_modules(kinds.__path__)]
    return {name: import_module(f"{kinds.__name__}.{name}").BACKEND for name in names}

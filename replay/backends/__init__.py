"""Where an experiment's configs run. `backend.py` has the protocol, and `kinds/` a module for each."""

import pkgutil
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from typing import Any

from tracefit.replay.backends import kinds
from tracefit.replay.backends.backend import Backend
from tracefit.replay.servers.endpoint import Endpoint


@cache
def backends() -> dict[str, type[Backend[Any]]]:
    """By `kind`, which is the module's name."""
    names = [module.name for module in pkgutil.iter_modules(kinds.__path__)]
    return {name: import_module(f"{kinds.__name__}.{name}").BACKEND for name in names}


def endpoint_of(
    options: Mapping[str, Any], api_key: str | None, read_secret: Callable[[str], str]
) -> Endpoint:
    """A server that is already up, from the keys of `kind = "url"` among the options."""
    from tracefit.replay.backends.kinds.url import UrlSettings

    given = {name: value for name, value in options.items() if name in UrlSettings.model_fields}
    return UrlSettings(**given).endpoint(api_key, read_secret)

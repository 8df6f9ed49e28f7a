"""What Prefect records of a call of a flow. It does so before the flow can refuse or clean a parameter."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from prefect import Flow

from tracefit.analysis.planning.question import read_fleet
from tracefit.replay.backends.settings import SECRET_NAME
from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.flags import normal_flags
from tracefit.replay.deployment.harmless import harmless_flags, harmless_url
from tracefit.replay.deployment.serve_line import read_line
from tracefit.replay.servers.endpoint import base_url

F = TypeVar("F", bound=Flow[Any, Any])
_WITHHELD = "***"


def recorded_without_secrets(flow: F) -> F:
    """Decorate a flow, so that its runs show only harmless values. The flow itself gets the exact ones."""
    serialize = flow.serialize_parameters
    flow.serialize_parameters = lambda parameters: _harmless("", serialize(parameters))  # type: ignore[method-assign]
    return flow


def _harmless(key: str, value: Any) -> Any:
    try:
        if isinstance(value, list):
            return [_harmless(key, each) for each in value]
        if isinstance(value, dict) and key == "flags":
            return harmless_flags(normal_flags(value))
        if isinstance(value, dict):
            return {name: _harmless(name, each) for name, each in value.items()}
        return _BY_PARAMETER.get(key, _location)(value) if isinstance(value, str) else value
    except InputError:  # the flow refuses it too, and says why
        return _WITHHELD


def _location(text: str) -> str:
    """A path or a bucket stays. A URL loses its user, its password and its query."""
    return re.sub(r"(?<=://).*(?=@)|(?<=\?).*", _WITHHELD, text, flags=re.DOTALL) if "://" in text else text


def _server(url: str) -> str:
    return harmless_url(base_url(url))


def _secret_name(text: str) -> str:
    return text if SECRET_NAME.fullmatch(text.strip()) else _WITHHELD


def _header(text: str, value_of: Callable[[str], str] = lambda _: _WITHHELD) -> str:
    found = re.fullmatch(r"([\w-]+)=([^=].*)", text)
    return f"{found[1]}={value_of(found[2])}" if found else _WITHHELD


_BY_PARAMETER: dict[str, Callable[[str], str]] = {
    "url": _server,
    "metrics_url": _server,
    "api_key": _secret_name,
    "provider_key": _secret_name,
    "header": _header,
    "header_env": lambda text: _header(text, _secret_name),
    "serve": lambda text: str(read_line(text)),
    "current": lambda text: "{}x{} {}".format(*read_fleet(text)),
}

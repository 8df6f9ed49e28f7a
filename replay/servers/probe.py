"""What a running server says of itself. These calls are not timed, so they use httpx."""

import ssl
from dataclasses import dataclass
from functools import cache
from typing import Any

import httpx

from tracefit.replay.errors import InputError, RunError
from tracefit.replay.server_metrics import parse_metrics, samples
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import Endpoint

EMULATOR_OWNER = "tracefit-emulator"
# Where a name stands in several sections of vLLM's config, the flag sets the first of these.
_SECTIONS = ("scheduler_config", "cache_config", "model_config", "parallel_config")


@dataclass(frozen=True)
class Facts:
    model: str  # the name to put in requests
    weights: str  # the model behind that name
    settings: dict[str, Any]  # by flag name; it may hold secrets, so only chosen ones are stored
    version: str | None
    has_metrics: bool
    emulated: bool
    emulated_gpu: str | None


@cache
def _plain_context() -> ssl.SSLContext:
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def session(
    url: str, api_key: str | None, timeout_s: float = 20, transport: httpx.BaseTransport | None = None
) -> httpx.Client:
    """Reaches the server as the timed client does: with the system's certificates, and through no proxy."""
    return httpx.Client(
        base_url=url,
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        verify=ssl.create_default_context() if url.startswith("https") else _plain_context(),
        trust_env=False,
        timeout=timeout_s,
        transport=transport,
    )


def is_healthy(url: str, api_key: str | None, transport: httpx.BaseTransport | None = None) -> bool:
    """Whether the server is ready. Behind a gateway that hides /health, /v1/models tells."""
    try:
        with session(url, api_key, 5, transport) as http:
            status = http.get("/health").status_code
            return status == 200 or (status < 500 and http.get("/v1/models").status_code < 500)
    except httpx.HTTPError:
        return False


def _object(response: httpx.Response) -> dict[str, Any]:
    try:
        value = response.json() if response.status_code == 200 else None
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {}


def read_facts(endpoint: Endpoint, config: Config) -> Facts:
    """Check that the server can be used, and read its model, limits and settings."""
    try:
        with session(endpoint.url, endpoint.api_key, transport=endpoint.transport) as http:
            card = _model_card(http.get("/v1/models"), endpoint, config)
            info = _object(http.get("/server_info", params={"config_format": "json"}))
            version = _object(http.get("/version")).get("version")
            page = http.get("/metrics")
            props = _object(http.get("/props")) if config.engine.name == "llama.cpp" else {}
    except httpx.HTTPError as error:
        raise RunError(
            f"Cannot reach {endpoint.url}: {error or type(error).__name__}. Check the URL and that "
            "the server "
            "is up. For a private certificate authority, set SSL_CERT_FILE."
        ) from None
    text = page.text if page.status_code == 200 else ""
    gauges = parse_metrics(text)
    settings = _cache_labels(text) | _flatten(info.get("vllm_config"))
    if isinstance(card.get("max_model_len"), int):
        settings["max_model_len"] = card["max_model_len"]
    if "total_slots" in props:
        settings["parallel"] = props["total_slots"]
    version = version or props.get("build_info")
    return Facts(
        model=card["id"],
        weights=str(card.get("root") or card["id"]),
        settings=settings | {"served_model_name": card["id"]},
        version=str(version) if version else None,
        has_metrics=bool(gauges),
        emulated=card.get("owned_by") == EMULATOR_OWNER,
        emulated_gpu=(info.get("tracefit_emulator") or {}).get("gpu"),
    )


def _model_card(response: httpx.Response, endpoint: Endpoint, config: Config) -> dict[str, Any]:
    if response.status_code in (401, 403):
        problem = "refused the API key" if endpoint.api_key else "needs an API key"
        raise InputError(
            f"{endpoint.url} {problem} (HTTP {response.status_code}). Put the key in an environment variable "
            "and name it in --api-key-env, or in api_key under [server]."
        )
    listed = _object(response).get("data")
    cards = (
        [c for c in listed if isinstance(c, dict) and isinstance(c.get("id"), str)]
        if isinstance(listed, list)
        else []
    )
    if config.model is None:
        if not cards:
            raise RunError(
                f"{endpoint.url}/v1/models lists no model (HTTP {response.status_code}). Check the URL, or "
                "name the model with --model."
            )
        if len({card.get("root") or card["id"] for card in cards if not card.get("parent")}) > 1:
            raise InputError(
                f"The server has {', '.join(c['id'] for c in cards[:20])}. Choose one with --model."
            )
        return cards[0]
    for key in ("id", "root"):
        if card := next((card for card in cards if card.get(key) == config.model), None):
            return card
    if cards and config.engine.name == "vllm":
        raise InputError(
            f"The server has {', '.join(c['id'] for c in cards[:20])}, and not {config.model}. Correct the "
            "model's name."
        )
    return {"id": config.model}


def _cache_labels(text: str) -> dict[str, Any]:
    """Without dev mode, the labels of one metric are all that vLLM shows of its config."""
    words = {"True": True, "False": False, "None": None}
    labels = next((labels for name, labels, _ in samples(text) if name == "vllm:cache_config_info"), {})
    return {k: words.get(v, int(v) if v.isdecimal() else v) for k, v in labels.items() if k != "engine"}


def _flatten(vllm_config: object) -> dict[str, Any]:
    if not isinstance(vllm_config, dict):  # older versions give one string
        return {}
    settings = dict(vllm_config)
    for name in (*(name for name in vllm_config if name not in _SECTIONS), *reversed(_SECTIONS)):
        if isinstance(section := vllm_config.get(name), dict):
            settings |= section
    return settings

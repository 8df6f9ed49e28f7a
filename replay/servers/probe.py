"""Asking a running server what it is, and which requests it takes. These untimed calls use httpx."""

import secrets
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import httpx

from tracefit.replay.client.messages import Settings
from tracefit.replay.client.prompts import headers_for, redacted
from tracefit.replay.client.reply import Reply
from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.deployment.flags import Flags
from tracefit.replay.deployment.harmless import harmless_url
from tracefit.replay.runs.server_metrics import parse_metrics, samples
from tracefit.replay.servers.config import ENGINES, Config, Engine
from tracefit.replay.servers.endpoint import Endpoint

EMULATOR_OWNER = "tracefit-emulator"
_GATEWAY_OWNER = "openai"  # as LiteLLM has it for every model
# Where a name stands in several sections of vLLM's config, the flag sets the first of these.
_SECTIONS = ("scheduler_config", "cache_config", "model_config", "parallel_config")

Card = dict[str, Any]  # an entry of /v1/models
_TRIAL_USER_AGENT = "tracefit-trial"
TRIAL_PROMPT_TOKENS = 8
_TRIAL_OUTPUT_TOKENS = 4  # some versions refuse min_tokens only above 1
_SERVED = ("ok", "short_output", "long_output", "prompt_mismatch", "bad_usage", "no_text")


@dataclass(frozen=True)
class ReplicaFacts:
    """What one engine reports of itself."""

    card: Card
    settings: Flags = field(default_factory=dict)  # by flag name; may hold secrets, so few are stored
    version: str | None = None
    metrics_url: str | None = None  # where it has vLLM's metrics
    emulated_gpu: str | None = None


@dataclass(frozen=True)
class ServerFacts:
    model: str  # the name to put in requests
    weights: str  # the model behind that name
    aliases: Sequence[str]  # every other name under which the server offers those weights
    engine: Engine
    replicas: Sequence[ReplicaFacts]  # never empty; behind a router that hides them, one that tells little
    hidden: bool  # a router or gateway answers, and no engine behind it was read

    @property
    def settings(self) -> Flags:
        return self.replicas[0].settings

    @property
    def emulated(self) -> bool:
        return self.replicas[0].card.get("owned_by") == EMULATOR_OWNER


@cache
def _plain_context() -> ssl.SSLContext:
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _http_client(endpoint: Endpoint, timeout_s: float = 20, url: str | None = None) -> httpx.Client:
    """Reach the server as the timed client does: with the system's certificates, and through no proxy."""
    url = url or endpoint.url
    return httpx.Client(
        base_url=url,
        headers=dict(headers_for(url, endpoint.url, endpoint.headers)),
        verify=ssl.create_default_context() if url.startswith("https") else _plain_context(),
        trust_env=False,
        timeout=timeout_s,
        transport=endpoint.transport,
    )


def is_healthy(endpoint: Endpoint) -> bool:
    """Whether the server is ready. Only an engine is asked for /health: LiteLLM's bills every model."""
    try:
        with _http_client(endpoint, 5) as http:
            if endpoint.ours and (status := http.get("/health").status_code) != 404:
                return status == 200
            models = http.get("/v1/models")
            is_engine = any(card.get("owned_by") == "vllm" for card in _cards(models))
            return (http.get("/health") if is_engine else models).status_code < 500
    except httpx.HTTPError:
        return False


def read_facts(endpoint: Endpoint, config: Config) -> ServerFacts:
    """Check that the server can be used, and read its model, limits and settings."""
    with _reaching(endpoint, endpoint.url) as http:
        card = _model_card(listing := http.get("/v1/models"), endpoint, config)
        gateway = card.get("owned_by") == _GATEWAY_OWNER
        # vllm-router hands every other route to a replica of its choice, so no two answers need agree.
        routed = gateway or (not endpoint.ours and "workers" in _object(http.get("/workers")))
        alone = None if routed or endpoint.metrics_urls else _replica(http, f"{endpoint.url}/metrics", card)
        behind = _behind_litellm(http, card["id"]) if gateway else None
    replicas = [alone] if alone else [_named_replica(endpoint, url) for url in endpoint.metrics_urls]
    first = replicas[0].card if replicas else card
    owners = {engine.owner: engine for engine in ENGINES.values() if engine.owner}
    found = owners.get(first.get("owned_by", ""), config.engine)
    weights = str(card.get("root") or first.get("root") or behind or card["id"])
    names = [card["id"], *(each["id"] for each in _cards(listing) if each.get("root") == weights)]
    return ServerFacts(
        model=card["id"],
        weights=weights,
        aliases=[name for name in dict.fromkeys(names) if name != weights],
        engine=found if config.engine.name == "vllm" != found.name else config.engine,
        replicas=replicas or [ReplicaFacts(card, _limits(card))],
        hidden=not replicas,
    )


@contextmanager
def _reaching(endpoint: Endpoint, url: str) -> Iterator[httpx.Client]:
    try:
        with _http_client(endpoint, url=url) as http:
            yield http
    except httpx.HTTPError as error:
        raise RunError(
            f"Cannot reach {harmless_url(url)}: {error or type(error).__name__}. Check the URL and that the "
            "server is up. For a private certificate authority, set SSL_CERT_FILE."
        ) from None


def _named_replica(endpoint: Endpoint, metrics_url: str) -> ReplicaFacts:
    with _reaching(endpoint, metrics_url.removesuffix("/metrics")) as http:
        card = next(iter(_cards(http.get("/v1/models"))), {})
        found = None if "workers" in _object(http.get("/workers")) else _replica(http, metrics_url, card)
    if not found or not (found.metrics_url or card.get("owned_by") not in (None, "vllm", _GATEWAY_OWNER)):
        raise InputError(
            f"{harmless_url(metrics_url)} does not have the metrics of one engine. Give each replica's own "
            "address, and start it without --disable-log-stats."
        )
    return found


def _replica(http: httpx.Client, metrics_url: str, card: Card) -> ReplicaFacts | None:
    """Read one engine. Return None for the production-stack router, which stalls on every scrape."""
    page = http.get(metrics_url)
    text = page.text if page.status_code == 200 else ""
    if any(name.startswith("router_") or "server" in labels for name, labels, _ in samples(text)):
        return None
    info = _object(http.get("/server_info", params={"config_format": "json"}))
    props = _object(http.get("/props")) if card.get("owned_by") == ENGINES["llama.cpp"].owner else {}
    slots = {"parallel": props["total_slots"]} if "total_slots" in props else {}
    own = _sglang_settings(http, info) if card.get("owned_by") == ENGINES["sglang"].owner else {}
    version = _object(http.get("/version")).get("version") or props.get("build_info") or own.get("version")
    return ReplicaFacts(
        card,
        _cache_labels(text) | _flatten(info.get("vllm_config")) | own | _limits(card) | slots,
        str(version) if version else None,
        metrics_url if parse_metrics(text) else None,
        (info.get("tracefit_emulator") or {}).get("gpu"),
    )


def _sglang_settings(http: httpx.Client, info: dict[str, Any]) -> dict[str, Any]:
    """SGLang reports its flags at the top level, spelled shortest. Older versions have another route."""
    info = info or _object(http.get("/get_server_info"))
    sizes = {"tp": "tensor", "pp": "pipeline", "ep": "expert"}
    if not info.get("enable_dp_attention"):  # its ranks then share the GPUs of tp_size
        sizes["dp"] = "data"
    return info | {
        spelling: info[f"{short}_size"]
        for short, kind in sizes.items()
        for spelling in (short, f"{kind}_parallel_size")
        if f"{short}_size" in info
    }


def _limits(card: Card) -> dict[str, Any]:
    length = card.get("max_model_len")
    if length is None and card.get("max_input_tokens") == card.get("max_output_tokens"):
        length = card.get("max_input_tokens")  # LiteLLM gives vLLM's one limit as both
    found = {
        "max_model_len": length if isinstance(length, int) else None,
        "served_model_name": card.get("id"),
    }
    return {name: value for name, value in found.items() if value}


def _behind_litellm(http: httpx.Client, alias: str) -> str | None:
    """The model that an alias stands for, without its provider's prefix."""
    for entry in _listed(http.get("/model/info")):
        if entry.get("model_name") == alias and isinstance(params := entry.get("litellm_params"), dict):
            return str(params.get("model", "")).partition("/")[2] or None
    return None


def _object(response: httpx.Response) -> dict[str, Any]:
    try:
        value = response.json() if response.status_code == 200 else None
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {}


def _listed(response: httpx.Response) -> list[dict[str, Any]]:
    listed = _object(response).get("data")
    return [entry for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []


def _cards(response: httpx.Response) -> list[Card]:
    return [card for card in _listed(response) if isinstance(card.get("id"), str)]


def _check_authorized(response: httpx.Response, endpoint: Endpoint) -> None:
    if response.status_code in (401, 403):
        problem = "refused the API key" if endpoint.headers else "needs an API key"
        raise InputError(
            f"{harmless_url(endpoint.url)} {problem} (HTTP {response.status_code}). Put the key in an "
            "environment variable and name it in --api-key-env or --header-env, or in api_key or header_env "
            "under [server]."
        )


def _model_card(response: httpx.Response, endpoint: Endpoint, config: Config) -> Card:
    _check_authorized(response, endpoint)
    cards = _cards(response)
    names = ", ".join(card["id"] for card in cards[:20])
    if config.model is None:
        if not cards:
            raise RunError(
                f"{harmless_url(endpoint.url)}/v1/models lists no model (HTTP {response.status_code}). Check "
                "the URL, or name the model with --model."
            )
        if len({card.get("root") or card["id"] for card in cards if not card.get("parent")}) > 1:
            raise InputError(f"The server has {names}. Choose one with --model.")
        return cards[0]
    alias = config.flags.get("served_model_name")
    for key, wanted in (("id", config.model), ("root", config.model), ("id", alias)):
        if card := next((card for card in cards if wanted and card.get(key) == wanted), None):
            return card
    if cards and config.engine.name == "vllm":
        raise InputError(f"The server has {names}, and not {config.line.model}. Correct the model's name.")
    return {"id": config.model, "owned_by": cards[0].get("owned_by") if cards else None}


def _cache_labels(text: str) -> dict[str, Any]:
    """Without dev mode, the labels of one metric are all that vLLM shows of its config."""
    words = {"True": True, "False": False, "None": None}
    labels = next((labels for name, labels, _ in samples(text) if name == "vllm:cache_config_info"), {})
    return {k: words.get(v, int(v) if v.isdecimal() else v) for k, v in labels.items() if k != "engine"}


def _flatten(vllm_config: object) -> dict[str, Any]:
    if not isinstance(vllm_config, dict):  # older versions give one string
        return {}
    settings: dict[str, Any] = {}
    for name in (*(name for name in vllm_config if name not in _SECTIONS), *reversed(_SECTIONS)):
        if isinstance(section := vllm_config.get(name), dict):
            settings |= section
    return settings | vllm_config


@dataclass(frozen=True)
class TrialAnswer:
    status: str
    detail: str
    prompt_tokens: int | None = None

    @property
    def served(self) -> bool:
        return self.status in _SERVED

    def __str__(self) -> str:
        return f"{self.status}: {self.detail}" if self.detail else self.status


def settings_for(endpoint: Endpoint, engine: Engine, model: str) -> Settings:
    """The route and the fields of a request."""
    body = {"model": model, "temperature": 0, "stream": True, "stream_options": engine.stream_options}
    return Settings(
        url=endpoint.url + ("/v1/chat/completions" if engine.api == "chat" else "/v1/completions"),
        body=body | engine.force,
        length_fields=list(engine.length_fields),
        chat=engine.api == "chat",
        connect_ahead=engine.connect_ahead,
    )


def send_trial(
    endpoint: Endpoint, engine: Engine, model: str, text: str | None, timeout_s: float
) -> TrialAnswer:
    """Send one small request like those of a run. Its prompt is `text`, or token ids if that is None."""
    settings = settings_for(endpoint, engine, model)
    prompt = text or [1000 + secrets.randbelow(9000) for _ in range(TRIAL_PROMPT_TOKENS)]
    content = {"messages": [{"role": "user", "content": prompt}]} if settings.chat else {"prompt": prompt}
    body = settings.body | dict.fromkeys(settings.length_fields, _TRIAL_OUTPUT_TOKENS) | content
    try:
        with _http_client(endpoint, timeout_s) as http:
            response = http.post(settings.url, json=body, headers={"User-Agent": _TRIAL_USER_AGENT})
    except httpx.HTTPError as error:
        return TrialAnswer("no answer", type(error).__name__)
    _check_authorized(response, endpoint)
    kind = "text/event-stream" if b"data:" in response.content else "application/json"
    reply = Reply(TRIAL_PROMPT_TOKENS, _TRIAL_OUTPUT_TOKENS)
    reply.feed(
        f"HTTP/1.1 {response.status_code} X\r\nContent-Type: {kind}\r\n\r\n".encode() + response.content, 0
    )
    status = reply.outcome()
    detail = redacted(
        reply.detail or ("" if status in _SERVED else response.text), endpoint.headers, settings.url
    )
    return TrialAnswer(
        status, " ".join(detail.split())[:300], reply.usage.prompt_tokens if reply.usage else None
    )


def negotiate(endpoint: Endpoint, engine: Engine, model: str, timeout_s: float) -> tuple[Engine, TrialAnswer]:
    """Find the form of request that the endpoint takes. Only a refusal leads to another trial request."""
    forms = [
        engine,
        replace(engine, takes_token_ids=False),
        replace(engine, takes_token_ids=False, api="chat"),
    ]
    answers = []
    for form in forms[:1] if engine.api == "chat" else forms[not engine.takes_token_ids :]:
        text = None if form.takes_token_ids and form.api != "chat" else "a trial of what this endpoint takes"
        answer = send_trial(endpoint, form, model, text, timeout_s)
        while not answer.served and (plainer := _without_refused_field(form, answer.detail)):
            form, answer = plainer, send_trial(endpoint, plainer, model, text, timeout_s)
        if answer.served:
            return form, answer
        answers.append(answer)
        if answer.status in ("no answer", "http_429", "http_503"):  # these say nothing of the request
            return engine, answer
    if all(answer.status.startswith(("http_4", "not_streamed")) for answer in answers):
        raise RunError(
            f"{endpoint.name} streams neither token ids, text nor chat, so nothing was measured. Check the "
            f"URL, the model and --engine. It answered {'; '.join(dict.fromkeys(map(str, answers)))}"
        )
    return engine, answers[0]


def _without_refused_field(engine: Engine, refusal: str) -> Engine | None:
    """Neither field is needed: ignore_eos forces the length, and the last event has the counts."""
    if "min_tokens" in refusal and "min_tokens" in engine.length_fields:
        return replace(engine, length_fields=("max_tokens",))
    if "continuous_usage_stats" in refusal and "continuous_usage_stats" in engine.stream_options:
        return replace(engine, stream_options={"include_usage": True})
    return None

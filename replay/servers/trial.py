"""Finding out, with one small request, what an endpoint takes. Only a refusal leads to another."""

import secrets
from dataclasses import dataclass, replace

import httpx

from tracefit.replay.client.messages import Settings
from tracefit.replay.client.prompts import redacted
from tracefit.replay.client.reply import Reply
from tracefit.replay.core.errors import RunError
from tracefit.replay.servers.endpoint import Endpoint
from tracefit.replay.servers.engines import Engine
from tracefit.replay.servers.probe import check_authorized, session

USER_AGENT = "tracefit-trial"
PROMPT_TOKENS = 8
_OUTPUT_TOKENS = 4  # some versions refuse min_tokens only above 1
_SERVED = ("ok", "short_output", "long_output", "prompt_mismatch", "bad_usage", "no_text")


@dataclass(frozen=True)
class Answer:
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


def send(endpoint: Endpoint, engine: Engine, model: str, text: str | None, timeout_s: float) -> Answer:
    """One request like those of a run, of this text or else of token ids."""
    settings = settings_for(endpoint, engine, model)
    prompt = text or [1000 + secrets.randbelow(9000) for _ in range(PROMPT_TOKENS)]
    content = {"messages": [{"role": "user", "content": prompt}]} if settings.chat else {"prompt": prompt}
    body = settings.body | dict.fromkeys(settings.length_fields, _OUTPUT_TOKENS) | content
    try:
        with session(endpoint, timeout_s) as http:
            response = http.post(settings.url, json=body, headers={"User-Agent": USER_AGENT})
    except httpx.HTTPError as error:
        return Answer("no answer", type(error).__name__)
    check_authorized(response, endpoint)
    kind = "text/event-stream" if b"data:" in response.content else "application/json"
    reply = Reply(PROMPT_TOKENS, _OUTPUT_TOKENS)
    reply.feed(
        f"HTTP/1.1 {response.status_code} X\r\nContent-Type: {kind}\r\n\r\n".encode() + response.content, 0
    )
    status = reply.outcome()
    detail = redacted(
        reply.detail or ("" if status in _SERVED else response.text), endpoint.headers, settings.url
    )
    return Answer(status, " ".join(detail.split())[:300], reply.usage.prompt_tokens if reply.usage else None)


def negotiate(endpoint: Endpoint, engine: Engine, model: str, timeout_s: float) -> tuple[Engine, Answer]:
    """`engine` as this endpoint takes it. If the server fails whatever it is sent, that is the answer."""
    forms = [
        engine,
        replace(engine, takes_token_ids=False),
        replace(engine, takes_token_ids=False, api="chat"),
    ]
    answers = []
    for form in forms[:1] if engine.api == "chat" else forms[not engine.takes_token_ids :]:
        text = None if form.takes_token_ids and form.api != "chat" else "a trial of what this endpoint takes"
        answer = send(endpoint, form, model, text, timeout_s)
        while not answer.served and (plainer := _without_refused_field(form, answer.detail)):
            form, answer = plainer, send(endpoint, plainer, model, text, timeout_s)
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

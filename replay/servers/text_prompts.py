"""Exact prompt lengths for a server that takes only text."""

import re
from functools import cache

import httpx

from tracefit.replay.errors import InputError, RunError
from tracefit.replay.servers.endpoint import Endpoint
from tracefit.replay.servers.probe import session
from tracefit.replay.traces.tokenizer import load_tokenizer

_WORDS = 256  # the client picks one with each random byte


@cache
def one_token_words(tokenizer_name: str) -> list[str]:
    """Words, each with its leading space, of which any n make exactly n tokens."""
    tokenizer = load_tokenizer(tokenizer_name)
    words: list[str] = []
    for token, _ in sorted(tokenizer.get_vocab().items(), key=lambda item: item[1]):
        if match := re.fullmatch(r"[Ġ▁ ]([a-z]{3,10})", token):
            # A chat template may strip the first space, so the bare word must be one token as well.
            texts = (f"{match[1]} {match[1]}", f"a {match[1]}")
            if all(len(tokenizer.encode(text, add_special_tokens=False)) == 2 for text in texts):
                words.append(f" {match[1]}")
        if len(words) == _WORDS:
            return words
    raise InputError(
        f"{tokenizer_name} has fewer than {_WORDS} one-token words. Name another with `tokenizer`."
    )


def template_tokens(endpoint: Endpoint, route: str, model: str, words: list[str]) -> int:
    """How many tokens the server adds to a text, found by sending one."""
    text = "".join(words[:8])
    content = {"messages": [{"role": "user", "content": text}]} if "chat" in route else {"prompt": text}
    try:
        # The first request may load the model.
        with session(endpoint.url, endpoint.api_key, 600, endpoint.transport) as http:
            reply = http.post(route, json={"model": model, "max_tokens": 1, "stream": False, **content})
        return int(reply.raise_for_status().json()["usage"]["prompt_tokens"]) - 8
    except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
        raise RunError(
            f"{route} did not count the tokens of a trial prompt ({error!r}), so prompts cannot be "
            "made exact. "
            "Check the engine and api settings."
        ) from None

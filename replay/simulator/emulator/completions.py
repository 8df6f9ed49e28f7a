"""Completion and chat requests, and their replies in vLLM's layout."""

import re
import time
import zlib
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tracefit.replay.simulator.emulator.connection import Connection, HttpError
from tracefit.replay.simulator.emulator.engine import Generation
from tracefit.replay.simulator.scheduler_config import SchedulerConfig

_TEXT = " the"  # one token in every common vocabulary
_PIECE = re.compile(r"\s?\w{1,8}|\s?[^\w\s]|\s+")
# No model is here to end a reply, so one without max_tokens has these lengths.
_DEFAULT_COMPLETION_TOKENS, _DEFAULT_CHAT_TOKENS = 16, 128


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _Part(msgspec.Struct):
    text: str = ""


class _Message(msgspec.Struct):
    role: str
    content: str | list[_Part] | None = None


class CompletionRequest(msgspec.Struct):
    """The fields that matter here. Others are accepted and ignored, as vLLM does."""

    model: str | None = None
    prompt: str | list[int | str | list[int]] | None = None
    messages: list[_Message] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    n: int | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    cache_salt: str | None = None
    priority: int = 0

    @classmethod
    def parse(cls, body: bytearray) -> "CompletionRequest":
        try:
            request = msgspec.json.decode(body, type=cls)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise HttpError(400, f"The request cannot be read: {error}") from None
        if request.n not in (None, 1):
            raise HttpError(400, "The emulator makes one choice for a request. Set n to 1.")
        return request

    def token_ids(self, chat: bool, vocab: int) -> NDArray[np.int64]:
        """Text is cut into word pieces, since the emulator has no tokenizer."""
        prompt: Any = "".join(map(_as_text, self.messages or ())) if chat else self.prompt
        if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
            prompt = prompt[0]
        if not prompt:
            raise HttpError(400, f"The {'messages' if chat else 'prompt'} cannot be empty.")
        if isinstance(prompt, str):
            return np.array([zlib.crc32(piece.encode()) for piece in _PIECE.findall(prompt)], np.int64)
        if set(map(type, prompt)) != {int}:
            raise HttpError(400, "The emulator takes one prompt in a request.")
        if min(prompt) < 0 or max(prompt) >= vocab:
            raise HttpError(400, f"A token id is out of the vocabulary of {vocab}.")
        return np.array(prompt, np.int64)

    def output_tokens(self, chat: bool, prompt_tokens: int, config: SchedulerConfig) -> int:
        """Like vLLM, this silently shortens a reply to fit max_model_len, unless min_tokens forbids it."""
        room = config.max_model_len - prompt_tokens
        if room < 1:
            raise HttpError(
                400,
                f"This model's maximum context length is {config.max_model_len} tokens. However, your prompt "
                f"contains {prompt_tokens} input tokens. Please reduce the length of the input prompt.",
            )
        asked = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        if asked is None:
            asked = max(_DEFAULT_CHAT_TOKENS, self.min_tokens or 0) if chat else _DEFAULT_COMPLETION_TOKENS
        if asked < 1:
            raise HttpError(400, f"max_tokens must be at least 1, got {asked}.")
        tokens = min(asked, room)
        if (self.min_tokens or 0) > tokens:
            raise HttpError(
                400, f"min_tokens must be less than or equal to max_tokens={tokens}, got {self.min_tokens}."
            )
        if prompt_tokens + tokens > config.longest_request:
            raise HttpError(
                400, f"This request can never fit the KV cache of {config.longest_request - 1} tokens."
            )
        return tokens


def _as_text(message: _Message) -> str:
    content = message.content or ""
    return f"{message.role}:{content if isinstance(content, str) else ''.join(p.text for p in content)}\n"


class ReplyWriter:
    """Writes one generation to its connection."""

    def __init__(
        self, connection: Connection, request: CompletionRequest, *, chat: bool, model: str, request_id: str
    ) -> None:
        options = request.stream_options or _StreamOptions()
        self._connection, self._chat, self._streams = connection, chat, bool(request.stream)
        self._final_usage = bool(options.include_usage)
        self._running_usage = self._final_usage and bool(options.continuous_usage_stats)
        kind = (
            "text_completion"
            if not chat
            else "chat.completion.chunk"
            if request.stream
            else "chat.completion"
        )
        prefix = "chatcmpl" if chat else "cmpl"
        self._head = {
            "id": f"{prefix}-{request_id}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._token = self._event_start(self._choice(_TEXT, None))
        if self._streams:
            connection.start_stream()

    def on_token(self, generation: Generation) -> None:
        last = generation.tokens == generation.output_tokens
        if not self._streams:
            if last:
                choices = [self._choice(_TEXT * generation.tokens, "length")]
                self._connection.respond_json(self._head | {"choices": choices, "usage": _usage(generation)})
            return
        start, new = self._token, generation.tokens - generation.streamed
        if last or new > 1:
            start = self._event_start(self._choice(_TEXT * new, "length" if last else None))
        events = start + self._event_end(generation, generation.tokens)
        if self._chat and not generation.streamed:
            role = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
            events = self._event_start(role) + self._event_end(generation, 0) + events
        if not last:
            self._connection.stream(events)
            return
        if self._final_usage:
            events += b"data: %b\n\n" % msgspec.json.encode(
                self._head | {"choices": [], "usage": _usage(generation)}
            )
        self._connection.end_stream(events + b"data: [DONE]\n\n")

    def _choice(self, text: str, finish_reason: str | None) -> dict[str, Any]:
        content: dict[str, Any] = {"text": text}
        if self._chat:
            content = (
                {"delta": {"content": text}}
                if self._streams
                else {"message": {"role": "assistant", "content": text}}
            )
        return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}

    def _event_start(self, choice: dict[str, Any]) -> bytes:
        return b"data: " + msgspec.json.encode(self._head | {"choices": [choice]}).removesuffix(b"}")

    def _event_end(self, generation: Generation, tokens: int) -> bytes:
        if not self._running_usage:
            return b"}\n\n"
        prompt = len(generation.prompt)
        usage = b',"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d}}\n\n'
        return usage % (prompt, prompt + tokens, tokens)


def _usage(generation: Generation) -> dict[str, Any]:
    return {
        "prompt_tokens": len(generation.prompt),
        "total_tokens": len(generation.prompt) + generation.tokens,
        "completion_tokens": generation.tokens,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
    }

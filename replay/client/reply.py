"""Reading one streamed reply, however its bytes are split, into token times and an outcome."""

from array import array
from typing import Any

import httptools
import msgspec

_LONGEST_BODY = 65_536  # of an error; the rest is dropped
_LONGEST_EVENT = 8 << 20
_END_OF_EVENT = b"\n\n\r\n"  # and of its HTTP chunk


class _Delta(msgspec.Struct, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Counts(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Usage(_Counts, gc=False):
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None  # older vLLM marks an error here, beside `message`
    message: Any = None


class _Unfinished(msgspec.Struct, gc=False):
    finish_reason: None = None


class _OnlyCounts(_Counts, gc=False):
    prompt_tokens_details: None = None


class _PlainEvent(msgspec.Struct, gc=False):
    """An event that has nothing to tell but its counts. Any other fails to decode as this."""

    choices: tuple[_Unfinished]
    usage: _OnlyCounts


_decode = msgspec.json.Decoder(_Event).decode
_decode_plain = msgspec.json.Decoder(_PlainEvent).decode


class Reply:
    """Feed it each read with its time. Once `done`, `outcome` says how the request went."""

    def __init__(self, prompt_tokens: int, output_tokens: int) -> None:
        self.token_us = array("q")
        self.done = False
        self.read_us = -(2**62)
        self.events = 0
        self.cached_tokens: int | None = None
        self.usage: _Counts | None = None
        self.detail = ""
        self._prompt_tokens, self._output_tokens = prompt_tokens, output_tokens
        self._parser: Any = httptools.HttpResponseParser(self)
        self._status = 0
        self._streaming = self._between_events = False
        self._rest = b""
        self._failure: str | None = None
        self._finish_reason: str | None = None
        self._ends_empty = False
        self._closed_properly = False

    def feed(self, data: bytes, t_us: int) -> None:
        # Tokens share a time only if they share a read.
        self.read_us = t_us if t_us > self.read_us else self.read_us + 1
        if self._between_events:
            # Nearly every read is one HTTP chunk with one more token, and would leave the parser as it is.
            size, _, chunk = data.partition(b"\r\ndata:")
            try:
                usage, times = _decode_plain(chunk).usage, self.token_us
                if (
                    usage.completion_tokens == len(times) + 1 < self._output_tokens
                    and int(size, 16) == len(chunk) + 3
                    and chunk.endswith(_END_OF_EVENT)
                ):
                    self.usage = usage
                    times.append(self.read_us)
                    self.events += 1
                    return
            except ValueError:
                pass
        self._between_events = False
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            if not self.done:
                self.fail("bad_reply", "the reply is not HTTP")
        self._between_events &= data[-4:] == _END_OF_EVENT

    def fail(self, reason: str, detail: str = "") -> None:
        """End the request. The first reason stands."""
        if self._failure is None:
            self._failure, self.detail = reason, detail
        self.done = True

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"content-type":
            self._streaming = b"event-stream" in value

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()
        self._streaming &= self._status == 200

    def on_message_complete(self) -> None:
        if self._status >= 200:
            self.done = self._closed_properly = True

    def on_chunk_complete(self) -> None:
        self._between_events = self._streaming and not self._rest and self.usage is not None

    def on_body(self, chunk: bytes) -> None:
        self._between_events = False
        if not self._streaming:
            self._rest = (self._rest + chunk)[:_LONGEST_BODY]
            return
        if not self._rest and chunk[-2:] == b"\n\n" and chunk[:5] == b"data:":  # one whole event
            try:
                event = _decode(chunk[5:])
            except ValueError:
                pass
            else:
                self._on_event(event)
                return
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        for line in lines:
            self._on_line(line)
        if len(self._rest) > _LONGEST_EVENT:
            self.fail("bad_reply", "an event is longer than 8 MiB")

    def _on_line(self, line: bytes) -> None:
        if line.startswith(b"error:"):
            self.fail("error_in_stream", line[6:].decode(errors="replace"))
        elif line.startswith(b"data:") and (data := line[5:].strip()):
            if data == b"[DONE]":
                self.done = self._closed_properly = True
                return
            try:
                self._on_event(_decode(data.decode(errors="replace")))
            except ValueError:
                self.fail("bad_reply", "an event is not the JSON of a completion")

    def _on_event(self, event: _Event) -> None:
        usage = event.usage
        if usage is not None:
            self.usage = usage
            if usage.prompt_tokens_details is not None:
                self.cached_tokens = usage.prompt_tokens_details.cached_tokens
        if not event.choices:
            if event.error is not None or event.object == "error":
                self.fail("error_in_stream", _message(event))
            return
        choice, times = event.choices[0], self.token_us
        if choice.finish_reason:
            self._finish_reason = choice.finish_reason
        if usage is not None and usage.completion_tokens is not None:
            new = usage.completion_tokens - len(times)
        else:
            new = self._tokens_in(choice)
        if len(times) + new > 2 * self._output_tokens + 16:  # it would never end, or fill the memory
            self.fail("long_output", f"over twice the {self._output_tokens} tokens that were asked for")
        elif new == 1:
            times.append(self.read_us)
            self.events += 1
        elif new > 1:
            times.extend([self.read_us] * new)
            self.events += 1

    def _tokens_in(self, choice: _Choice) -> int:
        """For an event with no count. vLLM sends one for each token, even a token that has no text."""
        if choice.token_ids is not None:
            return len(choice.token_ids)
        delta = choice.delta
        if choice.text or (delta and (delta.content or delta.reasoning or delta.reasoning_content)):
            return 1
        if choice.finish_reason:  # a token with no text, or only the end: the final count will tell
            self._ends_empty = True
            return int(choice.finish_reason == "length" and len(self.token_us) < self._output_tokens)
        return 0 if delta and delta.role else 1

    def outcome(self) -> str:
        """`ok`, or the reason. Call it once, when the reply is done or its connection has closed."""
        if self._streaming and self._rest and self._finish_reason and not self._failure:
            self._on_line(self._rest)
        self._parser = None  # it refers back to this object
        self._match_final_count()
        if self._failure:
            return self._failure
        if self._status and not self._streaming:
            return self._outcome_of_plain_body()
        if self._finish_reason in ("abort", "error"):
            return "aborted" if self._finish_reason == "abort" else "error_in_stream"
        if not self._finish_reason and not self._closed_properly:
            return "disconnected"
        if len(self.token_us) != self._output_tokens:
            self.detail = f"{len(self.token_us)} tokens came for {self._output_tokens} asked"
            return "short_output" if len(self.token_us) < self._output_tokens else "long_output"
        if self.usage and self.usage.prompt_tokens not in (None, self._prompt_tokens):
            self.detail = f"the server counted {self.usage.prompt_tokens} for {self._prompt_tokens} sent"
            return "prompt_mismatch"
        return "ok"

    def _match_final_count(self) -> None:
        """Tokens that only the final count reveals are put with the last event, and so marked as merged."""
        times = self.token_us
        counted = self.usage.completion_tokens if self.usage else None
        if counted is None or not 0 <= counted <= 2 * self._output_tokens + 16:
            if counted is not None:
                self.fail("long_output", f"the server counted {counted} tokens")
        elif counted < len(times):
            del times[counted:]
        elif times or self._ends_empty:
            times.extend([times[-1] if times else self.read_us] * (counted - len(times)))

    def _outcome_of_plain_body(self) -> str:
        try:
            event = _decode(self._rest)
        except ValueError:
            event = _Event()
        self.detail = _message(event)
        if self._status != 200:
            return f"http_{self._status}"
        return "error_in_stream" if self.detail else "not_streamed"


def _message(event: _Event) -> str:
    error = event.error.get("message", event.error) if isinstance(event.error, dict) else event.error
    return str(error or event.message or "")

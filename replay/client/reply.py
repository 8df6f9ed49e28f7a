"""Reading one streamed reply, however its bytes are split, into token times and an outcome."""

import re
from array import array
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import lt
from typing import Any

import httptools
import msgspec

_LONGEST_BODY = 65_536  # of an error; the rest is dropped
_LONGEST_EVENT = 8 << 20
_ENDINGS = 256  # at a time, so that no stream holds up the loop for long
_BURST_US, _EVENTS_A_BURST = 300, 4  # no engine takes a step in less


class _Delta(msgspec.Struct, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Any = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None  # older vLLM marks an error here, beside `message`
    message: Any = None


_decode = msgspec.json.Decoder(_Event).decode
# The end of an event and of its HTTP chunk. Within a string, the quotes would be escaped.
_ending = re.compile(rb'"completion_tokens":(\d+)([^{}]*\}\}\n\n\r\n)\Z').search


@lru_cache(512)
def _endings(after: int, rest: bytes) -> list[bytes]:
    return [b'"completion_tokens":%d%b' % (after + 1 + i, rest) for i in range(_ENDINGS)]


class Reply:
    """Feed it each read with its time. Once `done`, `outcome` says how the request went."""

    def __init__(self, prompt_tokens: int, output_tokens: int) -> None:
        self.token_us = array("q")
        self.done = False
        self.read_us = -(2**62)
        self.events = 0
        self.cached_tokens: int | None = None
        self.usage: _Usage | None = None
        self.detail = ""
        self._prompt_tokens, self._output_tokens = prompt_tokens, output_tokens
        self._most_tokens = 2 * output_tokens + 16
        self._parser: Any = httptools.HttpResponseParser(self)
        self._status = 0
        self._streaming = self._between_events = False
        self._rest = b""
        self._failure: str | None = None
        self._finish_reason: str | None = None
        self._uncounted: list[int] = []  # the characters of each of the last events, if they had no count
        self._ends_empty = self._has_text = False
        self._empty_events = 0
        self._bad_usage = ""
        self._closed_properly = False

    def feed(self, data: bytes, t_us: int) -> None:
        # Tokens share a time only if they share a read.
        self.read_us = t_us if t_us > self.read_us else self.read_us + 1
        self._between_events = False
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            if not self.done:
                self.fail("bad_reply", "the reply is not HTTP")

    def next_endings(self, data: bytes) -> Iterator[bytes]:
        """How the reads after `data`, the last that was fed, will end if each brings one more token.

        Such a read would leave the parser as it is, so all but the last in a row may be `skipped`.
        """
        had = len(self.token_us)
        if not (
            self._has_text
            and self._between_events
            and (found := _ending(data[-100:]))
            and int(found[1]) == had
        ):
            return iter(())
        after = had - had % _ENDINGS
        return iter(_endings(after, found[2])[had - after : max(self._output_tokens - 1 - after, 0)])

    def skipped(self, t_us: list[int]) -> None:
        """Count the reads at these times, which had the expected endings, as `feed` would have."""
        if not all(map(lt, [self.read_us, *t_us], t_us)):
            t_us = [*accumulate(t_us, lambda before, at: max(before + 1, at), initial=self.read_us)][1:]
        if t_us:
            self.token_us.fromlist(t_us)
            self.events, self.read_us = self.events + len(t_us), t_us[-1]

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
        self._between_events = (
            self._streaming and not (self._rest or self._uncounted) and self.usage is not None
        )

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
                self._note_cached(usage.prompt_tokens_details.cached_tokens)
            if (usage.completion_tokens or 0) < 0:
                self._bad_usage = f"the server counted {usage.completion_tokens} output tokens"
        if not event.choices:
            if event.error is not None or event.object == "error":
                self.fail("error_in_stream", _message(event))
            return
        choice, times, was_finished = event.choices[0], self.token_us, self._finish_reason
        if not self._has_text:
            delta = choice.delta or _Delta()
            self._has_text = bool(_text(choice) or choice.token_ids or delta.tool_calls)
            self._empty_events += "" in (choice.text, delta.content) and not delta.role
        if choice.finish_reason:
            self._finish_reason = choice.finish_reason
        count = usage.completion_tokens if usage else None
        if count is None and choice.token_ids is not None:
            count = len(times) - len(self._uncounted) + len(choice.token_ids)
        if max(count or 0, len(times)) > self._most_tokens:  # it would never end, or fill the memory
            self.fail("long_output", f"over twice the {self._output_tokens} tokens that were asked for")
        elif count and not self._uncounted:
            self.events += count > len(times)
            times.extend([self.read_us] * (count - len(times)))
        else:
            if not was_finished:
                self._note_uncounted(choice, may_be_empty=count != 0)
            if count:
                self._settle(count)

    def _note_cached(self, tokens: int | None) -> None:
        if tokens is None or 0 <= tokens <= self._prompt_tokens:
            self.cached_tokens = tokens
        else:
            self._bad_usage = (
                f"the server counted {tokens} cached tokens in a prompt of {self._prompt_tokens}"
            )

    def _note_uncounted(self, choice: _Choice, *, may_be_empty: bool) -> None:
        """Take the event for one token, until a count says otherwise. A token may have no text."""
        delta, size = choice.delta or _Delta(), len(_text(choice))
        if choice.finish_reason and not size:  # a token with no text, or only the end
            self._ends_empty = True
            may_be_empty &= choice.finish_reason == "length" and len(self.token_us) < self._output_tokens
        if size or (may_be_empty and not delta.role):
            self.token_us.append(self.read_us)
            self._uncounted.append(size)
            self.events += 1

    def _settle(self, count: int) -> None:
        """Make the uncounted events hold the tokens that the server has counted."""
        times, counted = self.token_us, len(self.token_us) - len(self._uncounted)
        events, wanted = list(zip(times[counted:], self._uncounted, strict=True)), count - counted
        self._uncounted = []
        if wanted == len(events):
            return
        # Only a count that fits shows that empty events were tokens. With too many, the earliest were none.
        empty = [index for index, (_, size) in enumerate(events) if not size]
        leading = [index for rank, index in enumerate(empty) if index == rank < len(events) - 1]
        dropped = set(empty[: len(events) - wanted] if wanted < len(events) else leading)
        events = [event for index, event in enumerate(events) if index not in dropped][: max(wanted, 0)]
        del times[min(counted, count) :]
        if not events and (times or self._ends_empty):
            times.extend([times[-1] if times else self.read_us] * (count - len(times)))
        # Each event has one token. The rest, as from speculative decoding, go by the length of its text.
        ends = list(accumulate(size or 1 for _, size in events))
        for rank, ((t_us, _), end) in enumerate(zip(events, ends, strict=True), 1):
            times.extend([t_us] * (counted + rank + (wanted - len(events)) * end // ends[-1] - len(times)))

    def came_in_bursts(self) -> bool:
        """Whether separate events came together, as from a proxy that buffers the stream."""
        times = self.token_us[:48]  # the start tells, and costs the client little
        bursts = 1 + sum(after - before > _BURST_US for before, after in pairwise(times))
        events = self.events * len(times) / max(len(self.token_us), 1)
        return events >= max(2 * _EVENTS_A_BURST, _EVENTS_A_BURST * bursts)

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
        if self._bad_usage:
            self.detail = self._bad_usage
            return "bad_usage"
        # Special tokens and halves of a character have no text, but vLLM still sends an event for each.
        if not self._has_text and self._empty_events < self._output_tokens:
            self.detail = f"the server counted {self._output_tokens} tokens and sent no text"
            return "no_text"
        return "ok"

    def _match_final_count(self) -> None:
        counted = self.usage.completion_tokens if self.usage else None
        if counted is None:  # with no count at all, a reply that ran to its length had what was asked for
            spare = len(self.token_us) - self._output_tokens
            if self._finish_reason == "length" and 0 < spare <= self._uncounted.count(0):
                self._settle(self._output_tokens)
        elif 0 <= counted <= self._most_tokens:
            self._settle(counted)
        else:
            self.fail("long_output", f"the server counted {counted} tokens")

    def _outcome_of_plain_body(self) -> str:
        try:
            event = _decode(self._rest)
        except ValueError:
            event = _Event()
        self.detail = _message(event)
        if self._status != 200:
            return f"http_{self._status}"
        return "error_in_stream" if self.detail else "not_streamed"


def _text(choice: _Choice) -> str:
    delta = choice.delta or _Delta()
    return choice.text or delta.content or delta.reasoning or delta.reasoning_content or ""


def _message(event: _Event) -> str:
    error = event.error.get("message", event.error) if isinstance(event.error, dict) else event.error
    return str(error or event.message or "")

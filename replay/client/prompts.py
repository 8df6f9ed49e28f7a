"""Request bodies: seeded prompts of the exact length, with no tokenizer."""

import hashlib
from bisect import bisect_right
from collections.abc import Mapping
from urllib.parse import urlsplit

import msgspec

from .messages import Request, Settings

# Ids from 1000 to 9999 are ordinary tokens in every common vocabulary. All have four digits, so a prompt's
# JSON is made with four slice assignments and no loop over its tokens.
_LEADING_DIGIT = bytes(b"123456789"[byte % 9] for byte in range(256))
_DIGIT = bytes(b"0123456789"[byte % 10] for byte in range(256))
_BYTES_A_TOKEN = 4
# A cached block is found by all that precedes it, so a new start makes a whole prompt cold.
_SALTED_TOKENS = 8
# Two cuts of a corpus may begin alike. These random tokens keep blocks that differ in the trace apart.
_MARKING_TOKENS = 2


def _noise(key: str, tokens: int) -> bytes:
    # SHAKE's shorter output is the start of its longer one, so a partial block starts like the full block.
    return hashlib.shake_128(key.encode()).digest(tokens * _BYTES_A_TOKEN)


class Bodies:
    """Makes the bytes of each HTTP request."""

    def __init__(self, settings: Settings, headers: Mapping[str, str]) -> None:
        self._settings = settings
        self._words = [word.encode() for word in settings.words or ()]
        self._pieces = [piece.encode() for piece in settings.corpus.pieces] if settings.corpus else []
        self._head = request_head("POST", settings.url, headers) + b"Content-Type: application/json\r\n"

    def build(self, request: Request) -> bytes:
        settings = self._settings
        numbers = dict.fromkeys(settings.length_fields, request.output_tokens)
        if settings.sends_priority:
            numbers["priority"] = request.priority
        prompt = msgspec.Raw(self._prompt(request))
        content = {"messages": [{"role": "user", "content": prompt}]} if settings.chat else {"prompt": prompt}
        body = msgspec.json.encode(settings.body | numbers | content)
        return b"%bContent-Length: %d\r\n\r\n%b" % (self._head, len(body), body)

    def _prompt(self, request: Request) -> bytes:
        settings = self._settings
        blocks = self._blocks(request, max(request.prompt_tokens - settings.template_tokens, 1))
        first_key, first_tokens = blocks[0]
        salted = _noise(f"{settings.salt}/{first_key}", min(_SALTED_TOKENS, first_tokens))
        if settings.corpus:
            starts = [salted, *(_noise(key, min(_MARKING_TOKENS, tokens)) for key, tokens in blocks[1:])]
            text = b"".join(
                self._random(start) + self._cut(key, tokens - len(start) // _BYTES_A_TOKEN)
                for start, (key, tokens) in zip(starts, blocks, strict=True)
            )
        else:
            text = self._random(salted + b"".join(_noise(*block) for block in blocks)[len(salted) :])
        return b'"%b"' % text if self._words else b"[%b]" % text[1:]

    def _blocks(self, request: Request, tokens: int) -> list[tuple[str, int]]:
        """The key that decides each stretch of the prompt, and its tokens."""
        size, seed = self._settings.hash_block_size, self._settings.seed
        blocks = []
        for hash_id in request.hash_ids or () if size else ():
            if tokens > 0:
                blocks.append((f"{seed}/block/{hash_id}", min(size, tokens)))
                tokens -= size
        if tokens > 0:
            blocks.append((f"{seed}/request/{request.request_id}", tokens))
        return blocks

    def _random(self, noise: bytes) -> bytes:
        """Words, or ids that each follow a comma."""
        if self._words:
            return b"".join(map(self._words.__getitem__, noise[::_BYTES_A_TOKEN]))
        text = bytearray(b",0000") * (len(noise) // _BYTES_A_TOKEN)
        for digit in range(4):
            text[digit + 1 :: 5] = noise[digit::4].translate(_DIGIT if digit else _LEADING_DIGIT)
        return bytes(text)

    def _cut(self, key: str, tokens: int) -> bytes:
        """Running text from a point that the key decides. Random words fill in for one that is too long."""
        assert self._settings.corpus
        starts, cuts = self._settings.corpus.starts, []
        begin = int.from_bytes(_noise(f"{key}/start", 2), "little") % len(self._pieces)
        while True:
            end = bisect_right(starts, starts[begin] + tokens) - 1
            cuts += self._pieces[begin:end]
            tokens -= starts[end] - starts[begin]
            if end < len(self._pieces):
                return b"".join(cuts) + self._random(_noise(f"{key}/end", tokens))
            begin = 0


def request_head(method: str, url: str, headers: Mapping[str, str]) -> bytes:
    """The request line and common headers. A connection serves one request, so none is ever found closed."""
    parts = urlsplit(url)
    given = {name.lower() for name in headers}
    ours = {"Host": parts.netloc, "User-Agent": "tracefit", "Connection": "close"}
    every = {**{name: value for name, value in ours.items() if name.lower() not in given}, **headers}
    lines = [f"{method} {parts.path} HTTP/1.1", *(f"{name}: {value}" for name, value in every.items())]
    return "".join(f"{line}\r\n" for line in lines).encode()


def headers_for(url: str, server_url: str, headers: Mapping[str, str]) -> Mapping[str, str]:
    """A gateway's keys go to the gateway alone."""
    return headers if urlsplit(url)[:2] == urlsplit(server_url)[:2] else {}


def redacted(text: str, headers: Mapping[str, str], url: str) -> str:
    """A gateway's error may quote a key, from a header or from the path before /v1."""
    in_headers = (value.rpartition(" ")[2] for value in headers.values())
    for key in (*in_headers, *urlsplit(url).path.rpartition("/v1/")[0].split("/")):
        if len(key) > 3:
            text = text.replace(key, "***")
    return text

"""Request bodies: seeded prompts of the exact length, with no tokenizer."""

import hashlib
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


def _noise(key: str, tokens: int) -> bytes:
    # SHAKE's shorter output is the start of its longer one, so a partial block starts like the full block.
    return hashlib.shake_128(key.encode()).digest(tokens * _BYTES_A_TOKEN)


class Bodies:
    """Makes the bytes of each HTTP request."""

    def __init__(self, settings: Settings, api_key: str | None) -> None:
        self._settings = settings
        self._words = [word.encode() for word in settings.words or ()]
        self._head = request_head("POST", settings.url, api_key) + b"Content-Type: application/json\r\n"

    def build(self, request: Request) -> bytes:
        settings = self._settings
        lengths = dict.fromkeys(settings.length_fields, request.output_tokens)
        prompt = msgspec.Raw(self._text(request) if self._words else self._token_ids(request))
        content = {"messages": [{"role": "user", "content": prompt}]} if settings.chat else {"prompt": prompt}
        body = msgspec.json.encode(settings.body | lengths | content)
        return b"%bContent-Length: %d\r\n\r\n%b" % (self._head, len(body), body)

    def _prompt_noise(self, request: Request, tokens: int) -> bytes:
        size, seed = self._settings.hash_block_size, self._settings.seed
        pieces = []
        for hash_id in request.hash_ids or () if size else ():
            if tokens > 0:
                pieces.append((f"{seed}/block/{hash_id}", min(size, tokens)))
                tokens -= size
        if tokens > 0:
            pieces.append((f"{seed}/request/{request.request_id}", tokens))
        first_key, first_tokens = pieces[0]
        salted = _noise(f"{self._settings.salt}/{first_key}", min(_SALTED_TOKENS, first_tokens))
        return salted + b"".join(_noise(*piece) for piece in pieces)[len(salted) :]

    def _token_ids(self, request: Request) -> bytearray:
        noise = self._prompt_noise(request, request.prompt_tokens)
        text = bytearray(b",0000") * request.prompt_tokens
        for digit in range(4):
            text[digit + 1 :: 5] = noise[digit::4].translate(_DIGIT if digit else _LEADING_DIGIT)
        text[0] = ord("[")
        return text + b"]"

    def _text(self, request: Request) -> bytes:
        noise = self._prompt_noise(request, max(request.prompt_tokens - self._settings.template_tokens, 1))
        return b'"%b"' % b"".join(map(self._words.__getitem__, noise[::_BYTES_A_TOKEN]))


def request_head(method: str, url: str, api_key: str | None) -> bytes:
    """The request line and common headers. A connection serves one request, so none is ever found closed."""
    parts = urlsplit(url)
    lines = [
        f"{method} {parts.path} HTTP/1.1",
        f"Host: {parts.netloc}",
        "User-Agent: tracefit",
        "Connection: close",
    ]
    if api_key:
        lines.append(f"Authorization: Bearer {api_key}")
    return "".join(f"{line}\r\n" for line in lines).encode()

"""The optional tokenizer, for logs that have text and no counts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from tracefit.replay.core.errors import InputError

_TEXT_KEYS = (
    "system",
    "messages",
    "choices",
    "message",
    "content",
    "text",
    "reasoning",
    "reasoning_content",
    "tool_calls",
    "function",
    "arguments",
)


def load_tokenizer(name: str) -> Any:
    """A `tokenizers.Tokenizer` from a tokenizer.json, a folder that holds one, or a Hugging Face id."""
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise InputError(
            "Counting text needs the tokenizer extra. Add it with: pip install tokenizers"
        ) from None
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "tokenizer.json"
    try:
        local = path.suffix == ".json" or path.exists()
        tokenizer = Tokenizer.from_file(str(path)) if local else Tokenizer.from_pretrained(name)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(
            f"Cannot load the tokenizer {name}: {error}. Give a Hugging Face model id or a tokenizer.json."
        ) from None
    tokenizer.no_truncation()  # either setting, if the file has it, would falsify every count
    tokenizer.no_padding()
    return tokenizer


def count_tokens(tokenizer: Any, texts: list[str | None]) -> list[int | None]:
    """The tokens of each text. JSON, such as a list of chat messages, counts by the text inside it."""
    pieces = [_pieces(text) if text is not None else [] for text in texts]
    encoded = iter(tokenizer.encode_batch_fast([p for row in pieces for p in row], add_special_tokens=False))
    counts = [sum(len(next(encoded)) for _ in row) for row in pieces]
    return [None if text is None else count for text, count in zip(texts, counts, strict=True)]


def _pieces(text: str) -> list[str]:
    try:
        return (list(_texts(msgspec.json.decode(text))) if text[:1] in "[{" else []) or [text]
    except (msgspec.DecodeError, RecursionError):
        return [text]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        for key in _TEXT_KEYS:
            yield from _texts(value.get(key))

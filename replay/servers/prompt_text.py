"""What prompts of exact lengths consist of: one-token words, or the user's own corpus."""

import json
import re
from functools import cache, lru_cache
from itertools import accumulate
from pathlib import Path

from tracefit.replay.client.messages import Corpus
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.text import MIB, read_text
from tracefit.replay.traces.tokenizer import load_tokenizer

_USED_CHARACTERS, _FEWEST_TOKENS = 4_000_000, 64
_TEXT_KEYS = ("prompt", "text", "content", "value", "input", "instruction", "question")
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


@lru_cache(2)
def corpus_of(path: Path, tokenizer_name: str, *, as_text: bool) -> Corpus:
    """Token ids; or words, since tokenizers split at spaces and so a word has its own count anywhere."""
    text = read_text(path, 64 * MIB, "a text or JSON Lines file for --prompts; a few MB are enough")
    text = "\n\n".join(_prose(text, path.suffix.lower()))[:_USED_CHARACTERS]
    tokenizer = load_tokenizer(tokenizer_name)
    if as_text:
        words = text.split()
        distinct = list(set(words))
        encoded = tokenizer.encode_batch_fast([f"a {word}" for word in distinct], add_special_tokens=False)
        sizes = {word: len(each) - 1 for word, each in zip(distinct, encoded, strict=True)}
        words = [word for word in words if sizes[word] > 0]
        corpus = Corpus(
            [json.dumps(f" {w}")[1:-1] for w in words], [0, *accumulate(map(sizes.__getitem__, words))]
        )
    else:
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        corpus = Corpus([f",{each}" for each in ids], list(range(len(ids) + 1)))
    if corpus.starts[-1] < _FEWEST_TOKENS:
        raise InputError(f"{path} has under {_FEWEST_TOKENS} tokens of text. Give --prompts a longer file.")
    return corpus


def _prose(text: str, suffix: str) -> list[str]:
    """A file's text, or in JSON that of its prompts and messages."""
    records = text.splitlines() if suffix in (".jsonl", ".ndjson") else [text] if suffix == ".json" else None
    return [text] if records is None else [piece for record in records for piece in _texts(record)]


def _texts(record: str) -> list[str]:
    found: list[str] = []

    def collect(fields: dict[str, object]) -> None:
        found.extend(text for key in _TEXT_KEYS if isinstance(text := fields.get(key), str))

    try:
        value = json.loads(record, object_hook=collect)
    except (ValueError, RecursionError):
        return [record]
    return found or [
        each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)
    ]

"""The optional tokenizer, for logs that have text and no counts."""

from pathlib import Path
from typing import Any

from tracefit.replay.errors import InputError


def load_tokenizer(name: str) -> Any:
    """A `tokenizers.Tokenizer` from a tokenizer.json, a folder that holds one, or a Hugging Face id."""
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise InputError(
            "Counting text needs the tokenizer extra: pip install 'tracefit[tokenizer]'."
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

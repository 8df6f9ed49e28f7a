"""Finding a model: a built-in name, a config.json, or a Hugging Face id."""

import difflib
import json
import os
import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tracefit.replay.errors import InputError
from tracefit.replay.simulator.architecture import SIXTEEN_BIT, Model, read_config

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_QUANTIZED_NAME = re.compile(r"[-_.](fp8|nvfp4|fp4|int[48]|awq|gptq|w[48]a(8|16))\b", re.IGNORECASE)
_LARGEST_CONFIG_BYTES = 8 * 2**20


@cache
def built_in_models() -> dict[str, dict[str, Any]]:
    """Each built-in name with its config."""
    return tomllib.loads(Path(__file__).with_name("models.toml").read_text(encoding="utf-8"))


def find_model(name: str, revision: str | None = None) -> Model:
    """The model of this name. Only a Hugging Face id that is neither built in nor cached is fetched."""
    for key, config in built_in_models().items():
        if name.lower() == key:
            return read_config(key, config["ids"][0], config)
        if name.lower() in map(str.lower, config["ids"]):
            return read_config(key, name, config)
    if os.path.exists(name):
        file = Path(name, "config.json") if os.path.isdir(name) else Path(name)
        return read_config(name, str(file.parent), _parse(name, _read(file)))
    if name.endswith(".json"):
        raise InputError(f"There is no file {name}. Check the path of the model's config.json.")
    if _HUB_ID.fullmatch(name):
        return read_config(name, name, _parse(name, _from_hub(name, revision or "main")))
    near = difflib.get_close_matches(name.lower(), built_in_models(), n=1)
    raise InputError(
        f"Unknown model {name!r}.{f' Did you mean {near[0]}?' if near else ''} Give a Hugging Face id, "
        f"the path of a config.json, or one of {', '.join(built_in_models())}."
    )


def looks_quantized(model: Model) -> bool:
    """Some checkpoints keep their format outside config.json, and only the name gives it away."""
    return model.checkpoint_format == SIXTEEN_BIT and bool(_QUANTIZED_NAME.search(model.name))


def _read(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            return stream.read(_LARGEST_CONFIG_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Name the model's config.json.") from None


def _parse(name: str, text: bytes) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise InputError(f"{name} does not hold a JSON object. Name the model's config.json.")
    return config


def _from_hub(name: str, revision: str) -> bytes:
    home = Path(os.environ.get("HF_HOME") or Path.home() / ".cache" / "huggingface")
    folder = Path(os.environ.get("HF_HUB_CACHE") or home / "hub") / f"models--{name.replace('/', '--')}"
    ref = folder / "refs" / revision
    cached = folder / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision) / "config.json"
    if cached.is_file():
        return _read(cached)
    cure = "Download its config.json and pass that path as the model."
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        raise InputError(f"{name} is not in the Hugging Face cache, and HF_HUB_OFFLINE is set. {cure}")

    import httpx

    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    token = os.environ.get("HF_TOKEN", "").strip()
    try:
        reply = httpx.get(
            f"{hub}/{name}/resolve/{quote(revision, safe='')}/config.json",
            headers={"Authorization": f"Bearer {token}"} if token else {},
            follow_redirects=True,
            timeout=20,
        )
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise InputError(f"Cannot reach Hugging Face for {name} ({type(error).__name__}). {cure}") from None
    if not reply.is_success:
        raise InputError(
            f"Hugging Face answered {reply.status_code} for {name}. Check the id, and set HF_TOKEN if the "
            f"model is gated. Or: {cure}"
        )
    return reply.content

"""Hugging Face, through its own library."""

import os
import re
from pathlib import Path

from tracefit.replay.core.errors import InputError

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_TIMEOUT_S = 20
_OWN_TOKEN = "set HF_TOKEN to a token that may read it, or pass the path of its config.json"


class Unreachable(InputError):
    """The hub was not asked, or gave no answer, so nothing is known of the model."""


def is_id(name: str) -> bool:
    return bool(_ID.fullmatch(name))


def config_file(model: str, revision: str | None) -> Path:
    """A model's config.json, from the cache if it is there."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cache = os.environ.get("HF_HUB_CACHE")
    try:
        cached = try_to_load_from_cache(model, "config.json", cache, revision)
        if isinstance(cached, str):
            return Path(cached)
        _check_online(model)
        return Path(
            hf_hub_download(model, "config.json", revision=revision, cache_dir=cache, endpoint=_url())
        )
    except Unreachable:
        raise
    except Exception as error:  # those of its HTTP library share no base with its own
        raise _failure(model, error, _OWN_TOKEN) from None


def optional_file(model: str, name: str, revision: str | None) -> Path | None:
    """A file that only some checkpoints have. Offline, one that is not in the cache counts as missing."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import LocalEntryNotFoundError

    cache = os.environ.get("HF_HUB_CACHE")
    if cached := try_to_load_from_cache(model, name, cache, revision):  # or known to be missing
        return Path(cached) if isinstance(cached, str) else None
    try:
        _check_online(model)
        return Path(hf_hub_download(model, name, revision=revision, cache_dir=cache, endpoint=_url()))
    except Exception as error:
        offline = isinstance(error, Unreachable | LocalEntryNotFoundError) and _status(error) is None
        if offline or _status(error) == 404:
            return None
        # To take a download that broke off for a missing file would mistake the model's precision.
        raise _failure(model, error, _OWN_TOKEN) from None


def checkpoint_bytes(model: str, revision: str | None, token: str | None) -> int:
    """The size of the weights, asked for as by a machine that has only this token."""
    from huggingface_hub import HfApi, hf_hub_url

    _check_online(model)
    api = HfApi(_url(), token=token or False)
    try:
        # The list of a gated model's files is public, so only a file tells whether the token may read it.
        url = hf_hub_url(model, "config.json", revision=revision, endpoint=_url())
        api.get_hf_file_metadata(url=url, timeout=_TIMEOUT_S)
        files = api.model_info(model, revision=revision, files_metadata=True, timeout=_TIMEOUT_S).siblings
    except Exception as error:  # those of its HTTP library share no base with its own
        raise _failure(model, error, "if it is gated, name a token that may read it in hf_token") from None
    sizes = {
        f.rfilename: f.size or 0 for f in files or () if re.fullmatch(r"[^/]+\.safetensors", f.rfilename)
    }
    # Mistral's checkpoints hold the weights twice.
    shards = [size for name, size in sizes.items() if not name.startswith("consolidated")]
    return sum(shards or sizes.values())


def _url() -> str | None:
    return os.environ.get("HF_ENDPOINT")


def _check_online(model: str) -> None:
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        raise Unreachable(
            f"{model} is not in the Hugging Face cache, and HF_HUB_OFFLINE is set. Unset it, or name its "
            "config.json."
        )


def _status(error: BaseException | None) -> int | None:
    """The hub's answer. The library gives a 403 only as the cause of an error that blames the connection."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)


def _failure(model: str, error: Exception, remedy: str) -> InputError:
    if (status := _status(error)) in (401, 403, 404):
        return InputError(
            f"Hugging Face answered {status} for {model}. Check the id and revision, and {remedy}."
        )
    return Unreachable(f"Cannot reach Hugging Face for {model} ({type(error).__name__}). Try again later.")

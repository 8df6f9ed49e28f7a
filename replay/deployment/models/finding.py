"""Finding a model: a built-in name, a config.json, or a Hugging Face id."""

import difflib
import json
import os
import re
import tomllib
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.text import MIB, read_text
from tracefit.replay.deployment import hub
from tracefit.replay.deployment.harmless import harmless_model
from tracefit.replay.deployment.models.model import Model
from tracefit.replay.deployment.models.reading import MODEL_OPT, read_config

_MODEL_OPT_FILE = "hf_quant_config.json"
_QUANTIZED_NAME = re.compile(r"[-_.](fp8|nvfp4|fp4|int[48]|awq|gptq|w[48]a(8|16))\b", re.IGNORECASE)


@cache
def built_in_models() -> dict[str, dict[str, Any]]:
    """Each built-in name with its config."""
    return tomllib.loads(Path(__file__).with_name("built_in.toml").read_text(encoding="utf-8"))


def find_model(name: str, revision: str | None = None) -> Model:
    """The model of this name. Only a Hugging Face id that is neither built in nor cached is fetched."""
    if key := _built_in_name(name):
        config = built_in_models()[key]
        return read_config(key, config["ids"][0] if name.lower() == key else name, config)
    if os.path.exists(name):
        file = Path(name, "config.json") if os.path.isdir(name) else Path(name)
        beside = file.with_name(file.name.removesuffix("config.json") + _MODEL_OPT_FILE)
        return read_config(
            name, str(file.parent), _checkpoint(file, beside if beside.is_file() else None, name)
        )
    if name.endswith(".json"):
        raise InputError(
            f"There is no file {harmless_model(name)}. Check the path of the model's config.json."
        )
    if hub.is_id(name):
        files = hub.config_file(name, revision), hub.optional_file(name, _MODEL_OPT_FILE, revision)
        return read_config(name, name, _checkpoint(*files, name))
    near = difflib.get_close_matches(name.lower(), built_in_models(), n=1)
    raise InputError(
        f"Unknown model {harmless_model(name)!r}.{f' Did you mean {near[0]}?' if near else ''} "
        f"Give a Hugging Face id, the path of a config.json, or one of {', '.join(built_in_models())}."
    )


def served_model(named: str | None, in_line: str | None, revision: str | None = None) -> Model:
    """The model of a serve line. One that is `named` beside it describes a path that only the server has."""
    if not (name := named or in_line):
        raise InputError('Name a model, with --model or as in --serve "vllm serve MODEL".')
    model = find_model(name, revision)
    if not in_line or in_line == name:
        return model
    if _built_in_name(in_line) not in (None, model.name) and _built_in_name(name):
        raise InputError(f"--model is {name}, and the serve line has {in_line}. Keep one of them.")
    return replace(model, serve_as=find_model(in_line).serve_as if _built_in_name(in_line) else in_line)


def _built_in_name(name: str) -> str | None:
    names = ((key, (key, *config["ids"])) for key, config in built_in_models().items())
    return next((key for key, ids in names if name.lower() in map(str.lower, ids)), None)


def looks_quantized(model: Model) -> bool:
    """Some checkpoints keep their format outside config.json, and only the name gives it away."""
    return not model.precision.name and bool(_QUANTIZED_NAME.search(model.name))


def _checkpoint(config: Path, model_opt: Path | None, name: str) -> dict[str, Any]:
    return _config_in(config, name) | (
        {MODEL_OPT: _config_in(model_opt, str(model_opt))} if model_opt else {}
    )


def _config_in(file: Path, name: str) -> dict[str, Any]:
    try:
        config = json.loads(read_text(file, 8 * MIB, "the model's config.json"))
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise InputError(f"{name} does not hold a JSON object. Name the model's config.json.")
    return config

"""From a built-in name, a config.json or a Hugging Face id to a Model."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.options import explain
from tracefit.replay.core.text import MIB, read_text
from tracefit.replay.deployment import hub
from tracefit.replay.deployment.harmless import harmless_model
from tracefit.replay.deployment.models.families import FAMILIES, Family, ModelConfig, NotModelled
from tracefit.replay.deployment.models.model import Model, VisionTower
from tracefit.replay.deployment.models.precision import read_precision

MODEL_OPT = "hf_quant_config"  # the key under which that file's content is added to the config
_MEASURE = "Measure this model on a real server with `tracefit replay`."


def read_config(name: str, serve_as: str, raw: Mapping[str, Any]) -> Model:
    """The model that a config.json describes; of a multimodal one, the text part."""
    named = raw.get("architectures")
    architecture = str(named[0]) if isinstance(named, list) and named else "(none given)"
    family = re.sub("For(CausalLM|ConditionalGeneration)$", "", architecture)
    if family not in FAMILIES or family == architecture:
        raise InputError(
            f"{name} has the architecture {architecture}, which is not modelled. These are: "
            f"{', '.join(sorted(FAMILIES))}. {_MEASURE}"
        )
    try:
        return _read(name, serve_as, raw, FAMILIES[family])
    except NotModelled as part:
        raise InputError(f"{name} has what is not modelled: {part}. {_MEASURE}") from None
    except ValidationError as error:
        problem = explain(error)
    except KeyError as error:
        problem = f"It lacks {error}"
    except IndexError:
        problem = "One of its lists has fewer entries than num_hidden_layers"
    except (ArithmeticError, AttributeError, TypeError, ValueError, re.error) as error:
        problem = f"A value is not what {architecture} takes: {error}"
    raise InputError(f"The config.json of {name} cannot be used. {problem}. Use the publisher's own file.")


def overridden(model: Model, overrides: Mapping[str, Any]) -> Model:
    """The model under --hf-overrides, where a table updates the table of its name."""
    raw = dict(model.source)
    for key, value in overrides.items():
        raw[key] = (
            {**raw[key], **value} if key.endswith("_config") and _tables(raw.get(key), value) else value
        )
    return read_config(model.name, model.serve_as, raw) if overrides else model


def _tables(*values: Any) -> bool:
    return all(isinstance(value, dict) for value in values)


def _read(name: str, serve_as: str, raw: Mapping[str, Any], family: Family) -> Model:
    keys = {k: v for part in (raw, raw.get("text_config") or {}) for k, v in part.items() if v is not None}
    if "layers_block_type" in keys:
        keys["num_hidden_layers"] = len(keys["layers_block_type"])
    c = ModelConfig.model_validate(family.defaults | keys)
    quantization = keys.get("quantization_config") or {}
    model = Model(
        name=name,
        serve_as=serve_as,
        hidden=c.hidden_size,
        heads=c.num_attention_heads,
        vocab=c.vocab_size,
        max_len=max(c.max_position_embeddings, _extended_len(c)),
        stated_len=c.max_position_embeddings,
        tied_embeddings=c.tie_word_embeddings,
        stack=tuple(tuple(family.layers(c, index)) for index in range(c.num_hidden_layers)),
        precision=read_precision(quantization, keys.get(MODEL_OPT) or {}, keys.get("expert_dtype") == "fp4"),
        draft_layers=c.draft_layers,
        vision=_vision_tower(keys),
        source=raw,
    )
    if not model.groups:
        raise ValueError("it has no layers")
    return model


def _extended_len(c: ModelConfig) -> int:
    if "yarn" not in (c.rope.get("rope_type"), c.rope.get("type")):
        return 0
    original = c.rope.get("original_max_position_embeddings") or c.max_position_embeddings
    return int(float(original) * float(c.rope.get("factor") or 1))


_QWEN_PATCHES = 65_536  # of the largest image that its processor allows
_USUAL_PATCHES = 16_384  # an estimate, for the other families
_GEMMA_4_TOKENS, _GEMMA_3_TOKENS = {"image": 280, "video": 2496}, {"image": 256}


def _vision_tower(keys: Mapping[str, Any]) -> VisionTower | None:
    tower = keys.get("vision_config") or {}
    hidden, width, layers = (
        int(tower.get(key) or tower.get(f"vt_{key}") or 0)
        for key in ("hidden_size", "intermediate_size", "num_hidden_layers")
    )
    if not hidden:
        return None
    whole_tokens = _GEMMA_4_TOKENS if keys.get("use_bidirectional_attention") == "vision" else {}
    if str(keys.get("model_type")).startswith("gemma3"):
        whole_tokens = _GEMMA_3_TOKENS
    patches = _QWEN_PATCHES if "spatial_merge_size" in tower else _USUAL_PATCHES
    return VisionTower(layers or int(tower.get("depth") or 0), hidden, width, patches, whole_tokens)


_MODEL_OPT_FILE = "hf_quant_config.json"
_QUANTIZED_NAME = re.compile(r"[-_.](fp8|nvfp4|fp4|int[48]|awq|gptq|w[48]a(8|16))\b", re.IGNORECASE)


@cache
def built_in_models() -> dict[str, dict[str, Any]]:
    """Each built-in name with its config."""
    return tomllib.loads(Path(__file__).with_name("built_in.toml").read_text(encoding="utf-8"))


def find_model(name: str, revision: str | None = None) -> Model:
    """The model of this name. Only a Hugging Face id that is neither built in nor cached is fetched."""
    if key := built_in_name(name):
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
    if built_in_name(in_line) not in (None, model.name) and built_in_name(name):
        raise InputError(f"--model is {name}, and the serve line has {in_line}. Keep one of them.")
    return replace(model, serve_as=find_model(in_line).serve_as if built_in_name(in_line) else in_line)


def built_in_name(name: str) -> str | None:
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

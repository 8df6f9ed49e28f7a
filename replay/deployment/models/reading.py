"""From a config.json to a Model."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.options import explain
from tracefit.replay.deployment.models.config import Config
from tracefit.replay.deployment.models.families import FAMILIES, Family, NotModelled
from tracefit.replay.deployment.models.model import Model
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
    c = Config.model_validate(family.defaults | keys)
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
        vision_params=_vision_params(keys.get("vision_config") or {}),
        source=raw,
    )
    if not model.groups:
        raise ValueError("it has no layers")
    return model


def _extended_len(c: Config) -> int:
    if "yarn" not in (c.rope.get("rope_type"), c.rope.get("type")):
        return 0
    original = c.rope.get("original_max_position_embeddings") or c.max_position_embeddings
    return int(float(original) * float(c.rope.get("factor") or 1))


def _vision_params(tower: Mapping[str, Any]) -> int:
    """Only its memory matters here, so it is counted as a plain transformer."""
    hidden, width, layers = (
        int(tower.get(key) or tower.get(f"vt_{key}") or 0)
        for key in ("hidden_size", "intermediate_size", "num_hidden_layers")
    )
    return (layers or int(tower.get("depth") or 0)) * hidden * (4 * hidden + 2 * width)

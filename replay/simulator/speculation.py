"""Speculative decoding, as --speculative-config describes it."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.models.finding import find_model
from tracefit.replay.deployment.models.model import Model

_MOST_TOKENS = 64
_FROM_THE_TEXT = ("ngram", "ngram_gpu", "suffix")
_FROM_A_HEAD = ("mtp", "eagle", "eagle3")
_HARMLESS = {"method", "model", "num_speculative_tokens", "revision", "max_model_len", "attention_backend"}
_HARMLESS |= {"prompt_lookup_max", "prompt_lookup_min", "draft_tensor_parallel_size", "moe_backend"}


@dataclass(frozen=True)
class Speculation:
    """A head drafts with one layer like the model's last, and the model's own output matrix."""

    tokens: int
    head: bool = False
    draft_model: Model | None = None

    @classmethod
    def read(cls, config: Mapping[str, Any], model: Model) -> "Speculation":
        named = str(config.get("model") or "")
        guess = "ngram" if named == "ngram" else "eagle" if "eagle" in named.lower() else "draft_model"
        method = str(config.get("method") or (guess if named else "mtp"))
        method = "mtp" if method.endswith("_mtp") else method
        tokens = config.get("num_speculative_tokens", model.draft_layers if method == "mtp" else None)
        if other := sorted(config.keys() - _HARMLESS):
            raise InputError(f"The simulator does not model {other[0]} in speculative_config. Drop it.")
        if method not in (known := (*_FROM_THE_TEXT, *_FROM_A_HEAD, "draft_model")):
            raise InputError(
                f"The simulator does not model the method {method}. Choose from {', '.join(known)}."
            )
        if method == "mtp" and not model.draft_layers:
            raise InputError(f"{model.name} has no layer for multi-token prediction. Choose another method.")
        if not str(tokens).isdecimal() or not 0 < int(tokens) <= _MOST_TOKENS:
            raise InputError(f"Give speculative_config a num_speculative_tokens from 1 to {_MOST_TOKENS}.")
        if method == "draft_model" and not named:
            raise InputError("The method draft_model needs a model in speculative_config. Name it.")
        return cls(
            int(tokens), method in _FROM_A_HEAD, find_model(named) if method == "draft_model" else None
        )


def with_fewer_tokens(config: Mapping[str, Any], rate: float, tokens: int, fewer: int) -> dict[str, Any]:
    """The flags for a shorter draft. Each token is right with one same chance, if all before it were."""
    if not fewer:
        return {"speculative_config": None, "acceptance_rate": None}

    def accepted(chance: float, drafted: int) -> float:
        return sum(chance ** (position + 1) for position in range(drafted)) / drafted

    chance = (
        bisect.bisect_left(range(10_000), rate, key=lambda each: accepted(each / 10_000, tokens)) / 10_000
    )
    return {
        "speculative_config": {**config, "num_speculative_tokens": fewer},
        "acceptance_rate": round(accepted(chance, fewer), 4),
    }

"""Which of a log's models a job serves."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any
from unicodedata import normalize

import polars as pl

from tracefit.replay.core.errors import InputError

_SHOWN = 20
# Words that tell checkpoints of one model apart, and that a gateway's name for it often lacks.
_VARIANT = re.compile(r"^meta-|[-_:.](instruct|it|chat|hf|latest|fp8|bf16|awq|gptq|dynamic)\b")


@dataclass(frozen=True)
class Served:
    """What a job's model is called: its id or built-in name, and its `--served-model-name`s."""

    names: Sequence[str]
    aliases: Sequence[str] = ()

    @classmethod
    def of(cls, *names: str | None, flags: Mapping[str, Any] | None = None) -> "Served":
        aliases = (flags or {}).get("served_model_name") or []
        return cls(
            [*filter(None, names)], aliases.split() if isinstance(aliases, str) else [*map(str, aliases)]
        )


def counted(requests: pl.DataFrame) -> dict[str, int]:
    """The requests of each logged model, the most first."""
    counts = requests["model"].drop_nulls().value_counts()
    return dict(counts.sort("count", "model", descending=[True, False]).rows())


def meant(trace: str, models: Mapping[str, int], served: Served) -> str:
    """The `log_model` that selects the served model's requests. The names must show which they are."""
    if found := [name for name in models if any(_ends_with(name, alias) for alias in served.aliases)]:
        return ",".join(found)
    for key in (_last_part, _family):
        found = [name for name in models if key(name) in map(key, served.names)]
        # A gateway may log one model with and without its provider, as in hosted_vllm/Qwen/Qwen3-32B.
        if found and all(_ends_with(max(found, key=len), name) for name in found):
            return ",".join(found)
        if found:
            break
    raise undecided(trace, models, next(iter(served.names), None))


def named(trace: str, models: Mapping[str, int], text: str) -> list[str]:
    """The logged names that a `log_model` stands for. Commas part them, and * matches any text."""
    if not models:
        raise InputError(
            f"{trace} names no models here. Drop --log-model, or ingest the log with --map model=COLUMN."
        )
    text, found = normalize("NFC", text), []
    for wanted in [text] if text in models else map(str.strip, text.split(",")):
        if not (names := [wanted] if wanted in models else [n for n in models if fnmatchcase(n, wanted)]):
            raise InputError(f"{trace} has no request of the model {wanted!r} here. It has {listed(models)}.")
        found += names
    return [*dict.fromkeys(found)]


def undecided(trace: str, models: Mapping[str, int], served: str | None = None) -> InputError:
    """The refusal to serve several models as one."""
    return InputError(
        f"{trace} has requests for {len(models):,} models, and their names do not show which is "
        f"{served or 'the one that is served'}: {listed(models)}. Choose with --log-model NAME (log_model "
        "under [workload] in an experiment file). To serve several as one, give NAME,NAME or '*'."
    )


def listed(models: Mapping[str, int]) -> str:
    """The models with their requests, for a message."""
    shown = [f"{name} ({count:,})" for name, count in models.items()]
    return ", ".join(shown[:_SHOWN]) + (f", and {len(shown) - _SHOWN:,} more" if len(shown) > _SHOWN else "")


def _ends_with(name: str, ending: str) -> bool:
    return f"/{name}".casefold().endswith(f"/{ending}".casefold())


def _last_part(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2].casefold()


def _family(name: str) -> str:
    return re.sub(r"[\W_]+", "", _VARIANT.sub("", _last_part(name)))

"""vLLM's flags: their table in flags.toml, their one spelling, and the GPUs that the parallel ones take."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from tracefit.replay.core.errors import InputError

NEWEST_VLLM = "0.35.0"
# By name in snake case, as in max_num_seqs. A dotted flag is a nested table.
Flags = Mapping[str, Any]

_NAME = re.compile(r"[A-Za-z]\w*")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgt])", re.IGNORECASE)


@dataclass(frozen=True)
class Flag:
    """One row of flags.toml, which explains the columns."""

    name: str
    effect: Literal["simulated", "harmless", "kernel_tuning", "not_simulated", "unknown"] = "unknown"
    takes: Literal["switch", "nothing", "integer", "size", "number", "text", "list", "repeated", "json"] = (
        "list"
    )
    also: str | None = None
    default: Any = None
    default_since: Mapping[str, Any] = field(default_factory=dict)
    reported_as: str | None = None
    same_values: Sequence[str] = ()
    stored: bool = False
    secret: bool = False
    retired: bool = False

    @property
    def is_switch(self) -> bool:
        return self.takes in ("switch", "nothing")

    def default_in(self, version: str) -> Any:
        """None where that version has no such flag, or works the value out."""
        reached = [v for since, v in self.default_since.items() if release(since) <= release(version)]
        return reached[-1] if reached else self.default

    def canonical(self, value: object) -> str | float:
        """Equal for the ways in which users and servers write one value."""
        number = number_in(value)
        text = str(value).lower().replace("-", "_").removeprefix("torch.")
        same = next((group for group in self.same_values if text in group.split()), text)
        return same if number is None else number

    def problem_with(self, value: object) -> str | None:
        """Why vLLM's parser would refuse this value."""
        number = None if isinstance(value, bool) else number_in(value)
        whole = number is not None and number.is_integer() and not isinstance(value, float)
        wanted, fine = {
            "switch": ("true or false", isinstance(value, bool)),
            "nothing": ("true or false", isinstance(value, bool)),
            "integer": ("a whole number", whole and not _SIZE.fullmatch(str(value))),
            "size": ("a whole number, such as 8192 or 8K", whole or value == "auto"),
            "number": ("a number", number is not None),
        }.get(self.takes, ("a value", self.effect == "unknown" or not isinstance(value, bool)))
        return None if fine else f"{self.name} takes {wanted}"


@cache
def table() -> dict[str, Flag]:
    classes: Any = tomllib.loads(Path(__file__).with_name("flags.toml").read_text(encoding="utf-8"))
    return {name: Flag(name, effect, **row) for effect, rows in classes.items() for name, row in rows.items()}


def flag(name: str) -> Flag:
    """A flag's row. A flag of another version, or of a plug-in, has the effect `unknown`."""
    return table().get(name) or Flag(name)


@cache
def release(version: str) -> tuple[int, ...]:
    """The first two numbers of a version such as v0.10.2."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def number_in(value: Any) -> float | None:
    """As vLLM reads it: 8k is 8,000, and 8K is 8,192."""
    if size := _SIZE.fullmatch(str(value)):
        unit = (1024 if size[2].isupper() else 1000) ** ("kmgt".index(size[2].lower()) + 1)
        return float(int(float(size[1]) * unit))
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


@cache
def _spellings() -> dict[str, tuple[str, bool]]:
    found: dict[str, tuple[str, bool]] = {}
    for name, row in table().items():
        if row.takes == "switch":
            inverse = re.sub("^(en|dis)(?=able_)", lambda m: "dis" if m[1] == "en" else "en", name)
            found |= {f"--no_{name}": (name, True), f"--{inverse}": (name, True)}
        if row.also:
            found[re.sub(r"(?<=\w)-", "_", row.also)] = (name, False)
    return found | {f"--{name}": (name, False) for name in table()}


def resolve(written: str) -> tuple[str, bool]:
    """A flag's name, and whether this spelling turns it off. Like vLLM, it takes a start that is unique."""
    short = re.match(r"-\w", written)
    key = written if short else "--" + written.removeprefix("--").replace("-", "_")
    if key in _spellings():
        return _spellings()[key]
    if not _NAME.fullmatch(key[2:]) or short:
        raise InputError(f"{written!r} is not a flag of vLLM. Write it as in --max-num-seqs or max_num_seqs.")
    # One missing letter is more likely a slip than a choice, and gets a suggestion from whoever refuses it.
    longer = [spelling for spelling in _spellings() if spelling.startswith(key)]
    return _spellings()[longer[0]] if len(longer) == 1 and longer[0][:-1] != key else (key[2:], False)


def normal_flags(flags: Flags) -> dict[str, Any]:
    """Flags in any spelling, as the keys of a file or a dict have them, under their names."""
    normal: dict[str, Any] = {}
    for written, value in flags.items():
        head, *path = written.split(".")
        name, negated = resolve(head)
        if path:
            normal[name] = nested(normal.get(name), path, value)
        elif value is not None:
            normal[name] = not value if negated else value
    return normal


def nested(tree: Any, path: Sequence[str], value: Any) -> Any:
    """`tree` with `value` at `path`. A list is added to the list that is there."""
    if not path:
        return tree + value if isinstance(tree, list) and isinstance(value, list) else value
    tree = tree if isinstance(tree, dict) else {}
    return tree | {path[0]: nested(tree.get(path[0]), path[1:], value)}


_MOST = 4096
_SIZES = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "prefill_context_parallel_size",
)


@dataclass(frozen=True)
class ParallelConfig:
    """The GPUs of one `vllm serve`. Expert and decode context parallelism use the GPUs of the others."""

    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    prefill_context: int = 1
    expert: bool = False

    @classmethod
    def of(cls, flags: Flags, gpu_count: int | None = None) -> "ParallelConfig":
        """If the flags give no parallel size, each replica takes an equal share of `gpu_count` as TP."""
        tensor, pipeline, data, context = (_count(flags, name) or 1 for name in _SIZES)
        config = cls(tensor, pipeline, data, context, bool(flags.get("enable_expert_parallel")))
        replicas = _count(flags, "replicas") or 1
        needed = config.gpus * (replicas + _count(flags, "prefill_replicas"))
        if gpu_count and gpu_count < needed:
            raise InputError(f"It needs {needed} GPUs, and gpu_count is {gpu_count}. Raise it.")
        if not gpu_count or any(_count(flags, name) for name in _SIZES):
            return config
        if gpu_count % replicas:
            raise InputError(
                f"{replicas} replicas cannot share {gpu_count} GPUs equally. Make gpu_count a "
                "multiple of replicas, or set tensor_parallel_size."
            )
        return replace(config, tensor=gpu_count // replicas)

    @property
    def gpus(self) -> int:
        return self.tensor * self.pipeline * self.data * self.prefill_context


def _count(flags: Flags, name: str) -> int:
    """The flag's value, or 0 if it is not set."""
    if (value := flags.get(name)) is None:
        return 0
    if not (str(value).isdecimal() and 0 < int(value) <= _MOST):
        raise InputError(f"{name} is a whole number from 1 to {_MOST:,}. Correct it.")
    return int(value)

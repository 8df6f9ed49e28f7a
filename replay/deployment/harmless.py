"""Which values of a serve line, a URL or a command may be stored and printed.

No list of names finds every secret, so this lists what is known to be harmless. Any other value is withheld:
`${NAME:?}` takes its place, which a shell fills in from the variable NAME, or refuses if that is not set.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from tracefit.replay.deployment.flags import Flags, flag, resolve

VARIABLE = re.compile(r"\$\{(?P<name>[A-Za-z_]\w*)(?P<required>:\?)?\}", re.ASCII)
KEY_VARIABLES = {"api_key": "VLLM_API_KEY", "hf_token": "HF_TOKEN"}  # where vLLM reads these flags from

_PLAIN = re.compile(r"(?!.*://)[\w ./,:+*~$()\[\]-]*")
_SMALL = re.compile(r"-?\d{0,3}(\.\d+)?|\*|true|false|on|off|yes|no|auto|none", re.IGNORECASE)
_NUMBER = re.compile(r"-?[\d.]+(e[+-]?\d+)?[kmgt]?", re.IGNORECASE)
_ADDRESS = re.compile(
    r"(s3|gs|az|hf|file|oci)://[\w./+-]*|[a-z+]+://[\w.*\[\]-]+(:\d+)?(/v1(/traces)?|/metrics)?/?"
)
_TABLE_KEY = re.compile(r"(?!(\D*\d){6})[\w.*+-]{0,80}", re.ASCII)
_CHOICE = re.compile(r"[\w.,:+*^-]{0,200}")
_NAME = re.compile(rf"(?!.*://)[\w./:+*~$^|()\\\[\]-]*|{_ADDRESS.pattern}")
_PATH = re.compile(rf"(?=[/~.]){_PLAIN.pattern}|{_ADDRESS.pattern}")
# What a variable, a JSON key or another engine's flag may hold, by how its name ends.
_BY_ENDING = {
    "size sizes len length count num tokens seqs requests blocks steps threads workers replicas concurrency "
    "interval timeout s ms seconds bytes mb gb gib port seed limit budget width height": _NUMBER,
    "backend method mode type types dtype format level policy strategy scheme algorithm algo parser role "
    "connector architectures pattern ops device devices ifname hca debug alloc_conf publisher effort "
    "revision version routing methods": _CHOICE,
    "model tokenizer targets ignore modules to_not_convert ignored_layers": _NAME,
    "dir path home root cache folder file pythonpath": _PATH,
    "url uri endpoint proxy origins": _ADDRESS,
}
_LAUNCHER = re.compile(
    r"([\w./~-]*/)?(vllm|python[\d.]*|uvx?|poetry|pipx|pixi|sudo|srun|time)|run|serve|-[mu]"
    r"|vllm\.entrypoints\.[\w.]+"
)
_PATH_WORD = re.compile(r"[a-z-]{0,12}|v\d+")
_SHORTEST_SECRET = 4


def variable_for(*names: str) -> str:
    """What stands for a withheld value."""
    return "${" + re.sub(r"\W", "_", "_".join(names), flags=re.ASCII).upper() + ":?}"


def harmless_flags(flags: Flags) -> dict[str, Any]:
    """`flags`, with a variable for each value that is not known to be harmless."""
    return {name: _flag_value(name, value) for name, value in flags.items()}


def harmless_env(env: Mapping[str, str]) -> dict[str, str]:
    """The same for environment variables, each of which stands for itself."""
    return {name: value if _fits(name, value) else f"${{{name}:?}}" for name, value in env.items()}


def harmless_model(model: str) -> str:
    """An id or a path is harmless. A URL may be signed."""
    return model if "://" not in model or _ADDRESS.fullmatch(model) else variable_for("model")


def harmless_command(words: tuple[str, ...]) -> tuple[str, ...]:
    """The words that start vLLM. One variable stands for all up to the last that is not known."""
    unknown = [index for index, word in enumerate(words) if not _LAUNCHER.fullmatch(word)]
    return (variable_for("launcher"), *words[unknown[-1] + 1 :]) if unknown else words


def harmless_url(url: str) -> str:
    """A server's base URL. A gateway's path may hold a key, so all but its short words become a digest."""
    parts = urlsplit(url)
    path = (
        word if _PATH_WORD.fullmatch(word) else f"~{hashlib.sha256(word.encode()).hexdigest()[:6]}"
        for word in parts.path.split("/")
    )
    return f"{parts.scheme}://{parts.netloc}{'/'.join(path)}"


def withheld(exact: Any, harmless: Any) -> Iterator[str]:
    """The texts that a function above took out of `exact`, to be masked where a program may print them."""
    if isinstance(exact, Mapping):
        for key, value in exact.items():
            yield from withheld(value, harmless.get(key) if isinstance(harmless, Mapping) else None)
    elif isinstance(exact, list | tuple):
        for value in exact:
            if not (isinstance(harmless, list | tuple) and value in harmless):
                yield from withheld(value, None)
    elif exact != harmless and not isinstance(exact, bool):
        yield from (str(exact), *key_like([str(exact)]))


def key_like(texts: Iterable[str]) -> list[str]:
    """The pieces of a command or a URL that could be a key: all but short plain words and small numbers."""
    pieces = (piece for text in texts for piece in re.findall(r"[\w+-]{8,}", text))
    return [piece for piece in pieces if not re.fullmatch(r"([A-Z]?[a-z]{0,11}(-|_|$))+", piece)]


def masked(text: str, secrets: Iterable[str]) -> str:
    """A program's output, without these secrets."""
    for secret in sorted(set(secrets), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def _flag_value(name: str, value: Any) -> Any:
    row = flag(name)
    if row.secret:
        keys = value if isinstance(value, list) else [value]
        by_name = all(VARIABLE.fullmatch(str(key)) for key in keys)
        return value if by_name or isinstance(value, bool) else variable_for(KEY_VARIABLES[name])
    if name == "model":
        return harmless_model(str(value))
    if name in ("prefill_pool", "long_pool"):  # a GPU, and flags that the simulator must know
        named = re.findall(r"(?<!\S)--?[A-Za-z][\w-]*", str(value))
        simulated = all(flag(resolve(each)[0]).effect == "simulated" for each in named)
        return value if simulated and _PLAIN.fullmatch(str(value).replace("=", " ")) else variable_for(name)
    if name == "served_model_name":  # the server tells it to every client
        return value if "://" not in str(value) else variable_for(name)
    if row.takes == "json" and isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(value), dict):
                return _flag_value(name, parsed)
            return value if _by_name([name], parsed, all_numbers=False) == parsed else variable_for(name)
    if row.effect == "unknown" or row.takes == "json" or isinstance(value, Mapping):
        # The simulator reads these tables, so all of their numbers must come through.
        return _by_name([name], value, all_numbers=row.effect in ("simulated", "kernel_tuning"))
    items = value if isinstance(value, list) else [value]
    if name == "lora_modules":  # each is NAME=PATH
        items = [part for item in items for part in str(item).split("=", 1)]
    texts = (VARIABLE.sub("x", str(item)) for item in items)
    fine = all(_PLAIN.fullmatch(text) or _ADDRESS.fullmatch(text) for text in texts)
    return value if fine else variable_for(name)


def _by_name(names: list[str], value: Any, *, all_numbers: bool) -> Any:
    if isinstance(value, Mapping):
        if not all(_TABLE_KEY.fullmatch(str(key)) for key in value):
            return variable_for(*names)
        return {k: _by_name([*names, str(k)], v, all_numbers=all_numbers) for k, v in value.items()}
    if isinstance(value, list):
        return [
            _by_name([str(index), *names], v, all_numbers=all_numbers) for index, v in enumerate(value, 1)
        ]
    if value is None or isinstance(value, float) or (all_numbers and isinstance(value, int)):
        return value
    if _fits(names[-1], str(value)):
        return value
    return variable_for(*sorted(names, key=str.isdecimal))  # a place in a list goes last


def _fits(name: str, text: str) -> bool:
    if VARIABLE.fullmatch(text) or (_SMALL.fullmatch(text) and name not in KEY_VARIABLES.values()):
        return True
    name, text = "_" + re.sub(r"\W", "_", name.lower()), VARIABLE.sub("/", text)
    return any(
        name.endswith(tuple(f"_{ending}" for ending in endings.split())) and shape.fullmatch(text)
        for endings, shape in _BY_ENDING.items()
    )

"""A `vllm serve` line: reading one as people have it, and printing one that vLLM reads back alike."""

import json
import logging
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tracefit.replay.config import shell
from tracefit.replay.config.flags import Flag, Flags, flag, nested, number_in, resolve
from tracefit.replay.errors import InputError
from tracefit.replay.text import MIB, read_text

log = logging.getLogger(__name__)

VLLM_SERVE = ("vllm", "serve")
SECRET = re.compile(r".*(_TOKEN|_KEY|_KEY_ID|SECRET|PASSWORD|CREDENTIALS|_HEADERS)", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/\s@]+@")
_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=.*)?", re.DOTALL)
_WRAPPERS = ("$", "export", "env", "exec", "nohup", shell.END)
_IMAGE = re.compile(r"([\w.:-]+/)*vllm-openai[\w-]*([:@][\w.:@-]+)?")
_BOOLEANS = ("true", "false")
_LONGEST = 100_000


@dataclass(frozen=True)
class ServeLine:
    """It never holds a secret."""

    model: str | None = None
    flags: Flags = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    command: tuple[str, ...] = VLLM_SERVE

    def __str__(self) -> str:
        variables = (f"{name}={shlex.quote(value)} " for name, value in self.env.items())
        model = ["--model"] * (self.command[-1] != "serve") + [self.model] if self.model else []
        return "".join(variables) + shlex.join([*self.command, *model, *to_words(self.flags)])


def read_line(text: str, folder: Path = Path()) -> ServeLine:
    """The command may be left out. `folder` is where the path after --config starts."""
    if len(text) > _LONGEST:
        raise InputError(f"A serve line has at most {_LONGEST:,} characters. Give only the one command.")
    words, env, command = shell.split(text), dict[str, str](), list[str]()
    start = next((i + 1 for i in range(len(words)) if _ends_command(words[max(i - 1, 0) : i + 1])), 0)
    while words and (start > 0 or shell.ASSIGNMENT.fullmatch(words[0])):
        word, start = words.pop(0), start - 1
        if not (assignment := shell.ASSIGNMENT.fullmatch(word)):
            command = (
                [] if word == shell.END else command + [shell.expand(word, env)] * (word not in _WRAPPERS)
            )
        elif not _is_secret(assignment[1]):
            env[assignment[1]] = _PASSWORD_IN_URL.sub("", shell.expand(assignment[2], env))
    if command and _IMAGE.fullmatch(command[-1]):
        log.warning("The image %s and the container's options are left out of the serve line.", command[-1])
        command = []
    words = words[: words.index(shell.END)] if shell.END in words else words
    flags = from_words(words, folder, env)
    model = flags.pop("model", None)
    return ServeLine(model and str(model), flags, env, tuple(command) or VLLM_SERVE)


def _ends_command(words: Sequence[str]) -> bool:
    serves = len(words) > 1 and words[-1] == "serve" and Path(words[-2]).name == "vllm"
    return serves or words[-1].startswith("vllm.entrypoints.") or bool(_IMAGE.fullmatch(words[-1]))


def _is_secret(name: str) -> bool:
    if secret := flag(name).secret or (flag(name).effect == "unknown" and bool(SECRET.fullmatch(name))):
        log.warning("%s is a secret, so it is left out of everything that is stored or printed.", name)
    return secret


def without_secrets(value: Any) -> Any:
    """Flags, or a flag's value, without the keys that name a secret and the passwords in URLs."""
    if isinstance(value, Mapping):
        return {key: without_secrets(item) for key, item in value.items() if not _is_secret(key)}
    return _PASSWORD_IN_URL.sub("", value) if isinstance(value, str) else value


def from_words(
    words: Sequence[str], folder: Path = Path(), assigned: dict[str, str] | None = None
) -> dict[str, Any]:
    """Flags as vLLM's parser reads them. A word that follows no flag is the `model`."""
    flags: dict[str, Any] = {}
    dotted: dict[str, Any] = {}  # these replace a JSON value of the same flag, wherever they stand
    models: list[str] = []
    for written, values in _groups(words):
        head, *path = written.removesuffix("+").split(".")
        name, negated = resolve(head) if written else ("model", False)
        row = flag(name)
        if _is_secret(name):
            continue
        values = [shell.expand(value, assigned or {}) for value in values]
        if row.is_switch:
            said = values.pop(0).lower() == "true" if values and values[0].lower() in _BOOLEANS else True
            flags[name] = said != negated
        elif not values:
            if row.effect != "unknown":
                raise InputError(f"{written} needs a value.")
            flags[name.removeprefix("no_")] = not name.startswith("no_")
        elif path:
            text = values.pop(0)
            dotted[name] = nested(
                dotted.get(name), path, text.split(",") if written[-1] == "+" else _json(text)
            )
        elif row.takes == "list":
            flags[name], values = _typed(row, values[0]) if len(values) == 1 else values, []
        elif row.takes == "repeated":
            flags[name] = [*flags.get(name, ()), values.pop(0)]
        elif name != "model":
            flags[name] = _typed(row, values.pop(0))
        models += values
    if len(models) > 1:  # they are not shown, because a misplaced key may be among them
        raise InputError(
            f"{len(models)} words follow no flag, and only the model may. Write the line as in "
            "vllm serve MODEL --max-num-seqs 256."
        )
    from_file = _from_yaml(folder / Path(flags.pop("config")).expanduser()) if "config" in flags else {}
    return dict(without_secrets(from_file | flags | dotted | ({"model": models[0]} if models else {})))


def _groups(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each flag as written, with the words up to the next."""
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        if level := re.fullmatch(r"-O=?(\d)", word):
            groups.append(("-O", [level[1]]))
        elif _FLAG.fullmatch(word):
            written, equals, value = word.partition("=")
            groups.append((written, [value] if equals else []))
        elif groups:
            groups[-1][1].append(word)
        else:
            groups.append(("", [word]))
    return groups


def _typed(row: Flag, text: str) -> Any:
    if row.takes == "json":
        value = _json(text)
        return value if isinstance(value, dict) else text
    if row.takes in ("integer", "size", "number") or row.effect == "unknown":
        with suppress(ValueError):
            if type(number := json.loads(text)) in (int, float) and str(number) == text:
                return number
    return text


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        size = number_in(text) if text[-1:].isalpha() and text[:1].isdigit() else None
        return text if size is None else int(size)


def _from_yaml(path: Path) -> dict[str, Any]:
    what = "the YAML file of flags that follows --config"
    try:
        content = yaml.safe_load(read_text(path, MIB, what))
    except (
        yaml.YAMLError,
        RecursionError,
    ) as error:  # its own message quotes the line, and that may be a key
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        raise InputError(f"{path}, line {line} is not YAML. Correct it.") from None
    if not isinstance(content, dict) or "config" in content:
        raise InputError(f"{path} must have a line for each flag, such as max-num-seqs: 256, and no config.")
    given = {str(name): value for name, value in content.items() if value not in (None, [])}
    return from_words(to_words(given))


def to_words(flags: Flags) -> list[str]:
    """Flags as they are typed on a command line."""
    return [word for name, value in flags.items() for word in _words(name, value)]


def _words(name: str, value: Any) -> Iterator[str]:
    head, dot, path = name.partition(".")
    row, dashed = flag(head.replace("-", "_")), head.replace("_", "-") + dot + path
    if isinstance(value, bool) and not path:
        yield from [f"--{dashed}"] if value else [f"--no-{dashed}"] * (row.takes != "nothing")
        return
    items = value if isinstance(value, list) and row.takes != "json" else [value]
    texts = [json.dumps(item) if isinstance(item, dict | list | bool) else str(item) for item in items]
    for group in ([text] for text in texts) if row.takes == "repeated" else [texts]:
        # A name and its value are two words, since vLLM ignores --config=FILE; unless the value looks a flag.
        if len(group) == 1 and row.effect != "unknown" and re.match(r"-(?!\d+$)", group[0]):
            yield f"--{dashed}={group[0]}"
        else:
            yield from (f"--{dashed}", *group)


def changes(before: Flags, after: Flags) -> list[str]:
    """The flags that differ, each as in `--max-num-seqs 128 (was 256)`."""

    def shown(name: str, flags: Flags) -> str:
        return shlex.join(to_words({name: flags[name]}))

    found = [f"{shown(name, before)} (dropped)" for name in before if name not in after]
    for name, value in after.items():
        if name not in before:
            found.append(f"{shown(name, after)} (added)")
        elif flag(name).canonical(value) != flag(name).canonical(before[name]):
            found.append(f"{shown(name, after)} (was {shown(name, before).split(' ', 1)[-1]})")
    return found

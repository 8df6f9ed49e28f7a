"""A `vllm serve` line: reading one as people have it, and printing one that vLLM reads back alike."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import yaml

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.text import MIB, read_text
from tracefit.replay.deployment import shell
from tracefit.replay.deployment.flags import Flag, Flags, flag, nested, number_in, resolve
from tracefit.replay.deployment.harmless import (
    KEY_VARIABLES,
    VARIABLE,
    harmless_command,
    harmless_env,
    harmless_flags,
    harmless_model,
)

log = logging.getLogger(__name__)

VLLM_SERVE = ("vllm", "serve")
_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=.*)?", re.DOTALL)
_WRAPPERS = ("$", "export", "env", "exec", "nohup", shell.END)
_IMAGE = re.compile(r"([\w.:-]+/)*vllm-openai[\w-]*([:@][\w.:@-]+)?")
_BOOLEANS = ("true", "false")
_LONGEST = 100_000
_MOST_YAML_VALUES = 10_000
_USED_HERE = ("model", "config", "host", "served_model_name")  # tracefit itself needs their values


@dataclass(frozen=True)
class ServeLine:
    """A model, its flags, the variables in front, and the words that start vLLM."""

    model: str | None = None
    flags: Flags = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    command: tuple[str, ...] = VLLM_SERVE

    def __str__(self) -> str:
        variables = (f"{name}={shell.join([value])} " for name, value in self.env.items())
        # A variable that stands for a launcher has several words, so it is not quoted.
        command = (word if VARIABLE.fullmatch(word) else shell.join([word]) for word in self.command)
        model = (["--model"] if self.command[-1] != "serve" else []) + [self.model] if self.model else []
        return "".join(variables) + " ".join([*command, shell.join([*model, *to_words(self.flags)])]).strip()

    def harmless(self) -> "ServeLine":
        """The line as it may be stored and printed."""
        model, flags = self.model and harmless_model(self.model), harmless_flags(self.flags)
        shown = {model, *map(str, flags.values())}  # as of MODEL=org/name vllm serve $MODEL
        env = harmless_env(self.env) | {name: value for name, value in self.env.items() if value in shown}
        return ServeLine(model, flags, env, harmless_command(self.command))

    @property
    def withheld(self) -> list[str]:
        """The variables that stand for the values that `harmless` took out."""
        return [*dict.fromkeys(each["name"] for each in VARIABLE.finditer(str(self)) if each["required"])]


def read_line(text: str, folder: Path = Path()) -> ServeLine:
    """A line to simulate and hand back, which holds no secret. The command may be left out.

    `folder` is where the path after --config starts.
    """
    return _read(text, folder, to_run=False).harmless()


def read_line_to_run(text: str, folder: Path) -> ServeLine:
    """A line to start a server with, which has its values. A key that is a variable stays one."""
    line = _read(text, folder, to_run=True)
    for name, variable in KEY_VARIABLES.items():
        if name in line.flags or variable in line.env:
            log.warning("The serve line's %s is not used. Name it in %s under [server].", variable, name)
    return line


def _read(text: str, folder: Path, *, to_run: bool) -> ServeLine:
    if len(text) > _LONGEST:
        raise InputError(f"A serve line has at most {_LONGEST:,} characters. Give only the one command.")
    words, env, command = shell.split(text), dict[str, str](), list[str]()
    start = next((i + 1 for i in range(len(words)) if _ends_command(words[max(i - 1, 0) : i + 1])), 0)
    outside: Literal["none", "outside"] = "none" if to_run else "outside"
    while words and (start > 0 or shell.ASSIGNMENT.fullmatch(words[0])):
        word, start = words.pop(0), start - 1
        if command[-1:] in (["-e"], ["--env"]) and word.isidentifier() and not to_run:  # Docker passes it on
            word = f"{word}={shell.split(f'${word}')[0]}"
        if assignment := shell.ASSIGNMENT.fullmatch(re.sub(r"^(--env=|-e=?)", "", word)):
            name = assignment[1]
            env[name] = shell.expand(assignment[2], env, "all" if name in KEY_VARIABLES.values() else outside)
        elif word == shell.END:
            command = []
        elif word not in _WRAPPERS:
            command.append(word)
    if command and _IMAGE.fullmatch(command[-1]):
        log.warning("The image %s and the container's options are left out of the serve line.", command[-1])
        command = []
    words = words[: words.index(shell.END)] if shell.END in words else words
    flags = from_words(words, folder, env, to_run=to_run)
    model, command = flags.pop("model", None), [shell.expand(word, env, outside) for word in command]
    return ServeLine(model and str(model), flags, env, tuple(command) or VLLM_SERVE)


def _ends_command(words: Sequence[str]) -> bool:
    serves = len(words) > 1 and words[-1] == "serve" and Path(words[-2]).name == "vllm"
    return serves or words[-1].startswith("vllm.entrypoints.") or bool(_IMAGE.fullmatch(words[-1]))


def _kept_by_name(row: Flag, *, to_run: bool) -> Literal["none", "withheld", "outside", "all"]:
    """Which variables in a flag's value are not filled in. The environment is read only where it matters."""
    if row.secret:
        return "all"
    if to_run:
        return "none"
    carried = row.effect == "harmless" and row.takes in ("text", "list", "json")
    return "outside" if carried and row.name not in _USED_HERE else "withheld"


def from_words(
    words: Sequence[str],
    folder: Path = Path(),
    assigned: dict[str, str] | None = None,
    *,
    to_run: bool = False,
) -> dict[str, Any]:
    """Flags as vLLM's parser reads them. A word that follows no flag is the `model`."""
    flags: dict[str, Any] = {}
    dotted: dict[str, Any] = {}  # these replace a JSON value of the same flag, wherever they stand
    models: list[str] = []
    for written, values in _groups(words):
        head, *path = written.removesuffix("+").split(".")
        name, negated = resolve(head) if written else ("model", False)
        row = flag(name)
        by_name = _kept_by_name(row, to_run=to_run)
        # Words after a flag's one value are the model.
        own = len(values) if row.takes == "list" else int(not row.is_switch)
        rest = _kept_by_name(flag("model"), to_run=to_run)
        values = [shell.expand(v, assigned or {}, by_name if i < own else rest) for i, v in enumerate(values)]
        if row.is_switch:
            said = values.pop(0).lower() == "true" if values and values[0].lower() in _BOOLEANS else True
            flags[name] = said != negated
        elif not values:
            if row.effect != "unknown" and name != "hf_token":  # alone, it means the token of `hf login`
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
    return from_file | flags | dotted | ({"model": models[0]} if models else {})


def split_arguments(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The words of a command line that belong to no flag, and the flags with their values."""
    arguments, flags = [], []
    for written, values in _groups(words):
        taken = 0
        if written:
            row = flag(resolve(written.removesuffix("+").split(".")[0])[0])
            switched = bool(values) and values[0].lower() in _BOOLEANS
            taken = switched if row.is_switch else len(values) if row.takes == "list" else 1
            flags += [f"{written}={values[0]}"] if values and taken == 1 else [written, *values[:taken]]
        arguments += values[taken:]
    return arguments, flags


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
        text = read_text(path, MIB, what)
        if _values_in(yaml.compose(text, yaml.SafeLoader), {}) > _MOST_YAML_VALUES:
            raise InputError(
                f"{path} has over {_MOST_YAML_VALUES:,} values once its aliases are written out. Remove them."
            )
        content = yaml.safe_load(text)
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


def _values_in(node: yaml.Node | None, counted: dict[int, int]) -> int:
    """Each alias counts as all that it stands for, and one that holds itself as too many."""
    if not isinstance(node, yaml.CollectionNode):
        return 1
    if id(node) not in counted:
        counted[id(node)] = _MOST_YAML_VALUES
        parts = (part for each in node.value for part in (each if isinstance(each, tuple) else [each]))
        counted[id(node)] = 1 + sum(_values_in(part, counted) for part in parts)
    return counted[id(node)]


def to_words(flags: Flags) -> list[str]:
    """Flags as they are typed on a command line."""
    return [word for name, value in flags.items() for word in _words(name, value)]


def _words(name: str, value: Any) -> Iterator[str]:
    head, dot, path = name.partition(".")
    row, dashed = flag(head.replace("-", "_")), head.replace("_", "-") + dot + path
    if isinstance(value, bool) and not path:
        yield from [f"--{dashed}"] if value else ([f"--no-{dashed}"] if row.takes != "nothing" else [])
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
        return shell.join(to_words({name: flags[name]}))

    found = [f"{shown(name, before)} (dropped)" for name in before if name not in after]
    for name, value in after.items():
        if name not in before:
            found.append(f"{shown(name, after)} (added)")
        elif flag(name).canonical(value) != flag(name).canonical(before[name]):
            found.append(f"{shown(name, after)} (was {shown(name, before).split(' ', 1)[-1]})")
    return found

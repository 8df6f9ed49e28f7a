"""The models file: a table for each logged model, with its serve line and its SLO."""

import glob
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unicodedata import normalize

import tomli_w
from pydantic import ConfigDict, Field, ValidationError, field_validator

from tracefit.analysis.metrics.slo import ServerLimits, Slo
from tracefit.analysis.planning.question import PlanRequest, Question, read_fleet
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.options import explain
from tracefit.replay.core.text import read_toml
from tracefit.replay.deployment import hub, shell
from tracefit.replay.deployment.models.finding import built_in_name
from tracefit.replay.deployment.serve_line import read_line

_MOST_MODELS = 200
_OF_ONE_MODEL = ("model", "serve", "current", "api_price")
_HEADER = """\
# `tracefit plan LOG --models THIS_FILE` plans these together. Delete the tables of any that you leave out.
# A table also takes also_serves = ["an alias", "a LoRA adapter"], current = "4xH100 -tp 2",
# api_price = "0.60/2.40", and any key of an SLO. The limits below are examples.
"""


class ModelTable(ServerLimits):
    """What it leaves out of the SLO, it takes from the command."""

    model_config = ConfigDict(populate_by_name=True)

    serve: str | None = None
    model: str | None = None
    also_serves: tuple[str, ...] = ()
    current: str | None = None
    api_price: str | None = None
    gpu: str | tuple[str, ...] = ()
    attainment: float | None = None
    classes: list[dict[str, Any]] = Field([], alias="class")

    @field_validator("also_serves", mode="before")
    @classmethod
    def _one_or_more(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names


class ModelQuestion(Question):
    """One model's part of the question."""

    own_slo: Slo
    log_names: tuple[str, ...]

    @property
    def needs_limits(self) -> bool:
        return False

    @property
    def slo(self) -> Slo:
        return self.own_slo


@contextmanager
def about(file: Path, name: str) -> Iterator[None]:
    """Name the table in any refusal."""
    try:
        yield
    except ValidationError as error:
        raise InputError(f"{file}, [{name}]: {explain(error)}.") from None
    except InputError as error:
        raise InputError(f"{file}, [{name}]: {error}") from None


def read_models(file: Path, request: PlanRequest) -> dict[str, ModelQuestion]:
    """The question for each table. The request has what they share."""
    own = [name for name in _OF_ONE_MODEL if getattr(request, name)]
    if own := own + (["log_model"] if request.selection.log_model else []):
        raise InputError(
            f"--{own[0].replace('_', '-')} is about one model. With --models, its table says that."
        )
    tables = read_toml(file, "a TOML file with a table for each logged model. `tracefit init` writes one")
    if not 0 < len(tables) <= _MOST_MODELS:
        raise InputError(f"{file} needs 1 to {_MOST_MODELS} tables, one for each logged model.")
    questions, owners = {}, dict[str, str]()
    for name, table in tables.items():
        with about(file, name):
            if not isinstance(table, dict):
                raise InputError("Each key belongs in the table of a model, such as [chat].")
            if table and all(isinstance(value, dict) for value in table.values()):
                raise InputError(f'A name with a dot needs quotes, as in ["{name}.{next(iter(table))}"].')
            questions[name] = _question(file, name, ModelTable.model_validate(table), request)
            for each in questions[name].log_names:
                if owners.setdefault(each, name) != name:
                    raise InputError(f"[{owners[each]}] serves {each!r} too. Keep it in one of them.")
    return questions


def _question(file: Path, name: str, table: ModelTable, request: PlanRequest) -> ModelQuestion:
    if not (table.serve or table.model or table.current):
        raise InputError('Say what serves it, as in serve = "vllm serve Qwen/Qwen3-32B".')
    names = tuple(dict.fromkeys(normalize("NFC", each) for each in (name, *table.also_serves)))
    common = request.read_slo()
    slo = {"attainment": request.attainment} | (common.model_dump(exclude_none=True) if common else {})
    slo |= table.model_dump(include={*Slo.model_fields}, exclude_unset=True)
    line = read_line(table.serve or "", file.parent)
    today = read_fleet(table.current)[2].flags if table.current else {}
    flags = {**today, **line.flags, **request.flags}
    # --log-model parts names at commas, and takes patterns.
    log_model = ",".join(glob.escape(each).replace(",", "?") for each in names)
    return ModelQuestion(
        **{field: value for field, value in request if field in Question.model_fields}
        | {field: getattr(table, field) for field in _OF_ONE_MODEL}
        | {
            "serve": table.serve and str(line),
            "gpu": table.gpu or request.gpu,
            "flags": {**_served_names(names, flags), **request.flags},
            "selection": request.selection.model_copy(update={"log_model": log_model}),
        },
        own_slo=Slo.model_validate(slo),
        log_names=names,
    )


def _served_names(names: tuple[str, ...], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flag with which the server answers to the names that its clients send, unless the line has it."""
    modules = flags.get("lora_modules") or []
    adapters = {str(each).partition("=")[0] for each in ([modules] if isinstance(modules, str) else modules)}
    # vLLM would take a name with a leading hyphen for a flag, and a shell one with a $ for a variable.
    usable = [each for each in names if each not in adapters and each[:1] != "-" and "$" not in each]
    return {"served_model_name": usable} if usable and "served_model_name" not in flags else {}


def write_models(models: Mapping[str, int], out: Path) -> None:
    """A first file for the logged models, which are given with their numbers of requests."""
    if not models:
        raise InputError(
            "The log names no models. Ingest it with --map model=COLUMN, or plan it with --model."
        )
    if out.exists():
        raise InputError(f"{out} exists, and is left as it is. Name another file with --models.")
    tables = []
    for name, count in models.items():
        known = built_in_name(name) or built_in_name(name.partition("/")[2]) or (hub.is_id(name) and name)
        table = {"serve": shell.join(["vllm", "serve", known or "MODEL"]), "ttft_ms": 2000, "itl_ms": 60}
        remark = "" if known else " Put its Hugging Face id in the place of MODEL."
        tables.append(f"# {count:,} requests.{remark}\n{tomli_w.dumps({name: table})}")
    out.write_text("\n".join([_HEADER, *tables]), encoding="utf-8")

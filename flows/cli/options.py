"""A request model as a command's options, and a result as its output."""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from difflib import get_close_matches
from typing import Annotated, Any, TypeVar, get_origin

from cyclopts import Group, Parameter
from pydantic.fields import FieldInfo

from tracefit.analysis.document.result import Result
from tracefit.analysis.jobs.job import Request
from tracefit.flows.cli.app import COMMON, Common, app
from tracefit.flows.cli.output import log_diagnostics, print_json, say
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.options import Options
from tracefit.replay.deployment.flags import flag
from tracefit.replay.deployment.serve_line import from_words, split_arguments
from tracefit.replay.simulator.flags import MODELLED, Assumptions, FleetOptions

Asked = TypeVar("Asked", bound=Request)
Work = Callable[[Asked, Common], Result | int]  # an exit status, from a command that prints for itself

_ANY_FLAG = "Any flag of `vllm serve` may follow, as in --tensor-parallel-size 4."


def command(
    request: type[Asked], group: Group, *, rare: Collection[str] = ()
) -> Callable[[Work[Asked]], None]:
    """Register a function from a request to a result. The `rare` options are only in the manual."""

    def register(work: Work[Asked]) -> None:
        def run(*words: str, common: Common = COMMON, **options: Any) -> int:
            result = work(request.of(**_with_words(request, words, options)), common)
            return result if isinstance(result, int) else show(result, common)

        parameters = [_words(request), *_options(request, rare), _keyword("common", Common, COMMON)]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        run.__doc__ = inspect.cleandoc(work.__doc__ or "") + (
            f"\n\n{_ANY_FLAG}" if request.takes_flags() else ""
        )
        app.command(run, name=work.__name__, group=group)

    return register


def show(result: Result, common: Common, **more_json: object) -> int:
    """Log a result's warnings, print its JSON or its document, and return the exit status."""
    log_diagnostics(getattr(result, "warnings", ()))
    if common.json:
        print_json(result.as_json() | more_json)
    else:
        say(str(result))
    return result.exit_status


def _words(request: type[Request]) -> inspect.Parameter:
    """All that is none of our options: the subject, and vLLM's flags."""
    field = request.model_fields.get(request.SUBJECT)
    shown = Parameter(
        name=request.SUBJECT.upper(),
        help=field and field.description,
        show=bool(field),
        allow_leading_hyphen=True,
    )
    return inspect.Parameter("words", inspect.Parameter.VAR_POSITIONAL, annotation=Annotated[str, shown])


def _fields(request: type[Request]) -> dict[str, tuple[FieldInfo, str]]:
    """Each option, with the title of its group. A group's field hides the request's own of that name."""
    groups: list[type[Options]] = [request, *request.groups().values()]
    groups += [FleetOptions, Assumptions] if request.takes_flags() else []
    return {
        name: (
            field,
            "Options"
            if model is request
            else inspect.cleandoc(model.__doc__ or "").split("\n")[0].rstrip("."),
        )
        for model in groups
        for name, field in model.model_fields.items()
        if name != "flags" and not (model is request and name in (request.SUBJECT, *request.groups()))
    }


def _options(request: type[Request], rare: Collection[str]) -> Iterator[inspect.Parameter]:
    groups: dict[str, Group] = {}
    for name, (field, title) in _fields(request).items():
        shown = Parameter(
            name=f"--{(field.alias or name).replace('_', '-')}",
            help=" ".join((field.description or "").split()),
            group=groups.setdefault(title, Group(title, sort_key=len(groups))),
            show=name not in rare,
            allow_leading_hyphen=name == "serve",
        )
        default = inspect.Parameter.empty if field.is_required() else field.default
        yield _keyword(name, Annotated[field.annotation, shown], default)


def _keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _with_words(request: type[Request], words: Sequence[str], options: dict[str, Any]) -> dict[str, Any]:
    subjects, flag_words = split_arguments(words)
    flags = from_words(flag_words) if request.takes_flags() else dict.fromkeys(flag_words[:1])
    for name in flags:
        if not request.takes_flags() or (flag(name).effect == "unknown" and name not in MODELLED):
            raise _unknown(request, name)
    if flags:
        options["flags"] = flags
    field = request.model_fields.get(request.SUBJECT)
    if field and get_origin(field.annotation) is tuple:
        return options | {request.SUBJECT: subjects}
    if len(subjects) > bool(field):  # they are not shown, because a misplaced key may be among them
        raise InputError(
            f"{len(subjects)} words follow no option, which is too many. (--help lists the options.)"
        )
    if field and field.is_required() and not subjects:
        raise InputError(f"Name the {request.SUBJECT}. {field.description}")
    return options | dict(zip([request.SUBJECT], subjects, strict=False))


def _unknown(request: type[Request], written: str) -> InputError:
    name = written.partition("=")[0].lstrip("-").replace("-", "_")
    known = [*_fields(request), *(MODELLED if request.takes_flags() else ())]
    near = "".join(f" Did you mean --{each.replace('_', '-')}?" for each in get_close_matches(name, known, 1))
    return InputError(f"Unknown option: --{name.replace('_', '-')}.{near} (--help lists the options.)")

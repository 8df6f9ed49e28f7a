"""A job is a function from a store and a request to a result. It prints nothing, and knows no Prefect."""

from collections.abc import Callable
from functools import update_wrapper
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeAlias, TypeVar

from pydantic import ValidationError

from tracefit.analysis.document.result import Result
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.options import Options, explain

if TYPE_CHECKING:
    from tracefit.analysis.store import Store

StoreOrPath: TypeAlias = "Store | str | Path | None"


class Request(Options):
    """A job's options. A field that is a model of options is a group, whose title `--help` shows."""

    SUBJECT: ClassVar[str] = "trace"  # the field that is given by position

    @classmethod
    def groups(cls) -> dict[str, type[Options]]:
        kinds = {name: field.annotation for name, field in cls.model_fields.items()}
        return {
            name: kind for name, kind in kinds.items() if isinstance(kind, type) and issubclass(kind, Options)
        }

    @classmethod
    def takes_flags(cls) -> bool:
        """Whether it describes a server, and so takes vLLM's flags."""
        return any("flags" in model.model_fields for model in (cls, *cls.groups().values()))

    @classmethod
    def of(cls, **options: Any) -> Self:
        """The request from flat options. Each goes to its group, and any other is a flag of the server."""
        if cls.takes_flags():
            known = _names(cls).union(*map(_names, cls.groups().values()))
            if flags := {name: options.pop(name) for name in [*options] if name not in known}:
                options["flags"] = options.get("flags", {}) | flags
        try:
            for group, model in cls.groups().items():
                given = {name: options.pop(name) for name in _names(model) & options.keys()}
                if given or group not in options:
                    options[group] = model(**dict(options.get(group, ())) | given)
            return cls(**options)
        except ValidationError as error:
            raise InputError(explain(error)) from None


def _names(model: type[Options]) -> set[str]:
    return {*model.model_fields, *(field.alias for field in model.model_fields.values() if field.alias)}


Asked = TypeVar("Asked", bound=Request)
Answer = TypeVar("Answer", bound=Result)


class Job(Generic[Asked, Answer]):
    """Call it with a store and a request, or with a store, the subject and the command's options."""

    def __init__(self, request: type[Asked], work: Callable[[StoreOrPath, Asked], Answer]) -> None:
        self.request, self._work = request, work
        update_wrapper(self, work, ("__module__", "__name__", "__doc__"))

    def __call__(self, store: StoreOrPath = None, subject: object = None, /, **options: Any) -> Answer:
        if isinstance(subject, self.request) and not options:
            return self._work(store, subject)
        if isinstance(subject, Options):
            options = {name: value for name, value in subject if name in subject.model_fields_set} | options
        elif subject is not None:
            options[self.request.SUBJECT] = str(subject) if isinstance(subject, Path) else subject
        return self._work(store, self.request.of(**options))


def job(request: type[Asked]) -> Callable[[Callable[[StoreOrPath, Asked], Answer]], Job[Asked, Answer]]:
    return lambda work: Job(request, work)

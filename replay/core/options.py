"""The base of every model of options, and how its errors are worded."""

import inspect
import sys
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError


def _locate_modules(module: str) -> None:
    """Tell `inspect` where a model's module is. It would otherwise resolve every module's path: 0.1 s."""
    names = [name for name in [*sys.modules] if name == module or name.startswith("pydantic.")]
    inspect.modulesbyfile.update({vars(sys.modules[name]).get("__file__", ""): name for name in names})


_locate_modules(__name__)


class _SignatureOnDemand:
    """A model is built when it is first used, and until then `help` would not know its fields."""

    def __get__(self, instance: object, model: type[BaseModel]) -> inspect.Signature:
        model.model_rebuild(force=True)  # which replaces this
        return model.__signature__


class Options(BaseModel):
    """Settings that refuse unknown keys, NaN and infinity."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    def __init_subclass__(cls, **keywords: Any) -> None:
        _locate_modules(cls.__module__)
        cls.__signature__ = _SignatureOnDemand()  # type: ignore[assignment]
        super().__init_subclass__(**keywords)


def explain(error: ValidationError) -> str:
    """Each problem as `key: what is wrong`. The value is left out, because it may be a secret."""
    problems = (
        (".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, "))
        for problem in error.errors()
    )
    return "; ".join(f"{key}: {text}" if key else text for key, text in problems)

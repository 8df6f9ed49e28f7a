"""What every other package uses. This file has the lazy imports behind each top-level package's names."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def exports(package: str, names_by_module: Mapping[str, str]) -> Callable[[str], Any]:
    """A module-level `__getattr__`. Names are separated by spaces, and modules are relative to `package`."""
    modules = {name: module for module, names in names_by_module.items() for name in names.split()}

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return find

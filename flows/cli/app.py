"""The command-line application, and the options that commands share."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cyclopts import App, Group, Parameter

if TYPE_CHECKING:
    from tracefit.analysis.store import Store


def _version() -> str:
    from importlib.metadata import version

    return version("tracefit")


app = App(
    name="tracefit",
    help="What your own LLM traffic costs on each vLLM config and GPU.\n\nExample: `tracefit demo`",
    version=_version,
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)

# The user's jobs, in the order in which --help lists their commands.
START = Group("Get started", sort_key=1)
TRAFFIC = Group("Understand your traffic", sort_key=2)
PLAN = Group("Plan a deployment, with no GPU", sort_key=3)
MEASURE = Group("Measure on servers", sort_key=4)
ANSWER = Group("Explain and share results", sort_key=5)
WATCH = Group("Run on a schedule", sort_key=6)
STORE = Group("Look after the store", sort_key=7)
app["--help"].group = app["--version"].group = START


@Parameter(name="*", group="Every command")
@dataclass(frozen=True)
class Common:
    store: Path | None = None
    """The store's folder. Default: $TRACEFIT_STORE, else ./tracefit-store."""
    json: bool = False
    """Print one JSON value and nothing else on stdout."""

    @property
    def store_option(self) -> str:
        """What a suggested command needs to use the same store."""
        return f" --store {shlex.quote(str(self.store))}" if self.store else ""

    def open(self, *, create: bool = True) -> "Store":
        """The store that the user named. A command that only reads passes `create=False`."""
        from tracefit.analysis.store import open_store

        return open_store(self.store, create=create)


COMMON = Common()

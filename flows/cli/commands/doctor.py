"""`tracefit doctor`. A check is a function in `_CHECKS`, from the command's options to its findings."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Annotated

from cyclopts import Parameter

from tracefit.flows.cli.app import COMMON, Common, app
from tracefit.flows.cli.output import print_json, say


@dataclass(frozen=True)
class Finding:
    check: str
    ok: bool
    message: str  # of a problem: what was seen, and the remedy


@dataclass(frozen=True)
class DoctorOptions:
    accept_loss: bool = False
    """Go on without the stored rows that cannot be repaired. Runs and traces that lost any will say so."""


def _store(options: DoctorOptions, common: Common) -> Iterator[Finding]:
    from tracefit.analysis.store import examining

    store = common.open(create=False)
    problems = examining.examine(store)
    if problems and options.accept_loss:
        examining.accept_loss(store)
        yield from (
            Finding("store", True, f"Accepted: {problem.partition('. ')[0]}.") for problem in problems
        )
        problems = examining.examine(store)
    yield from (Finding("store", False, problem) for problem in problems)
    if not problems:
        yield Finding("store", True, f"{store.root} is whole: {len(store.parts()):,} parts.")


_CHECKS: list[Callable[[DoctorOptions, Common], Iterator[Finding]]] = [_store]
_DEFAULTS = DoctorOptions()


@app.command
def doctor(
    *, options: Annotated[DoctorOptions, Parameter(name="*")] = _DEFAULTS, common: Common = COMMON
) -> int:
    """Check every part of the store, and restore what has a copy. Exits 1 if a problem is left.

    Example: `tracefit doctor`
    """
    findings = [finding for check in _CHECKS for finding in check(options, common)]
    ok = all(finding.ok for finding in findings)
    if common.json:
        print_json({"ok": ok, "findings": [asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            say(f"{'ok     ' if finding.ok else 'PROBLEM'} {finding.check}: {finding.message}")
    return int(not ok)

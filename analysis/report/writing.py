"""Choosing what a report is about, and writing it."""

import hashlib
import re
from pathlib import Path
from typing import Literal

from tracefit.analysis.store import Store
from tracefit.replay.errors import InputError

Kind = Literal["experiment", "plan", "run", "trace"]

# With no name, the newest experiment or plan is meant; failing those a run, and then a trace.
_SUBJECTS = """
SELECT 'experiment' AS kind, experiment AS name, started_at AS at_time, 0 AS rank FROM parts.experiments
UNION ALL SELECT 'plan', plan_id, made_at, 0 FROM parts.plans
UNION ALL SELECT 'run', run_id, started_at, 1 FROM parts.run_starts
UNION ALL SELECT 'trace', trace, stored_at, 2 FROM traces
ORDER BY rank, at_time DESC
"""


def write_report(
    store: Store,
    name: str | None = None,
    out: Path | None = None,
    *,
    kind: Kind | None = None,
    execution: int | None = None,
) -> Path:
    """Write the report of an experiment, plan, run or trace. By default it goes to the store's `reports/`."""
    from tracefit.analysis.report import subjects
    from tracefit.analysis.report.page import render
    from tracefit.analysis.report.plan import plan_page

    found = store.query(_SUBJECTS)
    for column, value in (("name", name), ("kind", kind)):
        found = found.filter(**{column: value}) if value else found
    if found.is_empty():
        what = f"no {kind or 'experiment, plan, run or trace'}" + (f" named {name!r}" if name else "")
        raise InputError(f"The store has {what} to report on. `tracefit list` shows what it has.")
    kind, name = found.row(0)[:2]
    if kind == "experiment":
        page = subjects.experiment_page(store, name, execution)
    else:
        page = {"plan": plan_page, "run": subjects.run_page, "trace": subjects.trace_page}[kind](store, name)
    if out is None:
        safe = re.sub(r"[^A-Za-z0-9_-]+", "-", page.title.replace(name, name[:80])).strip("-").lower()
        if not re.fullmatch(r"[a-z0-9_-]{1,80}", name):  # other names could have become the same
            safe += "-" + hashlib.sha256(name.encode()).hexdigest()[:8]
        out = store.root / "reports" / f"{safe}.html"
    html = render(page)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(html, encoding="utf-8")
    return out

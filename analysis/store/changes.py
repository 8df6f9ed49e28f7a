"""A trace's history as changes: appends and replacements, whose ids are the same in every store.

Stores number the versions of a trace differently, and a sync may store a version again under a new batch.
A change keeps its id through all that, so that it is applied once and can be deleted everywhere.
"""

from collections.abc import Collection

from tracefit.analysis.store.catalog import among, literal
from tracefit.analysis.store.remote import Edit
from tracefit.analysis.store.store import Store

KEPT_FOR_RUNS = "deleted"  # the `format` of a deleted trace's version that a run or a plan still uses


def deleted_name(trace: str, digest: str) -> str:
    """What a run calls a deleted trace, so that it never joins to another log that takes the name."""
    return f"{trace} (deleted {digest[:8]})"


def batches_by_trace(store: Store) -> dict[str, list[str]]:
    """The batch of each version of each trace, oldest first. It reads only the manifest."""
    found: dict[str, list[str]] = {}
    spans = (span for part in store.parts("traces") for span in part.spans)
    for span in sorted(spans, key=lambda span: span.version):
        found.setdefault(span.trace or "", []).append(span.owner)
    return found


class Changes:
    """The table `parts.trace_changes` of some stores."""

    def __init__(self, *stores: Store) -> None:
        self._stands_for: dict[str, str | None] = {}
        self._seen: dict[str, set[str]] = {}
        for store in stores:
            for batch, change, only_seen in store.query("FROM parts.trace_changes").rows():
                self._note(batch, change, only_seen)

    def _note(self, batch: str, change: str | None, only_seen: bool) -> None:
        if only_seen and change:
            self._seen.setdefault(batch, set()).add(change)
        else:
            self._stands_for[batch] = change

    def add(self, store: Store, batch: int | str, change: str | None, *, only_seen: bool = False) -> None:
        store.append_row("trace_changes", {"stored_as": str(batch), "change": change, "only_seen": only_seen})
        self._note(str(batch), change, only_seen)

    def of(self, batch: int | str) -> str | None:
        """The change that a version stands for. A copy that was made for a run stands for none."""
        return self._stands_for.get(str(batch), str(batch))

    def seen_in(self, batches: Collection[str]) -> set[str]:
        """Every change that has reached a history with these versions."""
        own = {change for batch in batches if (change := self.of(batch))}
        return own.union(*(self._seen.get(batch, ()) for batch in batches))


def dropping(store: Store, trace: str, but: Collection[str] = ()) -> list[Edit]:
    """The edits that drop every version of a trace, except those whose batches are in `but`."""
    spans = (span for part in store.parts("traces", "trace_requests") for span in part.spans)
    batches = sorted({span.owner for span in spans if span.trace == trace} - {*but})
    tables = ("traces", "trace_requests") if batches else ()
    return [Edit(table, among("batch", batches), owners=batches) for table in tables]


def about(table: str, trace: str) -> str:
    """The condition for a table's rows that belong to a trace. An older profile may have a window's name."""
    windows = f" OR starts_with(trace, {literal(f'{trace} [')})" if table == "profiles" else ""
    return f"(trace = {literal(trace)}{windows})"


def no_longer_used(store: Store, going: Collection[str] = ()) -> list[Edit]:
    """The edits that drop what was kept of deleted traces, once the runs and plans in `going` are gone."""
    unused = store.query(
        "SELECT trace FROM parts.traces WHERE format = $1 "
        "EXCEPT SELECT trace FROM parts.run_starts WHERE NOT list_contains($2::VARCHAR[], run_id) "
        "EXCEPT SELECT trace FROM parts.plans WHERE NOT list_contains($2::VARCHAR[], plan_id)",
        [KEPT_FOR_RUNS, list(going)],
    )
    return [edit for trace in unused["trace"] for edit in dropping(store, trace)]

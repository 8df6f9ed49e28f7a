"""Deletions and changes to traces, under ids that are the same in every store.

A deletion is a row in `parts.deletions`, which a sync applies wherever it goes. A change is an append or a
replacement. Stores number a trace's versions differently, and a sync may store a version again under a new
batch. A change keeps its id through all that, so it is applied once and can be deleted everywhere.
"""

from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import polars as pl

from tracefit.analysis.store import catalog
from tracefit.analysis.store.manifest import Part
from tracefit.analysis.store.parts import write_part
from tracefit.analysis.store.remote import Edit
from tracefit.analysis.store.rewriting import rewrite
from tracefit.analysis.store.store import Store
from tracefit.replay.core.sql import among, literal

Kind = Literal["run", "plan", "execution", "change", "part", "erasure"]
# A sync may renumber an execution, so it is known by the times at which it was begun or resumed.
EXECUTION_ID = "experiment || '@' || epoch_us(started_at)"


class Deleted(NamedTuple):
    kind: Kind
    id: str


def tables_with(*columns: str) -> list[str]:
    return [table for table, names in catalog.column_names().items() if set(columns) <= set(names)]


def recorded(store: Store) -> dict[Deleted, datetime]:
    """Everything that the store knows to be deleted, and when."""
    rows = store.query("SELECT kind, id, min(deleted_at) FROM parts.deletions GROUP BY ALL").rows()
    return {Deleted(kind, name): at for kind, name, at in rows}


def ids_of(kind: Kind, deleted: Iterable[Deleted]) -> set[str]:
    return {each.id for each in deleted if each.kind == kind}


def as_rows(deleted: Iterable[Deleted], at: datetime | None = None) -> pl.DataFrame:
    at = at or datetime.now(UTC)
    return pl.DataFrame([each._asdict() | {"deleted_at": at} for each in sorted(deleted)])


def delete(
    store: Store, deleted: Collection[Deleted], also: Sequence[Edit] = (), forget: Collection[Part] = ()
) -> None:
    """Record deletions and drop their rows, in one step. The caller holds the lock."""
    with store.scratch() as scratch:
        record = [write_part("deletions", as_rows(deleted), scratch)] if deleted else []
        rewrite(store, [*edits_for(store, deleted), *also], add=record, forget=forget)


def edits_for(store: Store, deleted: Collection[Deleted]) -> list[Edit]:
    """The edits that drop the deleted runs, plans and executions which the store still has."""
    edits: list[Edit] = []
    run_ids = ids_of("run", deleted) & {owner for part in store.parts() for owner in part.owners}
    if execution_ids := ids_of("execution", deleted):
        begun = store.query(f"SELECT experiment, execution, {EXECUTION_ID} FROM parts.experiments").rows()
        for name, number in {(name, number) for name, number, each in begun if each in execution_ids}:
            # A lease is the record of money spent and of a machine to tear down, so it stays.
            tables = ("experiments", "positions", "shapes", "capacities", "comparisons")
            edits += [Edit(table, _execution(name, number)) for table in tables]
            runs = "SELECT run_id FROM parts.run_starts WHERE experiment = ? AND execution = ?"
            run_ids.update(store.query(runs, [name, number])["run_id"])
    if ids := sorted(run_ids):
        compared = store.query(
            "SELECT DISTINCT experiment, execution FROM parts.run_starts "
            "WHERE list_contains(?, run_id) AND execution IS NOT NULL",
            [ids],
        )
        edits += [
            *(Edit(table, among("run_id", ids), owners=ids) for table in tables_with("run_id")),
            Edit("capacities", among("failed_run_id", ids)),
            Edit("positions", f"list_has_any(run_ids, [{', '.join(map(literal, ids))}])"),
            *(Edit("comparisons", _execution(name, number)) for name, number in compared.rows()),
        ]
    if plan_ids := ids_of("plan", deleted):
        plan_ids &= set(store.query("SELECT plan_id FROM parts.plans")["plan_id"])
        edits += [Edit(table, among("plan_id", plan_ids)) for table in tables_with("plan_id") if plan_ids]
    if changes := ids_of("change", deleted):
        changes &= set(store.query("SELECT DISTINCT change FROM parts.trace_sources")["change"])
        edits += [Edit("trace_sources", among("change", changes))] if changes else []
    return edits


def _execution(name: str, number: int) -> str:
    return f"experiment = {literal(name)} AND execution = {number}"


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


def drop_trace(store: Store, trace: str, but: Collection[str] = ()) -> list[Edit]:
    """The edits that drop every version of a trace, except those whose batches are in `but`."""
    spans = (span for part in store.parts("traces", "trace_requests") for span in part.spans)
    batches = sorted({span.owner for span in spans if span.trace == trace} - {*but})
    tables = ("traces", "trace_requests") if batches else ()
    return [Edit(table, among("batch", batches), owners=batches) for table in tables]


def of_trace(table: str, trace: str) -> str:
    """The condition for a table's rows that belong to a trace. An older profile may have a window's name."""
    windows = f" OR starts_with(trace, {literal(f'{trace} [')})" if table == "profiles" else ""
    return f"(trace = {literal(trace)}{windows})"


def drop_unused_traces(store: Store, going: Collection[str] = ()) -> list[Edit]:
    """The edits that drop what was kept of deleted traces, once the runs and plans in `going` are gone."""
    unused = store.query(
        "SELECT trace FROM parts.traces WHERE format = $1 "
        "EXCEPT SELECT trace FROM parts.run_starts WHERE NOT list_contains($2::VARCHAR[], run_id) "
        "EXCEPT SELECT trace FROM parts.plans WHERE NOT list_contains($2::VARCHAR[], plan_id)",
        [KEPT_FOR_RUNS, list(going)],
    )
    return [edit for trace in unused["trace"] for edit in drop_trace(store, trace)]

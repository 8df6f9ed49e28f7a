"""Deletions, kept as facts: each has a row in `parts.deletions`, which a sync applies wherever it goes."""

from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import polars as pl

from tracefit.analysis.store import catalog
from tracefit.analysis.store.catalog import among, literal
from tracefit.analysis.store.manifest import Part
from tracefit.analysis.store.remote import Edit
from tracefit.analysis.store.rewriting import rewrite
from tracefit.analysis.store.store import Store, write_part

Kind = Literal["run", "plan", "execution", "change", "part"]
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
    return edits


def _execution(name: str, number: int) -> str:
    return f"experiment = {literal(name)} AND execution = {number}"

"""Rows that a store and a remote both have, in parts of different names, as they do after a compaction.

Rows are compared in units: a run's or a batch's rows where the manifest counts them, and else single rows.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tracefit.analysis.store import catalog, damage
from tracefit.analysis.store.catalog import among
from tracefit.analysis.store.manifest import Part
from tracefit.analysis.store.remote import Edit
from tracefit.analysis.store.store import Store

_OWNER = dict.fromkeys(catalog.NAMED_BY_RUN, "run_id") | {"traces": "batch", "trace_requests": "batch"}
_RENUMBERED = ("trace", "trace_version", "version")  # these may differ between two copies of one row


def _unit(table: str) -> str:
    """SQL for the unit that a row belongs to."""
    # A deleted execution's leases stay, and then nothing says which number it has elsewhere.
    ignored = ("execution",) if table == "leases" else _RENUMBERED
    columns = ", ".join(f'"{name}"' for name in catalog.column_names()[table] if name not in ignored)
    return _OWNER.get(table) or f"md5(({columns})::VARCHAR)"


@dataclass
class _Side:
    """The parts of one table that only this side has."""

    units: dict[Part, set[str]]
    unreadable: set[Part]

    @classmethod
    def of(cls, store: Store, parts: Sequence[Part], unreadable: Collection[Part]) -> "_Side":
        units = {part: part.owners if part.table in _OWNER else set() for part in parts}
        if to_read := [part for part in parts if part.table not in _OWNER and part not in unreadable]:
            with catalog.new_connection() as db:
                for part in to_read:
                    rows = catalog.rows_of(part.table, [store.generation() / part.name])
                    found = db.execute(f"SELECT {_unit(part.table)} FROM {rows}").fetchall()
                    units[part] = {unit for (unit,) in found}
        return cls(units, {*unreadable})

    def ranks(self) -> dict[str, tuple[int, bool]]:
        """A run only grows, so more rows rank higher. In a tie, dropped token times stay dropped."""
        spans = [span for part in self.units if part not in self.unreadable for span in part.spans]
        rows: Counter[str] = Counter()
        for span in spans:
            rows[span.owner] += span.rows
        timed = {span.owner for span in spans if span.token_times}
        return {unit: (rows[unit], unit not in timed) for units in self.units.values() for unit in units}

    def holding(self, units: set[str]) -> list[Part]:
        return [part for part, own in self.units.items() if own & units]


def _ours_to_keep(ours: _Side, theirs: _Side) -> tuple[set[str], set[str]]:
    """The units that both have, and those of them that are taken from our parts."""
    our_ranks, their_ranks = ours.ranks(), theirs.ranks()
    both = our_ranks.keys() & their_ranks.keys()
    our_parts, their_parts = ours.holding(both), theirs.holding(both)
    covered = all(
        unit in both and our_ranks[unit] >= their_ranks[unit] for p in their_parts for unit in theirs.units[p]
    )
    if covered and len(our_parts) < len(their_parts):  # our compaction stands
        return both, both
    return both, {unit for unit in both if our_ranks[unit] > their_ranks[unit]}


def second_copies(ours: Store, theirs: Store, common: Collection[str]) -> tuple[list[Edit], list[Edit]]:
    """The edits of each side after which no row is in both. `theirs` also has the parts named in `common`."""
    our_edits, their_edits = list[Edit](), list[Edit]()
    our_parts, their_parts = ours.parts(), [part for part in theirs.parts() if part.name not in common]
    our_folder, their_folder = ours.generation(), theirs.generation()
    for table in sorted({part.table for part in our_parts} & {part.table for part in their_parts}):
        here, there = ([part for part in parts if part.table == table] for parts in (our_parts, their_parts))
        absent = [part for part in here if not (our_folder / part.name).exists()]
        our_side = _Side.of(ours, here, absent + damage.lost(ours, here, our_folder, thorough=True))
        their_side = _Side.of(theirs, there, damage.lost(theirs, there, their_folder))
        both, keep = _ours_to_keep(our_side, their_side)
        # A good copy is given up only for one that has been fetched and checked.
        at_hand = {unit for part in here if part not in our_side.unreadable for unit in our_side.units[part]}
        if bad := damage.unavailable(theirs, their_side.holding(at_hand & (both - keep)), their_folder):
            their_side.unreadable.update(bad)
            both, keep = _ours_to_keep(our_side, their_side)
        for edits, units in ((our_edits, sorted(both - keep)), (their_edits, sorted(keep))):
            if units:
                edits.append(
                    Edit(table, among(_unit(table), units), owners=units if table in _OWNER else None)
                )
    return our_edits, their_edits

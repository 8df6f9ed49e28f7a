"""A trace's versions, and where their requests are.

A version keeps the first `shared_requests` of the one before, and has the rest in a batch of its own. So an
append stores only the requests from its earliest new one on. Those move to other positions, and keep their
ids in `stable_id`, so that the requests of an earlier run still join to them.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from tracefit.analysis.store import catalog, damage, diagnostics, manifest
from tracefit.analysis.store.damage import DamageError
from tracefit.analysis.store.manifest import Span
from tracefit.analysis.store.store import Store


@dataclass(frozen=True)
class Version:
    """A row of `parts.traces`."""

    trace: str
    version: int
    batch: int
    shared_requests: int
    digest: str
    format: str
    sources: list[str]
    clock: str
    first_us: int | None
    span_s: float | None
    requests: int  # all of its rows, with the `unserved` ones
    prompt_tokens: int
    output_tokens: int
    hash_block_size: int | None
    skipped: str
    warnings: Sequence[str]
    appended: bool
    unserved: int
    models: str | None  # JSON
    first_new_id: int | None  # of the requests that it added; None where ids are positions

    @classmethod
    def of(cls, row: dict[str, Any]) -> "Version":
        row["warnings"] = diagnostics.from_columns(row)
        row["appended"] = bool(row["appended"] or row["shared_requests"])  # format 1 does not say
        return cls(**{each.name: row[each.name] for each in fields(cls)})

    @property
    def last_us(self) -> int | None:
        return None if self.first_us is None else self.first_us + round((self.span_s or 0) * 1e6)

    @property
    def served(self) -> int:
        return self.requests - self.unserved

    @property
    def own_requests(self) -> int:
        return self.requests - self.shared_requests


class History:
    """The versions of one trace, and the parts that hold them."""

    def __init__(self, store: Store, trace: str, generation: Path | None = None) -> None:
        """The caller holds the lock, or `generation` through `Store.reading`."""
        self.store, self.trace, self.generation = store, trace, generation or store.generation()
        parts = [p for p in manifest.read(self.generation).values() if any(s.trace == trace for s in p.spans)]
        records = [part for part in parts if part.table == "traces"]
        damage.unavailable(store, records, self.generation)
        listed = {owner for part in records for owner in part.owners}
        rows = store.query("FROM parts.traces WHERE trace = ? ORDER BY version, stored_at", [trace])
        self.versions = [Version.of(row) for row in rows.to_dicts() if str(row["batch"]) in listed]
        self.last_number = max((s.version for p in records for s in p.spans if s.trace == trace), default=0)
        self.parts = [part for part in parts if part.table == "trace_requests"]
        self._lost = damage.lost(store, self.parts, self.generation)

    def find(self, number: int | None = None) -> Version | None:
        """A version, by default the latest. It is an error if there was one, and its record is lost."""
        number = self.last_number if number is None else number
        found = [version for version in self.versions if version.version == number]
        if len(found) != 1 and 0 < number <= self.last_number:
            raise DamageError(
                f"The record of {self.trace} version {number} is damaged. Ingest all of the trace's logs "
                f"again with --replace. {damage.ACCEPT}"
            )
        return found[0] if found else None

    @property
    def next_id(self) -> int:
        """A request id above those of every version."""
        firsts = (v.shared_requests if v.first_new_id is None else v.first_new_id for v in self.versions)
        return max(
            (first + v.own_requests for first, v in zip(firsts, self.versions, strict=True)), default=0
        )

    def models(self, version: Version) -> dict[str, int]:
        """The served requests of each logged model, the most first."""
        if version.models is not None:
            return dict(json.loads(version.models))
        rows = f"FROM {self.rows(version)} WHERE model IS NOT NULL AND outcome IS NULL"
        with catalog.new_connection() as db:
            return dict(db.execute(f"SELECT model, count(*) {rows} GROUP BY 1 ORDER BY 2 DESC, 1").fetchall())

    def segments(self, version: Version) -> Iterator[tuple[Version, int]]:
        """The versions whose batches make up this one, latest first, each with the id at which it ends."""
        source: Version | None = version
        until_id = version.requests
        while source and until_id:
            if until_id > source.shared_requests:
                yield source, until_id
                until_id = source.shared_requests
            source = self.find(source.version - 1) if until_id else None

    def broken(self, versions: Sequence[Version], *, thorough: bool = False) -> list[Version]:
        """The versions whose own batch does not have the rows that they state."""
        if thorough:
            self._lost = damage.lost(self.store, self.parts, self.generation, thorough=True)
        self._lost = damage.unavailable(self.store, self._lost, self.generation)
        held: Counter[str] = Counter()
        for part in set(self.parts) - set(self._lost):
            held.update({span.owner: span.rows for span in part.spans})
        return [version for version in versions if held[str(version.batch)] != version.own_requests]

    def require(self, version: Version) -> None:
        """Refuse a version that is not whole."""
        if broken := self.broken([source for source, _ in self.segments(version)][::-1]):
            batches = {str(each.batch) for each in broken}
            parts = [part.name for part in self._lost if part.owners & batches]
            logs = list(dict.fromkeys(source for each in broken for source in each.sources))
            raise DamageError(
                f"{self.trace} version {version.version} is not whole: the requests that version "
                f"{', '.join(str(each.version) for each in broken[:10])} stored are damaged or missing"
                f"{f' ({parts[0]})' if parts else ''}. To repair it, ingest "
                f"{', '.join(logs[:10]) or 'the same requests'}{' and the rest' * (len(logs) > 10)} "
                f"again under this name, with the same options. {damage.ACCEPT}"
            )

    def rows(
        self, version: Version, wanted: Callable[[Span], bool] = lambda span: True, *, whole: bool = True
    ) -> str:
        """A subquery for a version's requests in the `wanted` spans, whose checksums have been checked.

        Without `whole`, it gives what is left of a damaged version.
        """
        until = {str(source.batch): end for source, end in self.segments(version)}
        first_ids = {
            part: min(ids)
            for part in self.parts
            if (ids := [s.first_id for s in part.spans if s.first_id < until.get(s.owner, 0) and wanted(s)])
        }
        parts = sorted(first_ids, key=first_ids.__getitem__)
        self._lost = [*{*self._lost, *damage.unavailable(self.store, parts, self.generation)}]
        if whole:
            self.require(version)
        files = [self.generation / part.name for part in parts if part not in self._lost]
        batches = {span.owner for part in parts for span in part.spans} & until.keys()
        ends = ", ".join(f"({int(batch)}, {until[batch]})" for batch in batches) or "(0, 0)"
        return (
            f"(FROM {catalog.rows_of('trace_requests', files)} SEMI JOIN (VALUES {ends}) "
            "AS ends(id, until_id) ON batch = ends.id AND request_id < until_id)"
        )


def overlapping(first_us: float, last_us: float) -> Callable[[Span], bool]:
    """For `History.rows`: the spans that may have requests between two times."""
    return lambda s: (
        s.first_us is None or s.last_us is None or (s.first_us <= last_us and s.last_us >= first_us)
    )

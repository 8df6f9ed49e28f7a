"""A trace's versions, and where their requests are.

A version keeps the first `shared_requests` of the one before, and has the rest in a batch of its own. So an
append stores only the requests from its earliest new one on. Those move to other positions, and keep their
ids in `stable_id`, so that the requests of an earlier run still join to them.
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tracefit.analysis.store import catalog, damage, diagnostics, manifest
from tracefit.analysis.store.damage import DamageError
from tracefit.analysis.store.manifest import Part, Span
from tracefit.analysis.store.parts import describe, parquet_options, part_name
from tracefit.analysis.store.store import Store
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.progress import tracking
from tracefit.replay.core.text import first_few
from tracefit.replay.traces.diagnostics import RUNNING_TOTALS
from tracefit.replay.traces.reading import DATES
from tracefit.replay.traces.staging import (
    COLUMNS,
    DUPLICATE,
    EARLIER,
    Staging,
    TraceTotals,
    served_models,
    span_key,
)

Period = tuple[int, int]  # in microseconds, up to but not including the second
ALL_TIME: Period = (-(2**62), 2**62)


@dataclass(frozen=True)
class TraceVersion:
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
    replaced_us: Sequence[Period] | None = None  # where an append took the place of the stored requests

    @classmethod
    def of(cls, row: dict[str, Any]) -> "TraceVersion":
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
        self.versions = [TraceVersion.of(row) for row in rows.to_dicts() if str(row["batch"]) in listed]
        self.last_number = max((s.version for p in records for s in p.spans if s.trace == trace), default=0)
        self.parts = [part for part in parts if part.table == "trace_requests"]
        self._lost = damage.lost(store, self.parts, self.generation)

    def find(self, number: int | None = None) -> TraceVersion | None:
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

    def models(self, version: TraceVersion) -> dict[str, int]:
        """The served requests of each logged model, the most first."""
        if version.models is not None:
            return dict(json.loads(version.models))
        with catalog.cursor() as db:
            return served_models(db, self.rows(version))

    def segments(self, version: TraceVersion) -> Iterator[tuple[TraceVersion, int]]:
        """The versions whose batches make up this one, latest first, each with the id at which it ends."""
        source: TraceVersion | None = version
        until_id = version.requests
        while source and until_id:
            if until_id > source.shared_requests:
                yield source, until_id
                until_id = source.shared_requests
            source = self.find(source.version - 1) if until_id else None

    def broken(self, versions: Sequence[TraceVersion], *, thorough: bool = False) -> list[TraceVersion]:
        """The versions whose own batch does not have the rows that they state."""
        if thorough:
            self._lost = damage.lost(self.store, self.parts, self.generation, thorough=True)
        self._lost = damage.unavailable(self.store, self._lost, self.generation)
        held = manifest.rows_by_owner(set(self.parts) - set(self._lost))
        return [version for version in versions if held[str(version.batch)] != version.own_requests]

    def require(self, version: TraceVersion) -> None:
        """Refuse a version that is not whole."""
        if broken := self.broken([source for source, _ in self.segments(version)][::-1]):
            batches = {str(each.batch) for each in broken}
            parts = [part.name for part in self._lost if part.owners & batches]
            logs = list(dict.fromkeys(source for each in broken for source in each.sources))
            raise DamageError(
                f"{self.trace} version {version.version} is not whole: the requests that version "
                f"{', '.join(str(each.version) for each in broken[:10])} stored are damaged or missing"
                f"{f' ({parts[0]})' if parts else ''}. To repair it, ingest "
                f"{first_few(logs, 10) or 'the same requests'} "
                f"again under this name, with the same options. {damage.ACCEPT}"
            )

    def rows(
        self, version: TraceVersion, wanted: Callable[[Span], bool] = lambda span: True, *, whole: bool = True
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
    """A filter for `History.rows`, which keeps the spans that may have requests between two times."""
    return lambda s: (
        s.first_us is None or s.last_us is None or (s.first_us <= last_us and s.last_us >= first_us)
    )


def within(periods: Sequence[Period]) -> str:
    """The SQL condition that a request arrived in one of the periods. One without a time is in ALL_TIME."""
    tests = (f"(coalesce(t_us, 0) >= {first} AND coalesce(t_us, 0) < {last})" for first, last in periods)
    return f"({' OR '.join(tests) or 'false'})"


def touching(periods: Sequence[Period]) -> Callable[[Span], bool]:
    """A filter for `History.rows`, which keeps the spans that may have requests in one of the periods."""
    return lambda span: any(overlapping(*period)(span) for period in periods)


# From staged requests to a version's batch. An append reads only the stored requests near the new ones.

# In a dated trace, a request id that comes again after longer than this is another request.
REPEAT_WINDOW_US = 7 * 86_400 * 10**6
STABLE_ID = "coalesce(stable_id, request_id)"
_WRITERS = 2
_ROW_GROUP, _PART_ROWS = 150_000, 400_000
_COUNTS = ("prompt_tokens", "output_tokens", "cached_tokens", "stable_id")


@dataclass(frozen=True)
class Draft:
    """A version that is not stored yet: its first `shared` requests are its parent's, and `rows` follow."""

    totals: TraceTotals
    shared: int
    rows: Iterable[pa.Table]
    changes: bool = True  # whether it differs from its parent


def stage_earlier(
    history: History, parent: TraceVersion, replaced: Sequence[Period], staging: Staging
) -> None:
    """Stage the stored requests that new ones may repeat: by their time, id, span or session."""
    usable = "(skip IS NULL OR outcome IS NOT NULL)" if "outcome" in staging.columns else "skip IS NULL"
    new = f"FROM staged WHERE {usable} AND file >= 0"
    first_us, last_us = staging.one(f"SELECT min(t_us), max(t_us) {new}")
    reach = REPEAT_WINDOW_US if parent.clock == DATES and first_us is not None else math.inf
    stored = history.rows(parent, overlapping((first_us or 0) - reach, (last_us or 0) + reach))
    logged = "coalesce(t_us - coalesce(jitter_us, 0), 0)"
    own = logged if "jitter_us" in staging.columns else "coalesce(t_us, 0)"
    counts = "prompt_tokens, output_tokens"
    alike = f"hash({logged}, {counts}) IN (SELECT hash({own}, {counts}) {new})"
    if "log_id" in staging.columns:
        near = "true" if reach == math.inf else f"t_us BETWEEN {first_us - reach} AND {last_us + reach}"
        alike += f" OR ({near} AND hash(log_id) IN (SELECT hash(log_id) {new} AND log_id IS NOT NULL))"
    if "node" in staging.columns:  # the spans around the new ones, and the calls in them
        ids = f"SELECT request_id, unnest(coalesce(lineage, [{span_key('log_id')}])) AS id FROM {stored}"
        named = "SELECT unnest([node, parent]) FROM staged WHERE file >= 0"
        staging.require("parent")
        alike += f" OR request_id IN (SELECT request_id FROM ({ids}) WHERE id IN ({named}))"
    if staging.options.counts == "running" or RUNNING_TOTALS.among(parent.warnings):  # what they add up
        sessions = "session" in staging.columns
        alike += f" OR session IN (SELECT session {new}) OR session IS NULL" if sessions else " OR true"
    # Finding the ids first reads only these few columns of all the other rows.
    alike = f"({alike}) AND NOT {within(replaced)}"
    staging.db.execute(f"CREATE OR REPLACE TABLE earlier AS SELECT request_id FROM {stored} WHERE {alike}")
    low, high = staging.one("SELECT min(request_id), max(request_id) FROM earlier")
    if low is not None:
        chosen = f"request_id BETWEEN {low} AND {high} AND request_id IN (FROM earlier)"
        staging.add_rows(f"FROM {stored} WHERE {chosen} ORDER BY request_id")


def stage_replaced(
    history: History,
    parent: TraceVersion,
    replaced: Sequence[Period],
    oldest_us: int | None,
    staging: Staging,
) -> Sequence[Period]:
    """Stage the stored requests of these periods as leaving. Those that came again unchanged keep their ids.

    Rows leave by their time, counts and id, so all the rows that share those stay or leave together.
    Rows from before a table's `oldest_us` have passed its own retention, and stay. The result is the periods
    without that time.
    """
    staging.run(f"DELETE FROM staged WHERE file = {EARLIER} AND skip IS NULL")
    staging.add_rows(f"FROM {history.rows(parent, touching(replaced))} WHERE {within(replaced)}")
    content = [name for name in COLUMNS if name in staging.columns and name != "lineage"]
    staging.run(f"""
        UPDATE staged SET skip = '{DUPLICATE}' WHERE file = {EARLIER};
        DELETE FROM staged WHERE rowid IN (
            SELECT position FROM (
                SELECT rowid AS position, file, {staging.selected(content)} FROM staged
                WHERE (skip IS NULL OR file = {EARLIER}) AND {within(replaced)})
            QUALIFY sum(if(file < 0, -1, 1) * hash({", ".join(content)})::HUGEINT)
                OVER (PARTITION BY {", ".join(_identity(staging))}) = 0)""")
    if oldest_us is None:
        return replaced
    # Retention takes only the oldest rows. A piece that has lost later ones too was changed by hand.
    at_the_edge = [(first, last) for first, last in replaced if first < oldest_us < last]
    later = f"file = {EARLIER} AND t_us >= {oldest_us} AND {within(at_the_edge)}"
    if staging.one(f"SELECT count(*) FROM staged WHERE {later}")[0]:
        oldest_us = min(at_the_edge)[0]
    staging.run(f"DELETE FROM staged WHERE file = {EARLIER} AND t_us < {oldest_us}")
    return [(max(first, oldest_us), last) for first, last in replaced if last > oldest_us]


def _identity(staging: Staging) -> list[str]:
    return ["t_us", "prompt_tokens", "output_tokens", *{"log_id"} & {*staging.columns}]


def draft_version(history: History, parent: TraceVersion | None, staging: Staging, scratch: Path) -> Draft:
    """The staged requests, added to `parent`. A stored one that now has a reason to be skipped leaves."""
    if parent is None:
        return Draft(staging.totals(), 0, staging.requests())
    db, identity = staging.db, _identity(staging)
    db.execute(f"DELETE FROM staged WHERE file = {EARLIER} AND skip IS NULL")
    new = staging.totals()
    db.execute(
        f"CREATE OR REPLACE TABLE gone AS SELECT {', '.join(identity)} FROM staged WHERE file = {EARLIER}"
    )
    leaving, earliest_gone, latest_gone = staging.one("SELECT count(*), min(t_us), max(t_us) FROM gone")
    db.execute(f"UPDATE staged SET skip = NULL WHERE file = {EARLIER}")
    both = staging.totals() if leaving else new
    db.execute(f"DELETE FROM staged WHERE file = {EARLIER}")

    def total(name: str) -> int:
        """The parent's, plus the new requests', less those that leave: `both` has the last two."""
        return int(getattr(parent, name) + 2 * (getattr(new, name) or 0) - (getattr(both, name) or 0))

    # The stored requests that come after a new one get other ids, so they are stored again.
    if new.earliest_us is not None or earliest_gone is not None:
        from_us = min(
            math.inf if new.earliest_us is None else new.earliest_us + 1,
            earliest_gone if leaving else math.inf,
        )
        tail = f"FROM {history.rows(parent, overlapping(from_us, math.inf))} WHERE t_us >= {from_us}"
    else:
        tail = f"FROM {history.rows(parent, lambda span: bool(leaving))}"
    count = staging.one(f"SELECT count(*) {tail}")[0]
    same = " AND ".join(f"stored.{name} IS NOT DISTINCT FROM gone.{name}" for name in identity)
    kept = (
        f"SELECT {', '.join(COLUMNS)}, {STABLE_ID} AS stable_id, request_id "
        f"FROM ({tail}) AS stored ANTI JOIN gone ON {same}"
    )
    times = [parent.first_us, parent.last_us]
    if earliest_gone is not None and (earliest_gone <= (times[0] or 0) or latest_gone >= (times[1] or 0)):
        left = f"FROM {history.rows(parent)} AS stored ANTI JOIN gone ON {same} WHERE outcome IS NULL"
        times = [*staging.one(f"SELECT min(t_us), max(t_us) {left}")]
    if new.first_us is not None:
        times += [new.first_us, new.first_us + round((new.span_s or 0) * 1e6)]
    known = [time for time in times if time is not None]
    digest = int(parent.digest.partition("/")[0], 16) + 2 * int(new.digest, 16) - int(both.digest, 16)
    models = (
        Counter(history.models(parent)) + Counter(new.models) - (Counter(both.models) - Counter(new.models))
    )
    totals = new._replace(
        unserved=total("unserved"),
        models=dict(models.most_common()),
        requests=total("requests"),
        prompt_tokens=total("prompt_tokens"),
        output_tokens=total("output_tokens"),
        first_us=min(known, default=None),
        span_s=(max(known) - min(known)) / 1e6 if known else None,
        digest=f"{digest % 2**64:016x}",
    )
    if leaving and not totals.served:
        raise InputError(f"That would leave {parent.trace} with no request. Delete the trace instead.")
    rows = _merged(staging, kept, parent.requests, scratch) if count else staging.requests()
    return Draft(totals, parent.requests - count, rows, changes=bool(new.requests or leaving))


def _merged(staging: Staging, stored: str, first_id: int, scratch: Path) -> Iterator[pa.Table]:
    """Stored and new requests in arrival order, the stored ones first in a tie."""
    queries = [stored]
    for rows in staging.requests():
        file = scratch / f"new-{first_id}"
        pq.write_table(rows.append_column("request_id", pa.array(np.arange(len(rows)) + first_id)), file)
        queries.append(f"FROM {catalog.file_rows(file)}")
        first_id += len(rows) or 1
    union = " UNION ALL BY NAME ".join(f"({query})" for query in queries)
    yield from slices(
        staging.db.sql(f"SELECT * EXCLUDE (request_id) FROM ({union}) ORDER BY t_us, request_id")
    )


def slices(relation: Any) -> Iterator[pa.Table]:
    """A DuckDB relation, a part's worth at a time."""
    return (pa.table(batch) for batch in relation.to_arrow_reader(_PART_ROWS))


def write_version(
    store: Store, version: TraceVersion, rows: Iterable[pa.Table], scratch: Path, added: int
) -> None:
    """Store the requests and then the version's record. No view shows them without the record."""
    for file, part in write_batch(rows, version, scratch, added):
        store.commit(file, part)
    record = vars(version) | diagnostics.as_columns(version.warnings)
    store.append_row("traces", record | {"stored_at": datetime.now(UTC)})


def write_rows(store: Store, version: TraceVersion, rows: str) -> None:
    """Store a version whose own requests are those of the query `rows`. A null `stable_id` gets a new id."""
    with store.scratch() as scratch, catalog.new_connection(scratch) as db:
        own = slices(db.sql(f"SELECT {', '.join(COLUMNS)}, stable_id FROM ({rows}) ORDER BY request_id"))
        write_version(store, version, own, scratch, version.served)


def write_batch(
    own: Iterable[pa.Table], record: TraceVersion, folder: Path, added: int = 0
) -> list[tuple[Path, Part]]:
    """Number a version's own requests and write them as parts, two at a time and in bounded memory.

    `added` of them are new and served.
    """
    trace, version, batch = record.trace, record.version, record.batch
    keys = {"trace": trace, "version": version, "batch": batch}
    schema, next_id = catalog.table_schema("trace_requests"), record.shared_requests
    parts: list[Future[tuple[Path, Part]]] = []
    with ThreadPoolExecutor(_WRITERS) as pool, tracking("Storing", record.requests) as task:
        for rows in _with_ids(own, record.shared_requests, record.first_new_id, added):
            first_us, last_us = rows["t_us"][0].as_py(), rows["t_us"][-1].as_py()
            span = Span(
                str(batch), len(rows), trace, version, next_id, next_id + len(rows) - 1, first_us, last_us
            )
            numbered = rows.append_column("request_id", pa.array(np.arange(next_id, next_id + len(rows))))
            task.done = next_id = next_id + len(rows)
            if len(parts) >= _WRITERS:
                parts[-_WRITERS].result()
            parts.append(pool.submit(_write, numbered, keys, schema, span, folder / f"{batch}-{next_id}"))
    if next_id != record.requests:
        raise RuntimeError(f"{trace} would have {next_id} requests and state {record.requests}.")
    return [part.result() for part in parts]


def _with_ids(
    own: Iterable[pa.Table], position: int, first_new_id: int | None, added: int
) -> Iterator[pa.Table]:
    """The rows with `stable_id`, unless it equals their position. New served requests are numbered first."""
    next_ids = [first_new_id or 0, (first_new_id or 0) + added]
    for rows in filter(len, own):
        ids = np.full(len(rows), -1)
        if "stable_id" in rows.column_names:
            ids, rows = rows["stable_id"].fill_null(-1).to_numpy().copy(), rows.drop_columns("stable_id")
        unserved = rows["outcome"].is_valid().to_numpy() if "outcome" in rows.column_names else False
        for kind in (0, 1):
            new = np.flatnonzero((ids < 0) & (unserved == kind))
            ids[new] = next_ids[kind] + np.arange(len(new))
            next_ids[kind] += len(new)
        positional = first_new_id is None or np.array_equal(ids, position + np.arange(len(rows)))
        position += len(rows)
        yield rows if positional else rows.append_column("stable_id", pa.array(ids))


def _write(
    rows: pa.Table, keys: dict[str, Any], schema: pa.Schema, span: Span, path: Path
) -> tuple[Path, Part]:
    """Write one part with Arrow, which unlike DuckDB writes a log's empty columns almost for free."""
    options = parquet_options(schema)
    options["compression"] = "snappy"
    options["use_dictionary"] = [*keys, "tenant", "model", "session", "outcome"]
    options["column_encoding"] |= dict.fromkeys(_COUNTS, "DELTA_BINARY_PACKED")
    columns = {
        each.name: rows[each.name].cast(each.type)
        if each.name in rows.column_names
        else _constant(keys.get(each.name), each.type, len(rows))
        for each in schema
    }
    pq.write_table(pa.table(columns), path, row_group_size=_ROW_GROUP, **options)
    return path, describe(path, part_name("trace_requests"), [span])


def _constant(value: Any, kind: pa.DataType, length: int) -> pa.Array:
    if isinstance(value, str):  # the writer would otherwise hash every copy
        return pa.DictionaryArray.from_arrays(np.zeros(length, np.int8), pa.array([value], kind))
    return pa.nulls(length, kind) if value is None else pa.repeat(pa.scalar(value, kind), length)

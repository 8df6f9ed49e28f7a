"""Making one history of a trace out of two, and one series of an experiment's executions.

Runs, plans and leases have ids of their own. Only versions, executions and request ids are counted, so only
they can clash: the remote's keep their numbers, and this store's come after them. When a request gets a new
id that way, so do its rows in this store's runs.
"""

import logging
import secrets
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tracefit.analysis.store import catalog
from tracefit.analysis.store.deletions import (
    EXECUTION_ID,
    KEPT_FOR_RUNS,
    Changes,
    deleted_name,
    of_trace,
    tables_with,
)
from tracefit.analysis.store.remote import Edit
from tracefit.analysis.store.rewriting import update_edit
from tracefit.analysis.store.store import Store, unique_name
from tracefit.analysis.store.traces import append_again
from tracefit.analysis.store.versions import STABLE_ID, History, TraceVersion, touching, within, write_rows
from tracefit.replay.core.sql import among, literal
from tracefit.replay.traces.staging import COLUMNS

log = logging.getLogger(__name__)

# The ids that the requests of a copied version get. Those that the latest version lacks get new ones.
_Ids = Literal["new", "their own", "the latest version's"]
_EXECUTIONS = f"""
SELECT experiment, execution, list(DISTINCT id) FROM (
    SELECT experiment, execution, {EXECUTION_ID} AS id FROM parts.experiments
    UNION ALL SELECT experiment, execution, lease FROM parts.leases WHERE execution IS NOT NULL
) GROUP BY experiment, execution ORDER BY experiment, execution
"""


def renumbered_executions(ours: Store, theirs: Store) -> list[Edit]:
    """The edits that give our executions the numbers that they have, or will have, among theirs."""
    there = theirs.query(_EXECUTIONS).rows()
    known = {each: number for _, number, ids in there for each in ids}
    last = {name: number for name, number, _ in there}
    cases: dict[str, str] = {}
    for name, old, ids in ours.query(_EXECUTIONS).rows():
        if not (new := next((known[each] for each in ids if each in known), None)):
            new = last[name] = max(old, last.get(name, 0) + 1)
        if new != old:
            log.info("Another store has run %s too, so this one's execution %s is now %s.", name, old, new)
            cases[name] = f"{cases.get(name, '')} WHEN {old} THEN {new}"
    return [
        update_edit(
            table, f"experiment = {literal(name)}", {"execution": f"CASE execution {each} ELSE execution END"}
        )
        for name, each in cases.items()
        for table in tables_with("experiment", "execution")
    ]


@dataclass(frozen=True)
class Rebase:
    """Carries the changes of histories that were given up into `draft`, which has the one that was kept."""

    draft: Store
    changes: Changes
    deleted: Collection[str]  # the ids of changes

    def _split(self, history: History) -> tuple[list[TraceVersion], TraceVersion | None, list[TraceVersion]]:
        """The replaced changes, the last replacement and the appends since, without deleted ones."""
        made = [version for version in history.versions if self.changes.of(version.batch)]
        last = max((i for i, version in enumerate(made) if not version.appended), default=-1)
        older, base, appends = (
            [version for version in some if self.changes.of(version.batch) not in self.deleted]
            for some in (made[: max(last, 0)], made[max(last, 0) : last + 1], made[last + 1 :])
        )
        return older, next(iter(base), None), appends

    def _seen(self, history: History) -> set[str]:
        return self.changes.seen_in([str(version.batch) for version in history.versions])

    def _missing(self, source: History, target: History) -> list[TraceVersion]:
        """The versions of `source` whose changes `target` needs."""
        (older, base, appends), (their_older, their_base, their_appends) = map(self._split, (source, target))
        change, known = self.changes.of, self._seen(target)
        ours, theirs = (version and change(version.batch) for version in (base, their_base))
        # Two stores that each began with the same log have not replaced each other's trace.
        same_log = base and their_base and base.digest == their_base.digest and not (older or their_older)
        if ours == theirs or same_log:
            current = {change(version.batch) for version in their_appends}
            return [version for version in appends if change(version.batch) not in current]
        # Two remotes may have had two replacements in either order. Then their ids decide, alike everywhere.
        if base and (
            not theirs or ours not in known or (theirs in self._seen(source) and str(ours) > theirs)
        ):
            return [*(version for version in older if change(version.batch) not in known), base, *appends]
        return [version for version in appends if change(version.batch) not in known]

    def replay(self, source: History) -> None:
        """Store the changes of `source` after those that the draft has."""
        trace = source.trace
        for version in self._missing(source, History(self.draft, trace)):
            head = History(self.draft, trace).find()
            if version.appended:
                append_again(self.draft, version, _added(source, version))
            elif not head or head.digest != version.digest:
                _copy(source, version, self.draft, "new", version)
            if (stored := History(self.draft, trace).find()) and stored != head:
                self.changes.add(self.draft, stored.batch, self.changes.of(version.batch))
                log.info(
                    "This store's and the remote's changes to %s make version %s.", trace, stored.version
                )
        target = History(self.draft, trace)
        for change in sorted(self._seen(source) - self._seen(target) - {*self.deleted}):
            for head in target.versions[-1:]:
                self.changes.add(self.draft, head.batch, change, only_seen=True)

    def repointed(self, users: Store, source: History) -> list[Edit]:
        """The edits by which the rows of `users` that name a version of `source` keep their requests."""
        columns = dict.fromkeys(tables_with("trace", "trace_version"), "trace_version") | {
            "profiles": "version"
        }
        used = {
            table: set(
                users.query(f"SELECT {column} FROM parts.{table} WHERE {of_trace(table, source.trace)}")[
                    column
                ]
            )
            for table, column in columns.items()
        }
        anywhere = set().union(*used.values())
        places = {
            version.version: place
            for version in source.versions
            if version.version in anywhere
            and (place := self._place(source, version, version.version in used["run_starts"] | used["plans"]))
        }
        edits = []
        for table, column in columns.items():
            rows, cases = of_trace(table, source.trace), {}
            if not used[table] - {None}:
                continue
            if table in ("run_starts", "plans", "experiments"):
                found = places
                names = "".join(f" WHEN {old} THEN {literal(name)}" for old, (name, _) in found.items())
                cases["trace"] = f"CASE {column} WHEN 0 THEN trace{names} ELSE trace END"
            else:  # profiles and cache curves go with a deleted trace
                found = {old: place for old, place in places.items() if place[0] == source.trace}
                edits.append(Edit(table, f"{rows} AND {column} NOT IN ({', '.join(map(str, [0, *found]))})"))
            numbers = "".join(f" WHEN {old} THEN {new}" for old, (_, new) in found.items())
            cases[column] = f"CASE {column} WHEN 0 THEN 0{numbers} END"
            if any(found.get(old) != (source.trace, old) for old in used[table] - {None}):
                edits.append(update_edit(table, rows, cases))
        return edits

    def _place(self, source: History, version: TraceVersion, needed: bool) -> tuple[str, int] | None:
        """The draft's trace and version with the same requests. Deleted ones are kept only if `needed`."""
        target = History(self.draft, source.trace)
        if number := _same_requests(source, version, target):
            return target.trace, number
        earlier = (each for each in source.versions if each.version <= version.version)
        if version.format != KEPT_FOR_RUNS:
            head = target.find()
            if head and not any(self.changes.of(each.batch) in self.deleted for each in earlier):
                copy = self._copy_for_users(source, version, "the latest version's", version)
                # The latest version still has every request.
                self._copy_for_users(History(self.draft, target.trace), head, "their own", head)
                return copy.trace, copy.version
            target = History(self.draft, deleted_name(source.trace, version.digest))
        if not needed:
            return None
        if not (number := _same_requests(source, version, target)):
            kept = replace(version, trace=target.trace, format=KEPT_FOR_RUNS, appended=False)
            number = self._copy_for_users(source, version, "their own", kept).version
            log.warning(
                "The trace %s was deleted in another store, but a run or a plan uses its version %s. That "
                "version is kept as %r until they are deleted too.",
                *(source.trace, version.version, target.trace),
            )
        return target.trace, number

    def _copy_for_users(
        self, source: History, version: TraceVersion, ids: _Ids, record: TraceVersion
    ) -> TraceVersion:
        copy = _copy(source, version, self.draft, ids, record)
        self.changes.add(self.draft, copy.batch, None)
        return copy


def _same_requests(source: History, version: TraceVersion, target: History) -> int | None:
    """The number of a version of `target` that has the same requests in the same order."""
    alike = [each for each in target.versions if each.digest == version.digest]
    if same := [each for each in alike if each.batch == version.batch]:
        return same[0].version

    def checksum(history: History, of: TraceVersion) -> object:
        with catalog.cursor() as db:
            row = f"(request_id, {', '.join(COLUMNS)})::VARCHAR"
            return db.execute(f"SELECT sum(hash({row})) FROM {history.rows(of)}").fetchall()

    wanted = checksum(source, version) if alike else None
    return next((each.version for each in alike if checksum(target, each) == wanted), None)


def _from(history: History, version: TraceVersion, first_id: int) -> str:
    return (
        f"FROM {history.rows(version, lambda span: span.last_id >= first_id)} WHERE request_id >= {first_id}"
    )


def _added(history: History, version: TraceVersion) -> str:
    """A query for the requests of a version that the one before did not have, or that it replaced."""
    added = _new_in(history, version)
    if not (replaced := version.replaced_us):
        return added
    columns, again = ", ".join(COLUMNS), history.rows(version, touching(replaced))
    return (
        f"FROM (SELECT {columns} FROM ({added}) WHERE NOT {within(replaced)} "
        f"UNION ALL SELECT {columns} FROM {again} WHERE {within(replaced)}) ORDER BY t_us"
    )


def _new_in(history: History, version: TraceVersion) -> str:
    rows, parent = _from(history, version, version.shared_requests), history.find(version.version - 1)
    if not parent or parent.requests == version.shared_requests:
        return f"{rows} ORDER BY request_id"
    columns, earlier = ", ".join(COLUMNS), _from(history, parent, version.shared_requests)
    return f"FROM (SELECT {columns} {rows} EXCEPT ALL SELECT {columns} {earlier}) ORDER BY t_us"


def _copy(
    source: History, version: TraceVersion, draft: Store, ids: _Ids, record: TraceVersion
) -> TraceVersion:
    """Make the same requests the latest version of a trace in the draft, which `record` describes."""
    target, shared = History(draft, record.trace), 0
    if (head := target.find()) and record.appended:
        ours, theirs = (
            [*history.segments(each)][::-1] for history, each in ((source, version), (target, head))
        )
        for (a, a_until), (b, b_until) in zip(ours, theirs, strict=False):
            if a.batch != b.batch or a.shared_requests != shared:
                break
            shared = min(a_until, b_until)
    rows, first_id = f"({_from(source, version, shared)})", target.next_id
    if ids == "new":
        value = "NULL::BIGINT"
    elif ids == "their own" or not head:
        value, first_id = STABLE_ID, max(first_id, source.next_id)
    else:  # the whole version is matched, so that equal requests pair up as they do for its runs
        rows = f"({with_ids_in(target, head, source.rows(version))}) WHERE request_id >= {shared}"
        value = f"coalesce(new_id, {first_id - shared} + request_id)"
    copy = replace(record, version=target.last_number + 1, batch=secrets.randbits(63), shared_requests=shared)
    copy = replace(copy, first_new_id=first_id)
    write_rows(draft, copy, f"SELECT * REPLACE ({value} AS stable_id) FROM {rows}")
    return copy


# Renumbering the requests of this store's runs

Place = tuple[str, int | None]  # a run's trace and version


def places_of_runs(*stores: Store) -> dict[str, Place]:
    query = "SELECT run_id, trace, trace_version FROM parts.run_starts"
    return {
        run_id: (trace, number) for store in stores for run_id, trace, number in store.query(query).rows()
    }


def with_ids_in(target: History, of: TraceVersion, rows: str) -> str:
    """A query for `rows`, with the id that the version `of` has for each as `new_id`, if it has one.

    Equal requests are paired in their order.
    """

    def keyed(source: str) -> str:
        content = f"hash(({', '.join(COLUMNS)})::VARCHAR)"
        tie = f"row_number() OVER (PARTITION BY {content} ORDER BY request_id)"
        return f"(SELECT *, {content} AS content, {tie} AS tie FROM {source})"

    known = f"(SELECT content, tie, {STABLE_ID} AS new_id FROM {keyed(target.rows(of))})"
    return f"SELECT * EXCLUDE (content, tie) FROM {keyed(rows)} LEFT JOIN {known} USING (content, tie)"


def renumbered_requests(
    side: Store,
    before: Mapping[str, Place],
    histories: Mapping[str, History],
    after: Mapping[str, Place],
    draft: Store,
    given_up: Collection[str],
    scratch: Path,
) -> list[Edit]:
    """The edits that give the rows of `side`'s runs the ids that their requests have in `draft`.

    `before` places each run in `histories`, of which those in `given_up` are not the draft's. A run with
    growth names no version, and goes by the latest. An id that the draft has no request for becomes negative.
    """
    tables, moves, edits = tables_with("run_id", "request_id"), defaultdict(list), []
    held = {owner for part in side.parts("run_starts", *tables) for owner in part.owners}
    for run_id in sorted(held & before.keys()):
        (trace, number), new = before[run_id], after.get(run_id)
        if new and trace in histories and (trace in given_up or (number and new != (trace, number))):
            moves[trace, number, *new].append(run_id)
    for (trace, number, new_trace, new_number), run_ids in moves.items():
        source, target = histories[trace], History(draft, new_trace)
        old, kept = source.find(number), target.find(new_number)
        if old and kept and old.batch == kept.batch:
            continue
        pairs = "SELECT 0 AS old_id, 0 AS new_id WHERE false"
        if old and kept:
            pairs = (
                f"SELECT {STABLE_ID} AS old_id, new_id FROM ({with_ids_in(target, kept, source.rows(old))})"
            )
        with catalog.new_connection(scratch) as db:
            db.sql(pairs).to_parquet(str(file := scratch / f"{unique_name()}.parquet"))
            ids = catalog.file_rows(file)
            changed = db.sql(f"SELECT 1 FROM {ids} WHERE old_id IS DISTINCT FROM new_id LIMIT 1").fetchall()
        if changed or not number:
            found = f"(SELECT new_id FROM {ids} WHERE old_id = request_id)"
            value = {"request_id": f"coalesce({found}, if(request_id < 0, request_id, -1 - request_id))"}
            edits += [update_edit(table, among("run_id", run_ids), value, run_ids) for table in tables]
    return edits

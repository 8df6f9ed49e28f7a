"""Keeping a run's requests its own when a sync gives them other ids.

Two stores that append to one trace give the same ids to different requests. The remote's keep theirs. This
store's get new ones when they are appended again, and so must the rows of its runs.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from tracefit.analysis.store import catalog
from tracefit.analysis.store.appending import STABLE_ID
from tracefit.analysis.store.catalog import among
from tracefit.analysis.store.deletions import tables_with
from tracefit.analysis.store.remote import Edit
from tracefit.analysis.store.rewriting import changing
from tracefit.analysis.store.store import Store, unique_name
from tracefit.analysis.store.versions import History, Version
from tracefit.replay.traces.staging import COLUMNS

Place = tuple[str, int | None]  # a run's trace and version


def places_of_runs(*stores: Store) -> dict[str, Place]:
    query = "SELECT run_id, trace, trace_version FROM parts.run_starts"
    return {
        run_id: (trace, number) for store in stores for run_id, trace, number in store.query(query).rows()
    }


def with_ids_in(target: History, of: Version, rows: str) -> str:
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
        with catalog.new_connection() as db:
            db.execute(f"SET temp_directory = {catalog.literal(scratch / 'spill')}")
            db.sql(pairs).to_parquet(str(file := scratch / f"{unique_name()}.parquet"))
            ids = catalog.file_rows(file)
            changed = db.sql(f"SELECT 1 FROM {ids} WHERE old_id IS DISTINCT FROM new_id LIMIT 1").fetchall()
        if changed or not number:
            found = f"(SELECT new_id FROM {ids} WHERE old_id = request_id)"
            value = {"request_id": f"coalesce({found}, if(request_id < 0, request_id, -1 - request_id))"}
            edits += [changing(table, among("run_id", run_ids), value, run_ids) for table in tables]
    return edits

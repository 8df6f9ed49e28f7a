"""Carrying out erasures: in every version of a trace, in runs, in the small tables, and in the store's files.

Each version keeps its batch, and each request that stays keeps its id. The result depends only on the rows
and the erasures, so two stores that carry out the same ones agree, and a sync can merge them as ever.
"""

import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import duckdb
import polars as pl
import pyarrow as pa

from tracefit.analysis.document.model import counted
from tracefit.analysis.store import catalog, damage, diagnostics
from tracefit.analysis.store.deletions import Deleted, as_rows, batches_by_trace
from tracefit.analysis.store.erasures import Erasure, without_names
from tracefit.analysis.store.manifest import Part
from tracefit.analysis.store.parts import write_part
from tracefit.analysis.store.remote import Edit
from tracefit.analysis.store.rewriting import rewrite
from tracefit.analysis.store.store import LARGE_TABLES, Store
from tracefit.analysis.store.versions import STABLE_ID, History, TraceVersion, slices, write_batch
from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.core.sql import among, literal
from tracefit.replay.traces.reading import DATES
from tracefit.replay.traces.staging import COLUMNS, row_hash

_Row = dict[str, Any]
# The columns whose text may name a tenant. In those of paths, a name may be a part of a word.
_SENTENCES = (
    "workload", "warnings", "diagnostics", "message", "remedy", "values", "slo_classes", "class_attainments",
    "answers", "reason", "reasons", "resized_reason", "note", "sizing", "alerts",
)  # fmt: skip
_PATHS = ("sources", "source", "fault", "of_table", "trace_source")


@dataclass
class Erased:
    """What an erasure took."""

    requests: dict[str, int] = field(default_factory=dict)  # from the latest version of each trace
    runs: list[str] = field(default_factory=list)  # that lost rows
    profiles: int = 0
    still_named: list[str] = field(default_factory=list)  # traces and experiments that are named after it
    held_by_readers: bool = False  # an open reader keeps the old files until the next compaction
    changed: bool = True

    def __str__(self) -> str:
        if not self.changed:
            return "The store has no such request, so nothing was erased."
        traces = ", ".join(f"{count:,} of {name}" for name, count in self.requests.items()) or "none"
        lines = [
            f"Erased requests: {traces}, and the same in earlier versions.",
            f"{counted(len(self.runs), 'run')} lost rows. Removed {counted(self.profiles, 'profile')} and "
            "the stored reports.",
            "If the store has a remote, run `tracefit sync`. Exports and backups are yours to replace.",
        ]
        if self.still_named:
            lines.append(
                f"These traces or experiments have the tenant's name: {', '.join(self.still_named)}."
            )
        if self.held_by_readers:
            lines.append("A reader still has the old files open. Run `tracefit compact` once it has gone.")
        return "\n".join(lines)


def erase(
    store: Store, *, tenant: str | None = None, before: datetime | None = None, trace: str | None = None
) -> Erased:
    """Erase a tenant's requests, or those from before a time, or both at once; by default in every trace."""
    if before and before > datetime.now(UTC):
        raise InputError(
            f"{before:%Y-%m-%d %H:%M} has not come yet. Give a past date, or an age such as 90d."
        )
    erasure = Erasure.of(datetime.now(UTC), tenant and normalize("NFC", tenant), before, trace)
    with store.lock():
        if trace is not None and trace not in batches_by_trace(store):
            raise InputError(f"The store has no trace {trace!r}. `tracefit list traces` shows them.")
        if not (erased := carry_out(store, [erasure], store.live, if_any=True)):
            if tenant is not None and not before:
                raise InputError(
                    "Nothing in this store is of that tenant. Check the name against the column `tenant` of "
                    "`trace_spend`, and sync first if other stores have it."
                )
            return Erased(changed=False)
        store.clear_scratch()
        erase_files(store, [erasure])
        names = store.query("SELECT trace FROM parts.traces UNION SELECT experiment FROM parts.experiments")
        erased.still_named = sorted(
            n for (n,) in names.rows() if without_names(n, [erasure], is_path=True) != n
        )
        erased.held_by_readers = bool(store.older_generations())
        return erased


def carry_out(
    store: Store, erasures: Sequence[Erasure], live: Path, *, if_any: bool = False
) -> Erased | None:
    """Rewrite the parts and record the erasures, in one step. With `if_any`, only if that changes a row."""
    erased, versions = Erased(), dict[int, TraceVersion]()
    with store.scratch() as scratch, catalog.new_connection(scratch) as db:
        edits, files = list[Edit](), list[tuple[Path, Part]]()
        for trace in batches_by_trace(store):
            if own := [each for each in erasures if each.covers(trace)]:
                history = History(store, trace)
                for old, new, parts in _versions_without(history, own, db, scratch):
                    versions[new.batch] = new
                    files += parts
                    if old.version == history.last_number:
                        erased.requests[trace] = old.requests - new.requests
        if batches := [*map(str, [*versions, *damage.orphans(store)])]:
            edits.append(Edit("trace_requests", among("batch", batches), owners=batches))
        run_edits, weights = _runs_without(store, erasures, db, scratch)
        erased.runs, changed = sorted(weights), {(each.trace, each.version) for each in versions.values()}
        _refuse_running(store, live, {trace for trace, _ in changed})

        def edited(table: str, row: _Row) -> _Row | None:
            if table == "profiles" and _holds_erased(row, changed, erasures):
                erased.profiles += 1
                return None
            if any(each.takes_the_name and each.is_of(row.get("tenant")) for each in erasures):
                return None
            if table == "traces" and (version := versions.get(row["batch"])):
                row = row | vars(version) | diagnostics.as_columns(version.warnings)
            if table == "run_ends" and row["prompt_weight"] is None:
                row = row | {"prompt_weight": weights.get(row["run_id"])}
            texts = (name for name in (*_SENTENCES, *_PATHS) if name in row)
            return row | {name: _unnamed(row[name], name, erasures, name in _PATHS) for name in texts}

        tables = {"traces", "profiles", "run_ends"}
        if any(each.takes_the_name for each in erasures):
            tables = set(catalog.table_names()) - {*LARGE_TABLES}
        replaced = _edit_small_parts(store, tables, edited, db, scratch, files)
        if if_any and not (versions or run_edits or replaced):
            return None
        records = [as_rows([Deleted("erasure", each.id)], each.made_at) for each in erasures]
        files.append(write_part("deletions", pl.concat(records), scratch))
        if weights:
            told = diagnostics.as_rows((run_id, diagnostics.RUN_ROWS_ERASED()) for run_id in erased.runs)
            files.append(write_part("diagnostics", told, scratch))
        rewrite(store, [*edits, *run_edits], forget=replaced, add=files)
    return erased


def erase_files(store: Store, erasures: Sequence[Erasure]) -> None:
    """Remove the reports, which can be written again, and damaged files; and unname what plans wrote."""
    for folder in ("reports", "damaged"):
        shutil.rmtree(store.root / folder, ignore_errors=True)
    for file in store.root.glob("plans/**/*.toml"):
        if (unnamed := without_names(text := file.read_text(encoding="utf-8"), erasures)) != text:
            file.write_text(unnamed, encoding="utf-8")


def _refuse_running(store: Store, live: Path, traces: set[str]) -> None:
    for run_id, trace in store.query("SELECT run_id, trace FROM parts.run_starts").rows():
        if trace in traces and (live / run_id).is_dir():
            raise RunError(
                f"Run {run_id} is replaying requests that are to be erased. Nothing was changed: try again "
                "when it has ended."
            )


def _readable(store: Store, table: str, parts: Sequence[Part]) -> str:
    """A subquery for the rows of these parts. An erasure must not pass over one that could come back."""
    damage.refuse(store, damage.unavailable(store, parts, store.generation()), "Nothing was erased.")
    return catalog.rows_of(table, (store.generation() / part.name for part in parts))


def _tenants(db: duckdb.DuckDBPyConnection, rows: str, erasures: Sequence[Erasure]) -> list[str]:
    if not any(each.tenant_digest for each in erasures):
        return []
    return [name for (name,) in db.execute(f"SELECT DISTINCT tenant FROM {rows}").fetchall()]


# Traces


class _Cell(NamedTuple):
    """Rows of one batch that every version has either all or none of."""

    batch: int
    first_position: int
    goes: bool
    served: bool
    model: str | None
    rows: int
    prompt_tokens: int | None
    output_tokens: int | None
    first_us: int | None
    last_us: int | None
    digest: int


def _versions_without(
    history: History, erasures: Sequence[Erasure], db: duckdb.DuckDBPyConnection, scratch: Path
) -> Iterator[tuple[TraceVersion, TraceVersion, list[tuple[Path, Part]]]]:
    """Each version that changes: as it was, as it becomes, and the new parts of its batch."""
    spans = (span for part in history.parts for span in part.spans if span.trace == history.trace)
    first_us = min((span.first_us for span in spans if span.first_us is not None), default=None)
    if all(not e.tenant_digest and (first_us is None or first_us >= (e.before_us or 0)) for e in erasures):
        return
    rows = _readable(history.store, "trace_requests", history.parts)
    rows = f"(FROM {rows} WHERE trace = {literal(history.trace)})"
    tenants, dated = _tenants(db, rows, erasures), [v.batch for v in history.versions if v.clock == DATES]
    goes = " OR ".join(
        f"if({among('batch', dated)}, {e.condition(tenants, dated=True)}, "
        f"{e.condition(tenants, dated=False)})"
        for e in erasures
    )
    cuts = ", ".join(f"({each})" for each in {0, *(v.shared_requests for v in history.versions)})
    found = db.execute(
        f"SELECT batch, cut, {goes}, outcome IS NULL, model, count(*), sum(prompt_tokens), "
        f"sum(output_tokens), min(t_us), max(t_us), sum({row_hash(COLUMNS, STABLE_ID)}) "
        f"FROM {rows} AS stored ASOF JOIN (VALUES {cuts}) AS cuts(cut) ON request_id >= cut GROUP BY ALL"
    ).fetchall()
    cells, all_cells = list[_Cell](), [*map(_Cell._make, found)]
    for old in history.versions:
        shared = [cell for cell in cells if cell.first_position < old.shared_requests]
        cells = [*shared, *(cell for cell in all_cells if cell.batch == old.batch)]
        if any(cell.goes for cell in cells):
            new = _restated(old, sum(cell.rows for cell in shared if not cell.goes), cells)
            files = [history.generation / p.name for p in history.parts if str(old.batch) in p.owners]
            staying = db.sql(
                f"SELECT {', '.join(COLUMNS)}, {STABLE_ID} AS stable_id "
                f"FROM {catalog.rows_of('trace_requests', files)} "
                f"WHERE batch = {old.batch} AND NOT ({goes}) ORDER BY request_id"
            )
            yield old, new, write_batch(slices(staying), new, scratch)


def _restated(old: TraceVersion, shared: int, cells: Sequence[_Cell]) -> TraceVersion:
    staying = [cell for cell in cells if not cell.goes]
    served, models = [cell for cell in staying if cell.served], Counter[str]()
    for cell in served:
        models.update({cell.model: cell.rows} if cell.model else {})
    times = [time for cell in served for time in (cell.first_us, cell.last_us) if time is not None]
    requests, lost = sum(cell.rows for cell in staying), old.requests - sum(cell.rows for cell in cells)
    first_id = old.shared_requests if old.first_new_id is None else old.first_new_id
    return replace(
        old,
        shared_requests=shared,
        digest=f"{sum(cell.digest for cell in staying) % 2**64:016x}/{old.digest.partition('/')[2]}",
        first_us=min(times, default=None),
        span_s=(max(times) - min(times)) / 1e6 if times else None,
        requests=requests,
        prompt_tokens=sum(cell.prompt_tokens or 0 for cell in served),
        output_tokens=sum(cell.output_tokens or 0 for cell in served),
        unserved=requests - sum(cell.rows for cell in served),
        models=json.dumps(dict(sorted(models.items(), key=lambda pair: (-pair[1], pair[0])))),
        warnings=[
            *old.warnings,
            *[diagnostics.TRACE_ROWS_LOST(lost=lost, requests=old.requests)][: lost > 0],
        ],
        first_new_id=first_id + old.own_requests - (requests - shared),  # so that no id is given again
    )


def _holds_erased(profile: _Row, changed: set[tuple[str, int]], erasures: Sequence[Erasure]) -> bool:
    """A profile keeps a sample of sessions. An older one may have a window's name after the trace's."""
    trace, first_at = profile["trace"], profile["first_at"]
    return any((name, profile["version"]) in changed for name in (trace, trace.rpartition(" [")[0])) and any(
        each.before_us is None or not first_at or first_at.timestamp() * 1e6 < each.before_us
        for each in erasures
    )


# Runs

_RUNS = """
SELECT run_id, s.trace,
    coalesce(epoch_us(period_start), if(t.clock = 'dates', first_us, NULL), epoch_us(started_at))
FROM parts.run_starts AS s LEFT JOIN parts.traces AS t ON s.trace = t.trace AND trace_version = version
"""
# As in the view cost_by_tenant, whose shares must stay what they were.
_WEIGHT = """
sum(prompt_tokens - 0.9::DOUBLE * least(coalesce(cached_tokens, 0), prompt_tokens)) FILTER (status = 'ok')
"""


def _runs_without(
    store: Store, erasures: Sequence[Erasure], db: duckdb.DuckDBPyConnection, scratch: Path
) -> tuple[list[Edit], dict[str, float | None]]:
    """The edits; and the runs that lose rows, each with the weight of all its prompts if it keeps others."""
    runs, parts = store.query(_RUNS).rows(), store.parts("requests")
    held = {owner for part in parts for owner in part.owners}
    scopes = {
        each: {
            run
            for run, trace, us in runs
            if each.covers(trace) and (not each.before_us or us < each.before_us)
        }
        for each in erasures
    }
    whole = sorted(held & {run for each, scope in scopes.items() if not each.tenant_digest for run in scope})
    tables, weights = ("requests", "phases", "preemptions"), dict[str, float | None].fromkeys(whole)
    edits = [Edit(table, among("run_id", whole), owners=whole) for table in tables if whole]
    if by_tenant := [each for each in erasures if each.tenant_digest]:
        tenants = _tenants(db, rows := _readable(store, "requests", parts), erasures)
        goes = " OR ".join(
            f"({among('run_id', scopes[each])} AND {each.names_in(tenants)})" for each in by_tenant
        )
        losing = f"SELECT run_id, {_WEIGHT} FROM {rows} GROUP BY 1 HAVING bool_or({goes})"
        if found := dict(db.execute(losing).fetchall()):
            db.sql(f"SELECT run_id, request_id FROM {rows} WHERE {goes}").to_parquet(str(scratch / "ids"))
            listed = f"(run_id, request_id) IN (FROM {catalog.file_rows(scratch / 'ids')})"
            edits += [Edit(table, listed) for table in tables]
            weights |= found
    return edits, weights


# The small tables


def _edit_small_parts(
    store: Store,
    tables: set[str],
    edited: Callable[[str, _Row], _Row | None],
    db: duckdb.DuckDBPyConnection,
    scratch: Path,
    files: list[tuple[Path, Part]],
) -> list[Part]:
    """Add to `files` a new part for each one whose rows change, and give those."""
    replaced = []
    for part in store.parts(*tables):
        old = db.sql(f"FROM {_readable(store, part.table, [part])}").pl().to_dicts()
        new = [row for each in old if (row := edited(part.table, each))]
        if repr(new) != repr(old):  # NaN equals nothing
            replaced.append(part)
            rows = pl.DataFrame(pa.Table.from_pylist(new, catalog.table_schema(part.table)))
            files += [write_part(part.table, rows, scratch)] if new else []
    return replaced


def _unnamed(value: Any, key: str, erasures: Sequence[Erasure], is_path: bool) -> Any:
    if isinstance(value, dict):
        return {name: _unnamed(each, name, erasures, is_path) for name, each in value.items()}
    if isinstance(value, list):
        return [_unnamed(each, key, erasures, is_path) for each in value]
    if not isinstance(value, str) or key in ("code", "severity", "kind"):
        return value
    if key in ("values", "sizing"):  # JSON, whose keys stay
        unnamed = _unnamed(parsed := json.loads(value), "", erasures, is_path)
        return value if repr(unnamed) == repr(parsed) else json.dumps(unnamed)
    if key == "tenant" and not any(each.is_of(value) for each in erasures):
        return value
    return without_names(value, erasures, is_path=is_path)

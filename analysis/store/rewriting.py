"""Compacting and deleting, while readers are open.

A reader lists a folder and then opens its files, so nothing in a folder that may be read is ever removed
or merged. Instead the parts are linked or rewritten into a new generation, and the views are replaced.
The old generation keeps getting new parts, and is removed once its last reader has gone.
"""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

from tracefit.analysis.store import catalog
from tracefit.analysis.store.opening import publish, set_aside_damaged
from tracefit.analysis.store.store import (
    SCHEMA_PARTS,
    Store,
    in_use,
    link_or_copy,
    parquet_options,
    unique_name,
)
from tracefit.replay.errors import InputError

_SMALL_BYTES = 4 << 20
_MERGED_BYTES = 16 << 20
_ROWS_A_GROUP = {"requests": 4096}  # small enough that a query for one run skips the others' tokens
_OPENING_S = 0.5  # between a reader's opening the views file and its locking it
# DuckDB holds a POSIX lock on an open file. Those belong to a process, so another one has to look.
_IS_LOCKED = (
    "import fcntl, sys\nfor name in sys.argv[1:]: fcntl.lockf(open(name, 'r+b'), fcntl.LOCK_EX | "
    "fcntl.LOCK_NB)"
)
_TRACE_TABLES = ("traces", "trace_requests", "profiles")


def compact(store: Store) -> tuple[int, int]:
    """Merge small parts, and return the number of parts before and after."""
    set_aside_damaged(store, thorough=True)
    with store.lock():
        before = _count(store)
        _rewrite(store, {}, merge=True)
        return before, _count(store)


def delete_runs(store: Store, run_ids: Sequence[str], also: Mapping[str, pl.Expr] | None = None) -> None:
    """Delete runs. Their positions count as not done, and their experiments' comparisons go with them."""
    ids = pl.Series(run_ids, dtype=pl.String).implode()
    with store.lock():
        runs = store.query("SELECT run_id, experiment, execution, status FROM runs").filter(
            pl.col("run_id").is_in(ids)
        )
        if unknown := set(run_ids) - set(runs["run_id"]):
            raise InputError(f"The store has no run {min(unknown)}. `tracefit list runs` shows them.")
        if running := runs.filter(status="running")["run_id"].to_list():
            raise InputError(f"Run {running[0]} is still running. Stop it first.")
        drop = _where_column("run_id", pl.col("run_id").is_in(ids))
        drop["capacities"] |= pl.col("failed_run_id").is_in(ids)
        drop["positions"] = pl.col("run_ids").list.eval(pl.element().is_in(ids)).list.any()
        executions = runs.drop_nulls("experiment").select("experiment", "execution").unique().iter_rows()
        drop["comparisons"] = pl.any_horizontal(
            False,
            *(
                (pl.col("experiment") == name) & (pl.col("execution") == number)
                for name, number in executions
            ),
        )
        _rewrite(store, drop | dict(also or {}))


def delete_experiment(store: Store, name: str) -> None:
    """Delete every execution of an experiment, with its runs."""
    with store.lock():
        if store.query("SELECT 1 FROM experiments WHERE experiment = ?", [name]).is_empty():
            raise InputError(f"The store has no experiment {name!r}. `tracefit list experiments` shows them.")
        run_ids = store.query("SELECT run_id FROM runs WHERE experiment = ?", [name])["run_id"].to_list()
        # A lease is the record of money spent and of a machine to tear down, so it stays.
        own = ("experiments", "positions", "shapes", "capacities", "comparisons")
        delete_runs(store, run_ids, dict.fromkeys(own, pl.col("experiment") == name))


def delete_plans(store: Store, plan_ids: Sequence[str]) -> None:
    """Delete plans, with their candidates."""
    with store.lock():
        if unknown := set(plan_ids) - set(store.query("SELECT plan_id FROM plans")["plan_id"]):
            raise InputError(f"The store has no plan {min(unknown)}. `tracefit list plans` shows them.")
        _rewrite(store, _where_column("plan_id", pl.col("plan_id").is_in(list(plan_ids))))


def delete_trace(store: Store, name: str) -> None:
    """Delete every version of a trace, with its profiles."""
    with store.lock():
        if store.query("SELECT 1 FROM traces WHERE trace = ?", [name]).is_empty():
            raise InputError(f"The store has no trace {name!r}. `tracefit list traces` shows them.")
        for kind in ("run", "plan"):
            if users := store.query(f"SELECT {kind}_id FROM {kind}s WHERE trace = ?", [name]).rows():
                raise InputError(
                    f"{len(users)} {kind}s use {name}, such as {users[0][0]}. Delete them first; nothing was "
                    "deleted."
                )
        drop = dict.fromkeys(_TRACE_TABLES, pl.col("trace") == name)
        drop["profiles"] |= pl.col("trace").str.starts_with(f"{name} [")  # those of its windows
        _rewrite(store, drop)


def _where_column(column: str, condition: pl.Expr) -> dict[str, pl.Expr]:
    return {
        table: condition for table in catalog.table_names() if column in catalog.table_schema(table).names
    }


def _count(store: Store) -> int:
    return sum(part.name not in SCHEMA_PARTS for part in store.generation().glob("*/*.parquet"))


def _rewrite(store: Store, drop: Mapping[str, pl.Expr], *, merge: bool = False) -> None:
    old = store.generation()
    new = old.with_name(str(int(old.name) + 1))
    with store.scratch() as scratch:
        for folder in filter(Path.is_dir, old.iterdir()):
            table, target = folder.name, scratch / "next" / folder.name
            target.mkdir(parents=True)
            parts = store.parts(table)
            known = table in catalog.table_names()  # a table of a later tracefit is kept as it is
            for group in _small_groups(parts) if merge and known else ([part] for part in parts):
                if len(group) > 1 or (table in drop and _has_any(group[0], drop[table])):
                    _write(group, table, drop.get(table), target / f"{unique_name()}.parquet")
                else:
                    link_or_copy(group[0], target / group[0].name)
        shutil.rmtree(new, ignore_errors=True)  # of a rewrite that died before it was published
        (scratch / "next").rename(new)
    publish(store, new)
    time.sleep(_OPENING_S)
    for generation in store.older_generations():
        probe = [sys.executable, "-I", "-S", "-c", _IS_LOCKED, *map(str, generation.glob("*.duckdb"))]
        if not in_use(generation) and subprocess.run(probe, capture_output=True).returncode == 0:
            shutil.rmtree(generation)


def _small_groups(parts: list[Path]) -> Iterator[list[Path]]:
    group: list[Path] = []
    held = 0
    for part in parts:
        size = part.stat().st_size
        if size >= _SMALL_BYTES:
            yield [part]
            continue
        if held + size > _MERGED_BYTES:
            yield group
            group, held = [], 0
        group.append(part)
        held += size
    if group:
        yield group


def _has_any(part: Path, condition: pl.Expr) -> bool:
    return not pl.scan_parquet(part, glob=False).filter(condition).select(pl.len() == 0).collect().item()


def _write(parts: list[Path], table: str, drop: pl.Expr | None, target: Path) -> None:
    schema = catalog.table_schema(table)
    rows = pl.scan_parquet(parts, glob=False).select(schema.names)
    if drop is not None:
        rows = rows.filter(~drop.fill_null(False))
    size = _ROWS_A_GROUP.get(table, 100_000)
    with pq.ParquetWriter(target, schema, **parquet_options(schema)) as writer:
        for batch in rows.collect_batches(chunk_size=size):
            writer.write_table(batch.to_arrow().cast(schema), row_group_size=size)
    with target.open("rb") as written:
        os.fsync(written.fileno())

"""Writing a part, and describing one for the manifest. A command that only reads does without this file."""

import io
import time
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tracefit.analysis.store import catalog, manifest
from tracefit.analysis.store.manifest import Part, Span


def part_name(table: str, run_id: str | None = None) -> str:
    """The name of a new part, which may hold only the run `run_id`."""
    prefix = f"{catalog.RUN_PREFIX}{run_id}." if run_id else ""
    return f"{catalog.folder_of(table)}/{prefix}{manifest.unique_name()}.parquet"


def parquet_options(schema: pa.Schema) -> dict[str, Any]:
    """How parts are written. Statistics are kept only where queries skip by them, to keep footers small."""
    keys = [name for name in ("run_id", "trace", "version", "batch") if name in schema.names]
    rising = [f.name for f in schema if f.name in ("request_id", "t_us") or f.name.endswith("_us")]
    rising = [name for name in rising if pa.types.is_integer(schema.field(name).type)]
    repeated = [f"{f.name}.list.element" if pa.types.is_list(f.type) else f.name for f in schema]
    return {
        "compression": "zstd",
        "store_schema": False,
        "write_batch_size": 1 << 16,
        "write_statistics": keys,
        "column_encoding": dict.fromkeys(rising, "DELTA_BINARY_PACKED"),
        "use_dictionary": [name for name in repeated if name not in rising],
    }


def write_part(table: str, frame: pl.DataFrame, folder: Path) -> tuple[Path, Part]:
    """Write `frame` into a scratch folder, ready to be committed. Columns that it lacks are null."""
    schema = catalog.table_schema(table)
    if unknown := set(frame.columns) - set(schema.names):
        raise ValueError(f"{table} has no column {sorted(unknown)}")
    rows, file = frame.to_arrow(), folder / manifest.unique_name()
    columns = [
        rows[f.name].cast(f.type) if f.name in frame.columns else pa.nulls(frame.height, f.type)
        for f in schema
    ]
    pq.write_table(pa.table(columns, schema=schema), file, **parquet_options(schema))
    one_run = table in catalog.NAMED_BY_RUN and frame["run_id"].n_unique() == 1
    return file, describe(file, part_name(table, frame["run_id"][0] if one_run else None))


def describe(file: Path, name: str, spans: Iterable[Span] | None = None) -> Part:
    """The entry of a finished file."""
    rows = pl.scan_parquet(file, glob=False, hive_partitioning=False)
    columns, count = rows.collect_schema().names(), pl.len().alias("rows")
    if spans is None and "batch" in columns:
        extent = [
            pl.min("request_id").alias("a"),
            pl.max("request_id"),
            pl.min("t_us").alias("b"),
            pl.max("t_us"),
        ]
        about = [count, pl.first("trace", "version"), *(extent if "t_us" in columns else ())]
        spans = (
            Span(str(batch), *rest) for batch, *rest in rows.group_by("batch").agg(about).collect().rows()
        )
    elif spans is None and "run_id" in columns:
        timed = pl.col("gap_low").count() > 0 if "gap_low" in columns else pl.lit(False)
        runs = rows.drop_nulls("run_id").group_by("run_id").agg(count, timed=timed).collect()
        spans = (Span(run_id, held, token_times=times) for run_id, held, times in runs.rows())
    height = rows.select(count).collect().item()
    listed = tuple(sorted(spans or (), key=lambda span: span.owner))
    return Part(name, height, file.stat().st_size, manifest.checksum(file), int(time.time()) - 1, listed)


def entry_of(generation: Path, name: str) -> Part:
    """The entry of an unlisted file, once it has been read through; or one that says that it is damaged."""
    try:
        for _ in pq.ParquetFile(generation / name).iter_batches(batch_size=4096):
            pass
        return describe(generation / name, name)
    except PermissionError:
        raise
    except (OSError, pa.ArrowException, pl.exceptions.PolarsError):
        return Part(name, 0, 0, None, 0)


def empty_part(folder: Path) -> bytes:
    """A part with no rows, and the columns of the folder's others."""
    table = folder.name.partition(".")[0]
    others = (file for file in folder.glob("*.parquet") if file.name not in catalog.SCHEMA_PARTS)
    older = folder.name != catalog.folder_of(table) and next(others, None)
    return _without_rows(pq.read_schema(older).remove_metadata() if older else catalog.table_schema(table))


@cache
def _without_rows(schema: pa.Schema) -> bytes:
    pq.write_table(schema.empty_table(), file := io.BytesIO(), store_schema=False)
    return file.getvalue()

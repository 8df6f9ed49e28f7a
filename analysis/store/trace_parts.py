"""Writing a trace's requests as Parquet parts, two at a time and in bounded memory."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tracefit.analysis.store import catalog
from tracefit.analysis.store.store import parquet_options

_WRITERS = 2
_ROW_GROUP = 150_000
_COUNTS = ("prompt_tokens", "output_tokens", "cached_tokens")


def write_parts(slices: Iterable[pa.Table], folder: Path, keys: dict[str, Any], first_id: int) -> list[Path]:
    """Number the requests, and write those from `first_id` on, each with the columns of `keys`."""
    schema = catalog.table_schema("trace_requests")
    parts: list[Future[Path]] = []
    next_id = 0
    with ThreadPoolExecutor(_WRITERS) as pool:
        for rows in slices:
            ids = pa.array(np.arange(next_id, next_id + len(rows)))
            new = rows.append_column("request_id", ids).slice(max(0, first_id - next_id))
            next_id += len(rows)
            if len(parts) >= _WRITERS:
                parts[-_WRITERS].result()
            if len(new):
                parts.append(pool.submit(_write, new, keys, schema, folder / f"part-{next_id}"))
    return [part.result() for part in parts]


def _write(rows: pa.Table, keys: dict[str, Any], schema: pa.Schema, path: Path) -> Path:
    """Arrow writes the columns that a log leaves empty almost for free, which DuckDB does not."""
    options = parquet_options(schema)
    options.update(compression="snappy", write_batch_size=_ROW_GROUP)
    options["use_dictionary"] = [*keys, "tenant", "model", "session"]
    options["column_encoding"] |= dict.fromkeys(_COUNTS, "DELTA_BINARY_PACKED")
    columns = {
        each.name: rows[each.name].cast(each.type)
        if each.name in rows.column_names
        else _constant(keys.get(each.name), each.type, len(rows))
        for each in schema
    }
    pq.write_table(pa.table(columns), path, row_group_size=_ROW_GROUP, **options)
    return path


def _constant(value: Any, kind: pa.DataType, length: int) -> pa.Array:
    if isinstance(value, str):  # the writer would otherwise hash every copy
        return pa.DictionaryArray.from_arrays(np.zeros(length, np.int8), pa.array([value], kind))
    return pa.nulls(length, kind) if value is None else pa.repeat(pa.scalar(value, kind), length)

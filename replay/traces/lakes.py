"""Delta and Iceberg tables, through the formats' own libraries. Each live data file is a source."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa

from tracefit.replay.core.errors import InputError, TracefitError
from tracefit.replay.traces.remote import Unavailable, missing_extra, public_name
from tracefit.replay.traces.sources import Source, save_frame

CATALOG_SCHEME, ICEBERG_METADATA = "iceberg://", ".metadata.json"
_VERSION_HINT = "version-hint.text"


@contextmanager
def _explained(location: str, kind: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise missing_extra(f"A table in the {kind} format", kind.lower()) from None
    except TracefitError:
        raise
    except Exception as error:  # each library, and each file system under it, has errors of its own
        cause = public_name(f"{type(error).__name__}: {str(error).strip()[:300]}")
        raise Unavailable(
            f"{public_name(location)} is a table in the {kind} format, and cannot be read ({cause}). Check "
            "the location and the credentials."
        ) from None


def _source(location: str, kind: str, file: str, mark: str, rows: Callable[[], Any]) -> Source:
    def fetch(path: Path) -> None:
        with _explained(location, kind):
            save_frame(rows(), path)

    return Source(f"{location} ({PurePosixPath(file).name})", fetch, mark, table=location)


def delta_files(location: str) -> list[Source]:
    """The files of the latest version. With deletion vectors or mapped columns, the table is one source."""
    with _explained(location, "Delta"):
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaProtocolError

        table = DeltaTable(location)
        try:
            dataset = table.to_pyarrow_dataset()
        except DeltaProtocolError:  # only the library's query engine applies those, and it names no files
            return [_source(location, "Delta", "all rows", f"version {table.version()}", table.scan)]

        def rows(file: Any) -> Any:
            return file.scanner(schema=dataset.schema).to_reader()

        files = sorted(dataset.get_fragments(), key=lambda file: file.path)
        return _unless_empty(
            location, [_source(location, "Delta", f.path, f.path, partial(rows, f)) for f in files]
        )


def iceberg_files(location: str, metadata_files: Sequence[str] = ()) -> list[Source]:
    """The files of a table in a catalog, of a metadata file, or of a folder with these metadata files."""
    with _explained(location, "Iceberg"):
        from pyiceberg.catalog import load_catalog
        from pyiceberg.io.pyarrow import ArrowScan, schema_to_pyarrow
        from pyiceberg.table import StaticTable

        if location.startswith(CATALOG_SCHEME):
            if not (named := re.fullmatch(r"([\w.-]+)/([^?@]+)", location.removeprefix(CATALOG_SCHEME))):
                raise InputError("Write a catalog's table as iceberg://CATALOG/NAMESPACE.TABLE.")
            table = load_catalog(named[1]).load_table(named[2])
        else:
            table = StaticTable.from_metadata(_current_metadata(location, metadata_files))
            if location.endswith(ICEBERG_METADATA):  # the next night names another file of the same table
                location = table.location()
        scan = table.scan()
        reader = ArrowScan(table.metadata, table.io, scan.projection(), scan.row_filter)
        schema = schema_to_pyarrow(scan.projection())

        def rows(task: Any) -> Any:
            batches = (batch.cast(schema) for batch in reader.to_record_batches([task]))
            return pa.RecordBatchReader.from_batches(schema, batches)

        sources = []
        for task in sorted(scan.plan_files(), key=lambda task: task.file.file_path):
            paths = [task.file.file_path, *sorted(each.file_path for each in task.delete_files)]
            sources.append(_source(location, "Iceberg", paths[0], " ".join(paths), partial(rows, task)))
        return _unless_empty(location, sources)


def _current_metadata(location: str, files: Sequence[str]) -> str:
    """With no catalog to ask, it is the one in the folder's hint, or else the one with the highest number."""
    names = [PurePosixPath(file).name for file in files]
    if not names or _VERSION_HINT in names:
        return location
    found = (re.match(r"v?(\d+).*\.metadata\.json$", name) for name in names)
    numbers = {each[0]: int(each[1]) for each in found if each}
    latest = [name for name, number in numbers.items() if number == max(numbers.values())]
    if len(latest) != 1:
        raise InputError(
            f"{location} is a table in the Iceberg format, and only its catalog knows which metadata file is "
            "current. Name it as iceberg://CATALOG/NAMESPACE.TABLE, or name that file."
        )
    return f"{location}/metadata/{latest[0]}"


def _unless_empty(location: str, sources: list[Source]) -> list[Source]:
    if not sources:
        raise InputError(f"The table {location} has no rows. Check that it is the one that is logged to.")
    return sources

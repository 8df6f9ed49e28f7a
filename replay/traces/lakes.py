"""Folders that are tables: Delta, Iceberg and Hudi tables, and Hive partitions."""

import re
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath
from urllib.parse import unquote

from tracefit.replay.core.errors import InputError

_DATA_FILE = re.compile(r"\.(parquet|avro|orc)$|/_delta_log/|metadata\.json(\.gz)?$")
_READERS = {
    "Delta": "deltalake.DeltaTable(LOCATION).to_pyarrow_table()",
    "Iceberg": "pyiceberg's table.scan().to_arrow()",
    "Hudi": "a snapshot query",
}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def refuse_tables(files: Iterable[str], names_in: Callable[[str], list[str]], prefix: str = "") -> None:
    """Refuse files that belong to a table, since its folder also holds rows that were deleted or updated.

    `names_in` lists a folder, and gives nothing if there is none.
    """
    folders = {each for file in files if _DATA_FILE.search(file) for each in PurePosixPath(file).parents}
    for folder in sorted(each for each in folders if each.name and "=" not in each.name):
        kind = None
        if names_in(f"{folder}/_delta_log"):
            kind = "Delta"
        elif any("metadata.json" in name for name in names_in(f"{folder}/metadata")):
            kind = "Iceberg"
        elif names_in(f"{folder}/.hoodie"):
            kind = "Hudi"
        if kind:
            raise InputError(
                f"{prefix}{folder} is a table in the {kind} format. Its files also hold rows that were "
                f"deleted or updated, so they cannot be read one by one. Read it with {_READERS[kind]}, and "
                "pass the result to analysis.ingest or save it as a Parquet file outside the table."
            )


def partitions_of(path: str) -> dict[str, str | None]:
    """The columns that folders such as `tenant=acme` give to the files in them."""
    pairs = (part.partition("=") for part in PurePosixPath(path).parent.parts)
    return {
        unquote(name): None if value in ("", _NULL_PARTITION) else unquote(value)
        for name, equals, value in pairs
        if name and equals
    }

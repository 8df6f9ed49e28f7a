"""From a log's location to a local file that DuckDB can read.

A log may be a file, a folder, a glob, standard input, a URL or a table in memory. It is fetched, unpacked
and turned into UTF-8, and copied only where one of those steps needs it.
"""

import bz2
import glob
import gzip
import lzma
import mmap
import os
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, Protocol, runtime_checkable
from urllib.parse import unquote

import pyarrow as pa

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.text import encoding_of
from tracefit.replay.traces.remote import filesystem, is_url, is_web, public_name, remotely

STDIN = "-"
CHUNK = 1 << 20
MAX_DOCUMENT_BYTES = 256 << 20  # also the longest line, since a JSON document may be a single one
_PACKED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_NOT_LOGS = (".md", ".crc", ".sha256", ".md5", ".tmp")
_SIDECAR = re.compile(r"manifest|metadata|schema|readme|license|checksum|index|config|summary", re.IGNORECASE)
_WHAT_TO_GIVE = "Give a file, a folder of logs, a glob, a URL (s3://, gs://, az://, https://) or -."


@runtime_checkable
class Frame(Protocol):
    """An Arrow table or reader, a Polars or pandas frame, or a DuckDB relation."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Log = str | Path | Frame


@dataclass(frozen=True)
class Source:
    """One log, under the name that the user knows it by: a local file, or a way to fetch it to one."""

    name: str
    content: Path | Callable[[Path], None]


def default_name(location: Log) -> str:
    """The trace name that a location suggests: its stem, or for a glob its folder."""
    if not isinstance(location, str | os.PathLike):
        return "table"
    if str(location) == STDIN:
        return "stdin"
    path = PurePosixPath(
        public_name(str(location)) if is_url(location) else Path(location).absolute().as_posix()
    )
    while glob.has_magic(path.name) and not os.path.exists(path):
        path = path.parent
    if path.suffix.lower() in _PACKED:
        path = path.with_suffix("")
    return path.stem or "trace"


def find_sources(locations: Sequence[Log]) -> list[Source]:
    """Every log that the locations name, each folder in order of name."""
    sources: list[Source] = []
    for location in locations:
        if isinstance(location, Frame):
            found = [Source("the table", partial(_save_frame, location))]
        elif not isinstance(location, str | os.PathLike):
            raise InputError(
                f"A {type(location).__name__} is not a log. Give a path, a URL, or an Arrow table."
            )
        elif str(location) == STDIN:
            found = [_stream("standard input", lambda: nullcontext(sys.stdin.buffer))]
        elif is_url(location):
            found = remotely(str(location), partial(_remote, str(location)))
        else:
            found = list(_on_disk(os.path.expanduser(location)))
            refuse_tables((Path(source.name).resolve().as_posix() for source in found), _names_on_disk)
        if not found and not os.path.isdir(str(location)):
            raise InputError(f"No log at {public_name(str(location))}. {_WHAT_TO_GIVE}")
        sources += found
    if not locations:
        raise InputError(f"No log was named. {_WHAT_TO_GIVE}")
    return sources


def is_sidecar(name: str) -> bool:
    """Whether an exporter may have put a file of this name beside the logs, to describe them."""
    return bool(_SIDECAR.search(PurePosixPath(name).name))


def check_room(name: str, path: Path, size: int) -> None:
    """Refuse a working copy that has taken over half of the free space."""
    if size > (free := shutil.disk_usage(path.parent).free):
        raise InputError(
            f"Unpacking {name} was stopped at {size >> 20:,} MB, with {free >> 20:,} MB left in "
            f"{path.parent}: a log may take half of the free space. Free some, or split the log."
        )


def line_too_long(name: str) -> InputError:
    """The refusal of a line past the limit."""
    return InputError(
        f"{name} has a line over the limit of {MAX_DOCUMENT_BYTES >> 20} MB. Write one request a line "
        "(for a JSON array: jq -c '.[]')."
    )


def save(name: str, chunks: Iterable[bytes], path: Path) -> Path:
    """Write a working copy, which stops before it fills the disk, and at a line past the limit."""
    unbroken, checked = 0, 0
    with path.open("wb") as file:
        for chunk in chunks:
            unbroken = 0 if b"\n" in chunk or b"\r" in chunk else unbroken + len(chunk)
            if unbroken > MAX_DOCUMENT_BYTES:
                raise line_too_long(name)
            if (checked := checked + file.write(chunk)) >= CHUNK:
                check_room(name, path, file.tell())
                checked = 0
    return path


def chunks_of(stream: IO[bytes]) -> Iterator[bytes]:
    """A stream, a piece at a time."""
    return iter(partial(stream.read, CHUNK), b"")


def _stream(name: str, opened: Callable[[], Any]) -> Source:
    def fetch(path: Path) -> None:
        with opened() as stream:
            save(name, chunks_of(stream), path)

    return Source(name, fetch)


def _save_frame(frame: Frame, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        batches = pa.RecordBatchReader.from_stream(frame)
        with pq.ParquetWriter(path, batches.schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
                check_room("the table", path, path.stat().st_size)
    except pa.ArrowException as error:  # its message quotes a value, which may be a prompt
        raise InputError(
            f"The table has a column that Parquet cannot hold ({type(error).__name__}). Select only the "
            "columns with times, counts and names."
        ) from None


def _is_log(relative: PurePosixPath | Path) -> bool:
    hidden = any(part.startswith((".", "_", "~$")) for part in relative.parts)  # ~$ is Excel's lock file
    return not hidden and relative.suffix.lower() not in _NOT_LOGS


def _names_on_disk(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else []


def _names_in_bucket(fs: Any, folder: str) -> list[str]:
    try:
        return list(fs.ls(folder, detail=False))
    except (FileNotFoundError, PermissionError):  # a reader of one prefix may not see those above it
        return []


def _on_disk(location: str) -> Iterator[Source]:
    matches = [location] if os.path.exists(location) else sorted(glob.glob(location, recursive=True))
    seen: set[Path] = set()
    for match in map(Path, matches):
        files = [match]
        if match.is_dir():
            files = sorted(p for p in match.rglob("*") if p.is_file() and _is_log(p.relative_to(match)))
        for file in files:
            if file not in seen:
                seen.add(file)
                yield (
                    Source(str(file), file)
                    if file.is_file()
                    else _stream(str(file), partial(file.open, "rb"))
                )


def _remote(url: str) -> list[Source]:
    """The logs at a URL. fsspec's `glob` and `isdir` hide failures, so this uses `info` and `find`."""
    fs, pattern = filesystem(url)
    if is_web(url):
        return [Source(public_name(url), partial(_download, url, fs, pattern))]
    parts = (pattern := pattern.rstrip("/")).split("/")
    root = "/".join(parts[: next((i for i, part in enumerate(parts) if glob.has_magic(part)), None)])
    try:
        keys = (
            [root]
            if root == pattern and fs.info(root)["type"] == "file" and url[-1] != "/"
            else [
                key
                for key in fs.find(root)
                if key.startswith(root + "/")
                and not key.endswith("/")
                and _is_log(PurePosixPath(key).relative_to(root))
                and (root == pattern or fnmatchcase(key, pattern))
            ]
        )
    except FileNotFoundError:
        return []
    scheme = f"{url.partition('://')[0]}://"
    refuse_tables(keys, partial(_names_in_bucket, fs), scheme)
    names = {key: scheme + key for key in sorted(keys)}
    return [Source(name, partial(_download, name, fs, key)) for key, name in names.items()]


def _download(url: str, fs: Any, key: str, path: Path) -> None:
    from fsspec.callbacks import Callback

    def watch(_size: int | None, written: int | None) -> None:
        check_room(public_name(url), path, written or 0)

    remotely(url, lambda: fs.get_file(key, str(path), callback=Callback(hooks={"room": watch})))


# Folders that are tables: Delta, Iceberg, Hudi, and Hive partitions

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


# Unpacking and decoding

PARQUET, ZIP = b"PAR1", b"PK\x03\x04"
_BLOCK = 1 << 16
_COMPRESSIONS: dict[bytes | tuple[bytes, ...], Callable[[str], Any]] = {
    b"\x1f\x8b": gzip.open,
    (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"): partial(pa.input_stream, compression="zstd"),
    b"\xfd7zXZ": lzma.open,
    tuple(b"BZh%d1AY" % level for level in range(1, 10)): bz2.open,
}


def head(path: Path) -> bytes:
    """A file's first bytes, which tell its kind: standard input has no name to go by."""
    with path.open("rb") as file:
        return file.read(_BLOCK)


def has_line_over(path: Path, limit: int) -> bool:
    """Whether a line is longer than `limit`. Only a few pages in every `limit` bytes are read."""
    size, start = path.stat().st_size, 0
    if size <= limit:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        while start + limit < size:
            if not (start := content.rfind(b"\n", start, start + limit + 1) + 1):
                return True
    return False


def decode(source: Source, scratch: Path) -> Path:
    """The log as a file that DuckDB can read."""
    name = source.name
    try:
        if not isinstance(path := source.content, Path):
            path(fetched := scratch / "fetched")
            path = fetched
        if unpack := next(
            (way for magic, way in _COMPRESSIONS.items() if head(path).startswith(magic)), None
        ):
            with unpack(str(path)) as stream:
                path = save(name, chunks_of(stream), scratch / "unpacked")
        if not head(path).startswith((PARQUET, ZIP)):
            path = _to_utf8(name, path, scratch)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"Cannot read {name}: {error}. Check that it is whole and readable.") from None
    if glob.has_magic(str(path)):  # DuckDB would take the name for a pattern
        (link := scratch / "link").symlink_to(path.absolute())
        return link
    return path.absolute()


def _to_utf8(name: str, path: Path, scratch: Path) -> Path:
    start = head(path)
    if start.startswith(b"\xd0\xcf\x11\xe0") or start[257:262] == b"ustar":
        raise InputError(
            f"{name} is a tar archive, or an old or locked workbook. Unpack it, or save it as CSV or .xlsx."
        )
    with path.open("rb") as file:  # a spreadsheet's first letter outside ASCII may come late
        blocks = [] if start.startswith(b"{") else iter(partial(file.read, _BLOCK), b"")
        sample = next((block for block in blocks if not block.isascii()), start[:1024] if blocks else start)
    encoding = encoding_of(sample)
    if encoding not in ("ascii", "utf-8") or (b"\r" in start and b"\n" not in start):
        with path.open(encoding=encoding, errors="replace") as text:
            return save(name, map(str.encode, iter(partial(text.read, CHUNK), "")), scratch / "text")
    if has_line_over(path, MAX_DOCUMENT_BYTES):
        raise line_too_long(name)
    return path

"""From a log to a local file that DuckDB can read.

It is fetched, unpacked and turned into UTF-8, and copied only where one of those steps needs it.
"""

import bz2
import glob
import gzip
import lzma
import mmap
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any, Protocol, runtime_checkable

import pyarrow as pa

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.text import encoding_of
from tracefit.replay.traces.remote import Unavailable

CHUNK = 1 << 20
MAX_DOCUMENT_BYTES = 256 << 20  # also the longest line, since a JSON document may be a single one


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
    mark: str | None = None  # it changes whenever the content does; None if only reading would show that
    size: int | None = None  # of a download, in bytes
    table: str | None = None  # the table that it is a piece of
    optional: bool = False  # it may only describe the logs beside it
    partitions: Mapping[str, str | None] = field(default_factory=dict)  # columns that its folders' names give
    is_period: bool = False  # it is a period of metrics, which is in its name and never changes
    warnings: list[str] = field(default_factory=list)  # what fetching it showed


def check_room(name: str, path: Path, size: int) -> None:
    """Refuse a working copy that has taken over half of the free space."""
    if size > (free := shutil.disk_usage(path.parent).free):
        raise Unavailable(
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


def save_frame(frame: Frame, path: Path) -> None:
    """Write a table as Parquet."""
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
        kind = Unavailable if getattr(error, "errno", None) else InputError
        raise kind(f"Cannot read {name}: {error}. Check that it is whole and readable.") from None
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
    # Loading the detector takes longer than reading a small log. UTF-16 with no mark has zeros.
    encoding = "ascii" if sample.isascii() and b"\0" not in sample else encoding_of(sample)
    if encoding not in ("ascii", "utf-8") or (b"\r" in start and b"\n" not in start):
        with path.open(encoding=encoding, errors="replace") as text:
            return save(name, map(str.encode, iter(partial(text.read, CHUNK), "")), scratch / "text")
    if has_line_over(path, MAX_DOCUMENT_BYTES):
        raise line_too_long(name)
    return path

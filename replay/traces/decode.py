"""From a log's bytes to local Parquet, a workbook or UTF-8 text. Only what must be is copied."""

import bz2
import glob
import gzip
import lzma
import mmap
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.text import encoding_of
from tracefit.replay.traces import sources
from tracefit.replay.traces.sources import CHUNK, Source, chunks_of, save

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
    """Looks at a few pages in every `limit` bytes, so its cost does not grow with a sound file."""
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
    if has_line_over(path, sources.MAX_DOCUMENT_BYTES):
        raise sources.line_too_long(name)
    return path

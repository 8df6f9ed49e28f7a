"""From a log's bytes to a local file of Parquet or UTF-8 text. A file that is one already is not copied."""

import codecs
import glob
import gzip
import io
import mmap
import zlib
from pathlib import Path
from typing import IO, Any

from tracefit.replay.errors import InputError
from tracefit.replay.traces.sources import Source, copy_to

MAX_DOCUMENT_BYTES = 256 << 20  # also the longest line, since a JSON document may be a single one
_CHUNK = 1 << 20
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\xfd7zXZ": "xz-compressed",
    b"BZh91AY": "bzip2-compressed",
}


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


WINDOWS_FALLBACK = "tracefit.cp1252"  # bytes that are not UTF-8 nearly always come from a spreadsheet
codecs.register_error(WINDOWS_FALLBACK, _as_windows_text)


def is_parquet(path: Path) -> bool:
    """By content, since standard input has no name."""
    return _head(path).startswith(b"PAR1")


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
    try:
        path = source.path
        if path is None:
            copy_to(source, path := scratch / "fetched", MAX_DOCUMENT_BYTES)
        path = _to_utf8(source.name, _unpacked(source.name, path, scratch), scratch)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"Cannot read {source.name}: {error}. Check that it is whole and readable."
        ) from None
    if not is_parquet(path) and has_line_over(path, MAX_DOCUMENT_BYTES):
        raise _line_too_long(source.name)
    if glob.has_magic(str(path)):  # DuckDB would take the name for a pattern
        (link := scratch / "link").symlink_to(path.absolute())
        return link
    return path.absolute()


def _line_too_long(name: str) -> InputError:
    return InputError(
        f"{name} has a line over the limit of {MAX_DOCUMENT_BYTES >> 20} MB. Write one request a line "
        "(for a JSON array: jq -c '.[]')."
    )


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1 << 16)


def _unpacked(name: str, path: Path, scratch: Path) -> Path:
    head = _head(path)
    stream: Any
    if head.startswith(b"\x1f\x8b"):
        stream = gzip.open(path)  # noqa: SIM115
    elif head.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        import pyarrow as pa

        stream = pa.input_stream(str(path), compression="zstd")
    else:
        return path
    with stream:
        copy_to(Source(name, lambda: stream), scratch / "unpacked", MAX_DOCUMENT_BYTES)
    return scratch / "unpacked"


def _encoding(name: str, head: bytes) -> str | None:
    """The encoding to convert from, or None for a file that needs no conversion."""
    kind = next((kind for magic, kind in _UNREADABLE.items() if head.startswith(magic)), None)
    if kind or head[257:262] == b"ustar":
        raise InputError(f"{name} is {kind or 'a tar archive'}. Unpack it, or save it as CSV.")
    for bom, encoding in _BOMS.items():
        if head.startswith(bom):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return "utf-8"
    return "utf-8" if b"\r" in head and b"\n" not in head else None


def _to_utf8(name: str, path: Path, scratch: Path) -> Path:
    if is_parquet(path) or not (encoding := _encoding(name, _head(path))):
        return path
    errors = WINDOWS_FALLBACK if encoding.startswith("utf-8") else "replace"
    with path.open("rb") as raw, (scratch / "text").open("wb") as file:
        _copy_text(name, io.TextIOWrapper(raw, encoding, errors), file)
    return scratch / "text"


def _copy_text(name: str, text: IO[str], file: IO[bytes]) -> None:
    unbroken = 0
    while chunk := text.read(_CHUNK):
        unbroken = 0 if "\n" in chunk else unbroken + len(chunk)
        if unbroken > MAX_DOCUMENT_BYTES:
            raise _line_too_long(name)
        file.write(chunk.encode())

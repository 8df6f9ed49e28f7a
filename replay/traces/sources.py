"""Finding logs: files, folders, globs, standard input, URLs, and tables in memory."""

import glob
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, Protocol, runtime_checkable

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.lakes import refuse_tables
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
            raise InputError(f"A {type(location).__name__} is no log. Give a path, a URL, or an Arrow table.")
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
    """A working copy may take half of the free space, which leaves the rest for the store and for others."""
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
    """fsspec's `glob` and `isdir` take a failure for an empty answer, so only `info` and `find` are used."""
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

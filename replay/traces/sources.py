"""Finding logs: files, folders, globs, standard input and S3."""

import glob
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, Protocol

from tracefit.replay.errors import InputError

STDIN = "-"
_PACKED = (".gz", ".gzip", ".zst", ".zstd")
_NOT_LOGS = (".md", ".crc", ".sha256", ".md5", ".tmp")


class _Opener(Protocol):
    def __call__(self) -> AbstractContextManager[IO[bytes]]: ...


@dataclass(frozen=True)
class Source:
    """One log, under the name that the user knows it by. `path` is set if it is a regular local file."""

    name: str
    open: _Opener
    path: Path | None = None


def default_name(location: str | Path) -> str:
    """The trace name that a location suggests: its stem, or for a glob its folder."""
    if str(location) == STDIN:
        return "stdin"
    path = PurePosixPath(
        location if str(location).startswith("s3://") else Path(location).absolute().as_posix()
    )
    while glob.has_magic(path.name) and not os.path.exists(path):
        path = path.parent
    if path.suffix.lower() in _PACKED:
        path = path.with_suffix("")
    return path.stem or "trace"


def find_sources(locations: Sequence[str | Path]) -> list[Source]:
    """Every log that the locations name, each folder in order of name."""
    sources: list[Source] = []
    for location in map(str, locations):
        if location == STDIN:
            found = [Source("standard input", lambda: nullcontext(sys.stdin.buffer))]
        elif location.startswith("s3://"):
            found = _in_s3(location)
        elif "://" in location:
            raise InputError("Of URLs, only s3:// can be read. Download the log, or pipe it to `ingest -`.")
        else:
            found = list(_on_disk(os.path.expanduser(location)))
        if not found:
            raise InputError(f"No log at {location}. Give a file, a folder of logs, a glob, s3://... or -.")
        sources += found
    if not sources:
        raise InputError("No log was named. Give a file, a folder of logs, a glob, s3://... or -.")
    return sources


def copy_to(source: Source, path: Path, limit: int) -> None:
    """Save a stream, giving up as soon as `limit` bytes of text come without a line break."""
    with source.open() as stream, path.open("wb") as file:
        first = stream.read(1 << 16)
        file.write(first)
        if not first.lstrip()[:1].isascii() or first.startswith((b"PAR1", b"\x1f\x8b", b"\x28\xb5")):
            shutil.copyfileobj(stream, file, 1 << 20)
            return
        unbroken = 0
        while unbroken <= limit and (chunk := stream.read(1 << 20)):
            unbroken = 0 if b"\n" in chunk or b"\r" in chunk else unbroken + len(chunk)
            file.write(chunk)


def _is_log(relative: PurePosixPath | Path) -> bool:
    hidden = any(part.startswith((".", "_")) for part in relative.parts)
    return not hidden and relative.suffix.lower() not in _NOT_LOGS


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
                yield Source(str(file), partial(file.open, "rb"), file if file.is_file() else None)


def s3_filesystem() -> Any:
    """S3, or the server that AWS_ENDPOINT_URL names, with the usual AWS credentials."""
    from pyarrow import fs

    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return fs.S3FileSystem(endpoint_override=endpoint, connect_timeout=10)


def _in_s3(url: str) -> list[Source]:
    """Credentials, region and endpoint come from the usual AWS variables and files."""
    from pyarrow import fs

    pattern = url.removeprefix("s3://").rstrip("/")
    parts = pattern.split("/")
    fixed = next((i for i, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    root = "/".join(parts[:fixed])
    try:
        s3 = s3_filesystem()
        found: list[Any] = [s3.get_file_info(root)]
        if found[0].type == fs.FileType.Directory:
            listed = s3.get_file_info(fs.FileSelector(root, recursive=True))
            found = [
                info
                for info in listed
                if _is_log(PurePosixPath(info.path).relative_to(root))
                and (root == pattern or fnmatchcase(info.path, pattern))
            ]
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot list {url}: {error}. Check the AWS credentials, AWS_REGION and AWS_ENDPOINT_URL."
        ) from None
    keys = sorted(info.path for info in found if info.type == fs.FileType.File)
    return [Source(f"s3://{key}", partial(s3.open_input_stream, key, compression=None)) for key in keys]

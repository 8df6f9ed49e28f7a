"""From what the user names to the logs there: files, folders, globs, buckets, tables and databases."""

import glob
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from tracefit.replay.core.errors import InputError
from tracefit.replay.traces import lakes, postgres, prometheus
from tracefit.replay.traces.options import ReadOptions
from tracefit.replay.traces.remote import filesystem, is_url, is_web, public_name, remotely
from tracefit.replay.traces.sources import Frame, Log, Source, check_room, chunks_of, save, save_frame

STDIN = "-"
_PACKED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_NOT_LOGS = (".md", ".crc", ".sha256", ".md5", ".tmp")
# An exporter may put files with such names beside the logs, to describe them.
_SIDECAR = re.compile(r"manifest|metadata|schema|readme|license|checksum|index|config|summary", re.IGNORECASE)
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_WHAT_TO_GIVE = "Give a file, a folder of logs, a glob, a URL (s3://, gs://, az://, https://) or -."


def default_name(location: Log) -> str:
    """The trace name that a location suggests: its stem, or for a glob its folder."""
    if not isinstance(location, str | os.PathLike):
        return "table"
    if str(location) == STDIN:
        return "stdin"
    if str(location).startswith(prometheus.SCHEMES):
        return "prometheus"
    if str(location).startswith(postgres.SCHEMES):
        location = postgres.public_url(str(location))
    path = PurePosixPath(
        public_name(str(location)) if is_url(location) else Path(location).absolute().as_posix()
    )
    while glob.has_magic(path.name) and not os.path.exists(path):
        path = path.parent
    if path.suffix.lower() in _PACKED:
        path = path.with_suffix("")
    return path.stem or "trace"


def find_sources(
    locations: Sequence[Log],
    options: ReadOptions,
    read_before: Sequence[str] = (),
    now: datetime | None = None,
) -> list[Source]:
    """Every log that the locations name, each folder in order of name.

    Metrics are taken up to `now`, without the periods of the sources that are named in `read_before`.
    """
    if not locations:
        raise InputError(f"No log was named. {_WHAT_TO_GIVE}")
    texts = [each for each in locations if isinstance(each, str)]
    for option, schemes in (("query", postgres.SCHEMES), ("selector", prometheus.SCHEMES)):
        if getattr(options, option) and not any(each.startswith(schemes) for each in texts):
            raise InputError(
                f"--{option} is for a {schemes[0]} URL, and none was given. Drop it, or give one."
            )
    sources: list[Source] = []
    for location in locations:
        if isinstance(location, Frame):
            sources.append(Source("the table", partial(save_frame, location)))
        elif isinstance(location, str) and location.startswith(prometheus.SCHEMES):
            sources += prometheus.days(location, options, read_before, now or datetime.now(UTC))
        elif isinstance(location, str | os.PathLike):
            sources += _at(str(location), options)
        else:
            raise InputError(
                f"A {type(location).__name__} is not a log. Give a path, a URL, or an Arrow table."
            )
    return [
        replace(each, optional=True)
        if len(sources) > 1 and not each.table and _SIDECAR.search(PurePosixPath(each.name).name)
        else each
        for each in sources
    ]


def _at(location: str, options: ReadOptions) -> list[Source]:
    if location == STDIN:
        return [_stream("standard input", lambda: nullcontext(sys.stdin.buffer))]
    if location.startswith(postgres.SCHEMES):
        return postgres.days(location, options)
    if location.startswith(lakes.CATALOG_SCHEME) or location.endswith(lakes.ICEBERG_METADATA):
        return lakes.iceberg_files(location)
    found = remotely(location, partial(_remote, location)) if is_url(location) else _local(location)
    if not found and not os.path.isdir(location):
        raise InputError(f"No log at {public_name(location)}. {_WHAT_TO_GIVE}")
    return [each if each.table else replace(each, partitions=_partitions(each.name)) for each in found]


def _partitions(path: str) -> dict[str, str | None]:
    """The columns that folders such as `tenant=acme` give to the files in them."""
    pairs = (part.partition("=") for part in PurePosixPath(path).parent.parts)
    return {
        unquote(name): None if value in ("", _NULL_PARTITION) else unquote(value)
        for name, equals, value in pairs
        if name and equals
    }


def _stream(name: str, opened: Callable[[], Any]) -> Source:
    def fetch(path: Path) -> None:
        with opened() as stream:
            save(name, chunks_of(stream), path)

    return Source(name, fetch)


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


def _local(location: str) -> list[Source]:
    location = os.path.expanduser(location)
    if table := _table(Path(location).resolve().as_posix(), _names_on_disk):
        return table
    found = list(_on_disk(location))
    _refuse_tables((Path(source.name).resolve().as_posix() for source in found), _names_on_disk)
    return found


def _on_disk(location: str) -> Iterator[Source]:
    matches = [location] if os.path.exists(location) else sorted(glob.glob(location, recursive=True))
    seen: set[Path] = set()
    for match in map(Path, matches):
        files = [match]
        if match.is_dir():
            files = sorted(p for p in match.rglob("*") if p.is_file() and _is_log(p.relative_to(match)))
        for file in (file for file in files if file not in seen):
            seen.add(file)
            if file.is_file():
                about = file.stat()
                yield Source(str(file), file, f"{about.st_size} {about.st_mtime_ns}")
            else:
                yield _stream(str(file), partial(file.open, "rb"))


def _remote(url: str) -> list[Source]:
    """The logs at a URL. fsspec's `glob` and `isdir` hide failures, so this uses `info` and `find`."""
    fs, pattern = filesystem(url)
    if is_web(url):
        return [Source(public_name(url), partial(_download, url, fs, pattern))]
    scheme, names_in = f"{url.partition('://')[0]}://", partial(_names_in_bucket, fs)
    parts = (pattern := pattern.rstrip("/")).split("/")
    root = "/".join(parts[: next((i for i, part in enumerate(parts) if glob.has_magic(part)), None)])
    try:
        if root == pattern and (about := fs.info(root))["type"] == "file" and url[-1] != "/":
            files = {root: about}
        elif root == pattern and (table := _table(root, names_in, url.rstrip("/"))):
            return table
        else:
            files = {
                key: about
                for key, about in fs.find(root, detail=True).items()
                if key.startswith(root + "/")
                and not key.endswith("/")
                and _is_log(PurePosixPath(key).relative_to(root))
                and (root == pattern or fnmatchcase(key, pattern))
            }
    except FileNotFoundError:
        return []
    _refuse_tables(files, names_in, scheme)
    return [
        Source(scheme + key, partial(_download, scheme + key, fs, key), _mark(about), about["size"])
        for key, about in sorted(files.items())
    ]


def _mark(about: dict[str, Any]) -> str | None:
    tag = about.get("ETag") or about.get("etag")
    return f"{about['size']} {tag}" if tag else None


def _download(url: str, fs: Any, key: str, path: Path) -> None:
    from fsspec.callbacks import Callback

    def watch(_size: int | None, written: int | None) -> None:
        check_room(public_name(url), path, written or 0)

    remotely(url, lambda: fs.get_file(key, str(path), callback=Callback(hooks={"room": watch})))


# Folders that are tables. `names_in` lists a folder, and gives nothing if there is none.

_DATA_FILE = re.compile(r"\.(parquet|avro|orc)$|/_delta_log/|metadata\.json(\.gz)?$")


def _table_format(folder: str, names_in: Callable[[str], list[str]]) -> str | None:
    if names_in(f"{folder}/_delta_log"):
        return "Delta"
    if any("metadata.json" in name for name in names_in(f"{folder}/metadata")):
        return "Iceberg"
    return "Hudi" if names_in(f"{folder}/.hoodie") else None


def _table(folder: str, names_in: Callable[[str], list[str]], url: str | None = None) -> list[Source]:
    """The files that a table's log says it has now, or none if the folder is no table that can be read."""
    kind = _table_format(folder, names_in)
    if kind == "Iceberg":
        return lakes.iceberg_files(url or folder, names_in(f"{folder}/metadata"))
    return lakes.delta_files(url or folder) if kind == "Delta" else []


def _refuse_tables(files: Iterable[str], names_in: Callable[[str], list[str]], prefix: str = "") -> None:
    """Refuse files that belong to a table, since its folder also holds rows that were deleted or updated."""
    folders = {each for file in files if _DATA_FILE.search(file) for each in PurePosixPath(file).parents}
    for folder in sorted(each for each in folders if each.name and "=" not in each.name):
        if kind := _table_format(str(folder), names_in):
            remedy = "Name that folder itself, so that it is read through its log."
            if kind == "Hudi":
                remedy = "Save a snapshot query of it as a Parquet file outside the table."
            raise InputError(
                f"{prefix}{folder} is a table in the {kind} format. Its files also hold rows that were "
                f"deleted or updated, so they cannot be read one by one. {remedy}"
            )

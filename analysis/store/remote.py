"""A store's copy on object storage, and what a local store knows of it.

A remote has `parts/`, whose files never change, and `snapshots/N.json.gz`, each a list of all its parts. A
writer uploads its parts and then creates the next snapshot, which only one writer can do.
"""

import gzip
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from tracefit.analysis.store.manifest import Part
from tracefit.analysis.store.store import FORMAT_VERSION, unique_name, write_atomically
from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.remote import filesystem, http_status, is_url, is_web, remotely

T = TypeVar("T")

_STATE_FILE = "remote.json.gz"
_TRANSFERS = 8
_UNREADABLE = (gzip.BadGzipFile, zlib.error, EOFError, msgspec.DecodeError)


class Edit(msgspec.Struct, frozen=True):
    """Drop the rows of a table that meet the SQL condition `where`, or with `replace` change them."""

    table: str
    where: str
    replace: str | None = None  # as in SELECT * REPLACE (...)
    owners: list[str] | None = None  # the runs or batches whose rows these are, which spares other parts


def read_state(generation: Path, kind: type[T]) -> T | None:
    with suppress(FileNotFoundError, *_UNREADABLE):
        return msgspec.json.decode(gzip.decompress((generation / _STATE_FILE).read_bytes()), type=kind)
    return None


class SyncState(msgspec.Struct):
    """What a store knows of its last remote. It only saves work: a sync without it gives the same rows.

    It is kept in the generation, so that it changes together with the parts.
    """

    url: str | None = None
    base: set[str] = set()  # the parts that the remote has had, as far as this store needs them
    unfetched: set[str] = set()  # those that are only there
    replaced: set[str] = set()  # those whose rows this store has rewritten or deleted
    marks: dict[str, str] = {}  # the ETag or modification time of each file there

    @classmethod
    def read(cls, generation: Path) -> "SyncState":
        """The saved state, or that of a store that never synced if the file is lost."""
        return read_state(generation, cls) or cls()

    def write(self, generation: Path) -> None:
        if self.url:
            write_atomically(generation / _STATE_FILE, gzip.compress(msgspec.json.encode(self)))


class RemoteSnapshot(msgspec.Struct):
    format: int = FORMAT_VERSION
    columns: dict[str, list[str]] = {}
    parts: list[Part] = []
    retired: dict[str, int] = {}  # parts that were replaced, and when: a worker may still fetch them
    origin: str = ""  # tells the remote from another that took its place
    writer: str = ""
    erasures: list[str] = []  # the ids of those that its parts have been through


def refuse_secrets(location: str) -> None:
    """Refuse a bucket's URL that holds a key, since the URL is printed and stored."""
    # In Azure's URLs, the container stands before an @.
    if is_url(location) and re.search(r"://[^/]*:.*@|^(?!az|abfs)\w+://[^/]*@|\?", location, re.DOTALL):
        raise InputError(
            "The URL holds a key or a query, which would end up in logs and in the store. Give only the "
            "bucket and the path, and put credentials in the environment, such as AWS_ACCESS_KEY_ID "
            "and AWS_SECRET_ACCESS_KEY."
        )


class Remote:
    """An fsspec URL, or a folder on a shared disk."""

    def __init__(self, location: str) -> None:
        if is_web(location) or not location.strip():
            raise InputError(
                "A remote must be writable: give s3://, gs:// or az://BUCKET/PREFIX, or a folder."
            )
        refuse_secrets(location)
        if is_url(location) and not location.startswith("file://"):
            self.url = location.rstrip("/")
            self._fs, self._root = filesystem(self.url)
        else:
            self.url = self._root = str(Path(location.removeprefix("file://")).expanduser().resolve())
            import fsspec

            self._fs = fsspec.filesystem("file", auto_mkdir=True)

    def _do(self, work: Callable[[], T]) -> T:
        return remotely(self.url, work) if is_url(self.url) else work()

    def _each(self, work: Callable[[Part], T], parts: Sequence[Part]) -> list[T]:
        with ThreadPoolExecutor(_TRANSFERS) as pool:
            return list(pool.map(lambda part: self._do(lambda: work(part)), parts))

    def _snapshot_path(self, number: int) -> str:
        return f"{self._root}/snapshots/{number:09d}.json.gz"

    def latest(self) -> int:
        """The number of the newest snapshot, or 0."""
        names = (Path(path).name for path in self._do(lambda: self._fs.find(f"{self._root}/snapshots")))
        return max(
            (int(name[:9]) for name in names if name[:9].isdigit() and name[9:] == ".json.gz"), default=0
        )

    def snapshot(self, number: int) -> RemoteSnapshot:
        if not number:
            return RemoteSnapshot()
        try:
            data = gzip.decompress(self._do(lambda: self._fs.cat_file(self._snapshot_path(number))))
            found = msgspec.json.decode(data)["format"]
            return (
                msgspec.json.decode(data, type=RemoteSnapshot)
                if found <= FORMAT_VERSION
                else RemoteSnapshot(found)
            )
        except (*_UNREADABLE, KeyError, TypeError):
            raise InputError(
                f"{self.url}/snapshots/{number:09d}.json.gz is damaged. Restore it, or sync a store that has "
                "every part to a new remote."
            ) from None

    def _create(self, path: str, data: bytes) -> bool:
        """Write an object unless it exists. Return whether it was written."""
        try:
            self._fs.pipe_file(path, data, mode="create")
        except OSError as error:
            # s3fs raises FileExistsError only for the 412 of AWS itself, and not for MinIO's.
            if isinstance(error, FileExistsError) or http_status(error) == 412:
                return False
            raise  # a 409, while another write to the key is in flight, is tried again by `remotely`
        return True

    def require_conditional_writes(self) -> None:
        """Refuse an S3 server that ignores conditional writes, where writers could overwrite each other."""
        path = f"{self._root}/tmp/{unique_name()}"

        def overwrites() -> bool:
            self._fs.pipe_file(path, b"1")
            try:
                return self._create(path, b"2")
            finally:
                self._fs.rm_file(path)

        if is_url(self.url) and self._do(overwrites):
            raise InputError(
                f"{self.url} ignores conditional writes, so two writers could lose each other's work. "
                "Upgrade that server, or use another. Nothing was sent."
            )

    def commit(self, number: int, snapshot: RemoteSnapshot) -> bool:
        """Create a snapshot, unless another writer has taken its number."""
        path, data = self._snapshot_path(number), gzip.compress(msgspec.json.encode(snapshot))

        def create() -> None:
            with suppress(FileExistsError):
                if is_url(self.url):
                    self._create(path, data)
                else:  # a link appears whole, and only where nothing is
                    self._fs.pipe_file(draft := f"{self._root}/tmp/{unique_name()}", data)
                    Path(path).parent.mkdir(exist_ok=True)
                    try:
                        self._fs.link(draft, path)
                    finally:
                        self._fs.rm_file(draft)

        self._do(create)
        return self.snapshot(number).writer == snapshot.writer  # a retry may have met our own first try

    def files(self) -> dict[str, tuple[int, str]]:
        """The size of each part's file, and a mark that changes whenever it is written."""
        found = self._do(lambda: self._fs.find(f"{self._root}/parts", detail=True))
        return {
            "/".join(path.split("/")[-2:]): (
                about["size"],
                str(about.get("ETag") or about.get("etag") or about.get("mtime")),
            )
            for path, about in found.items()
        }

    def upload(self, generation: Path, parts: Sequence[Part]) -> None:
        self._each(
            lambda p: self._fs.put_file(str(generation / p.name), f"{self._root}/parts/{p.name}"), parts
        )

    def download(self, parts: Sequence[Part], folder: Path) -> list[Path]:
        """A file for each part, which is not there if the remote lacks it."""

        def get(part: Part) -> Path:
            file = folder / part.name.replace("/", "-")
            with suppress(FileNotFoundError):
                self._fs.get_file(f"{self._root}/parts/{part.name}", str(file))
            return file

        return self._each(get, parts)

    def remove(self, names: Iterable[str]) -> None:
        def remove() -> None:
            for name in names:
                with suppress(FileNotFoundError):
                    self._fs.rm_file(f"{self._root}/parts/{name}")

        self._do(remove)

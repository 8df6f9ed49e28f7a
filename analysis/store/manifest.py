"""The list of a generation's parts: whose rows each holds, how many, and its checksum.

It is a file of lines, which only grows. A part is renamed into place before its line is written, so a kill
leaves at worst a part that is not listed yet. Each line has a checksum too, and a bad one counts as absent.

Each entry is also a file of its own. A view finds a missing part by comparing those files with the parts, and
a lost manifest is written again from them.
"""

import os
import time
import uuid
import zlib
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec

FILE = "manifest"
ENTRIES, ENTRY = "listed", ".entry"
# By generation, the entries that could not be written, on a disk that is full or read-only.
unwritten: dict[Path, dict[str, "Part"]] = {}


class Span(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """The rows that a part holds of one run, or of one version of a trace."""

    owner: str  # the run's id, or the version's batch
    rows: int
    trace: str | None = None
    version: int = 0
    first_id: int = 0
    last_id: int = 0
    first_us: int | None = None
    last_us: int | None = None
    token_times: bool = False


class Part(msgspec.Struct, frozen=True, array_like=True):
    """One Parquet file. Its name may come from a remote store, so it can only be a path in a generation."""

    name: Annotated[str, msgspec.Meta(pattern=r"^[a-z_]+(\.\w+)?/\w[\w.-]*\.parquet\Z")]
    rows: int
    size: int  # -1 strikes an earlier entry of this name
    crc: int | None  # None if the part was damaged before it was listed
    stamp: int  # its modification time once it has been checked, so that any later write shows
    spans: tuple[Span, ...] = ()

    @property
    def folder(self) -> str:
        return self.name.partition("/")[0]

    @property
    def table(self) -> str:
        return self.folder.partition(".")[0]

    @property
    def owners(self) -> set[str]:
        return {span.owner for span in self.spans}


_decode = msgspec.json.Decoder(Part).decode


def rows_by_owner(parts: Iterable[Part]) -> Counter[str]:
    """How many rows these parts hold of each run or batch."""
    rows: Counter[str] = Counter()
    for part in parts:
        rows.update({span.owner: span.rows for span in part.spans})
    return rows


def checksum(file: Path) -> int:
    crc = 0
    with file.open("rb") as opened:
        while block := opened.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def is_sound(file: Path, part: Part, *, thorough: bool) -> bool:
    """Whether a file is the part. Unless `thorough`, one that nothing has written to is taken to be."""
    try:
        found = file.stat()
        untouched = found.st_mtime_ns == part.stamp * 10**9
        if found.st_size != part.size or ((thorough or not untouched) and checksum(file) != part.crc):
            return False
    except PermissionError:
        raise
    except OSError:  # it is gone, or the disk cannot read it
        return False
    if not untouched and os.access(file, os.W_OK) and found.st_uid == os.geteuid():
        os.utime(file, (part.stamp, part.stamp))
    return True


def _parsed(lines: Iterable[bytes]) -> dict[str, Part]:
    parts = (_decode(line[9:]) for line in lines if line[:8] == b"%08x" % zlib.crc32(line[9:]) and line[9:])
    return {part.name: part for part in parts}


def read(generation: Path) -> dict[str, Part]:
    """The parts by name."""
    path = generation / FILE
    listed = unwritten.get(generation, {}) | _parsed(path.read_bytes().split(b"\n") if path.exists() else [])
    return {name: part for name, part in listed.items() if part.size >= 0}


def extend(generation: Path, parts: Iterable[Part]) -> None:
    """List more parts. The caller holds the lock."""
    lines = {part: b"%08x %s" % (zlib.crc32(line := msgspec.json.encode(part)), line) for part in parts}
    with (generation / FILE).open("ab") as file:
        file.write(b"".join(b"\n" + line for line in lines.values()))
        file.flush()
        os.fsync(file.fileno())
    for part, line in lines.items():
        entry = (generation / ENTRIES / part.name).with_suffix(ENTRY)
        if part.size < 0:
            entry.unlink(missing_ok=True)
        else:
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.write_bytes(line)


def out_of_step(generation: Path) -> list[Part]:
    """The parts that only the manifest lists, or only a file of their own. Listing them again mends that."""
    listed, folder = read(generation), generation / ENTRIES
    files = {
        f"{table.name}/{name.removesuffix(ENTRY)}.parquet"
        for table in folder.glob("*/")
        for name in os.listdir(table)
        if name.endswith(ENTRY)
    }
    forgotten = []
    for name in sorted(files - listed.keys()):
        with suppress(FileNotFoundError):  # it was struck just now
            lines = [(folder / name).with_suffix(ENTRY).read_bytes()]
            forgotten.append(_parsed(lines).get(name) or Part(name, 0, 0, None, 0))
    return forgotten + [part for name, part in listed.items() if name not in files]


def unique_name() -> str:
    """A name that sorts by time and never repeats."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:10]}"

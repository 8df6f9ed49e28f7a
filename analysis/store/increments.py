"""What a trace has read, so that an append reads only what is new or has changed.

Reading a source twice adds no request, so a lost record costs only time. A table also loses and changes rows:
the stored requests in the period of a piece that has changed are replaced by what the table has there now.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

import polars as pl

from tracefit.analysis.store.deletions import Changes
from tracefit.analysis.store.store import Store
from tracefit.analysis.store.versions import ALL_TIME, History, Period, TraceVersion
from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.options import ReadOptions
from tracefit.replay.traces.reading import Reading
from tracefit.replay.traces.remote import Unavailable
from tracefit.replay.traces.sources import Source

log = logging.getLogger(__name__)

_MOST_SET_ASIDE = 100  # at once; with more, the options are at fault
_KEPT_BYTES = 1 << 30  # of downloads that stay until the ingest ends, in case a bad one must be sought


@dataclass(frozen=True)
class Seen:
    """A source as it was when it was last read: a row of `parts.trace_sources`."""

    source: str
    options: str
    mark: str | None = None
    of_table: str | None = None
    first_us: int | None = None
    last_us: int | None = None
    fault: str | None = None

    @property
    def period(self) -> Period:
        return (
            ALL_TIME if self.first_us is None or self.last_us is None else (self.first_us, self.last_us + 1)
        )


def current_versions(history: History) -> list[TraceVersion]:
    """The last replacement and the appends since."""
    versions = history.versions
    return versions[max((i for i, version in enumerate(versions) if not version.appended), default=0) :]


def sources_seen(history: History) -> list[Seen]:
    """What the latest version was read from."""
    changes = Changes(history.store)
    rows = history.store.query(
        f"SELECT {', '.join(each.name for each in fields(Seen))} FROM parts.trace_sources "
        "WHERE trace = ? AND list_contains(?::VARCHAR[], change) "
        "QUALIFY row_number() OVER (PARTITION BY source, options ORDER BY read_at DESC) = 1",
        [history.trace, [changes.of(version.batch) for version in current_versions(history)]],
    )
    return [seen for row in rows.to_dicts() if (seen := Seen(**row)).mark or seen.fault]


def options_digest(options: ReadOptions) -> str:
    """Under other options, such as another --tenant, the same file has other requests."""
    chosen = options.model_dump_json(exclude_defaults=True, exclude={"since", "until"})
    return hashlib.sha256(chosen.encode()).hexdigest()[:16]


@dataclass
class Increment:
    """What an ingest reads of the sources that it found."""

    options: str
    found: list[Source]
    known: dict[str, Seen] = field(default_factory=dict)
    remembers: bool = True  # whether whole files are read
    new: list[Source] = field(default_factory=list)
    outdated: list[Seen] = field(default_factory=list)  # pieces of a table that have changed or gone
    set_aside: dict[str, InputError] = field(default_factory=dict)

    @classmethod
    def of(cls, found: list[Source], options: ReadOptions, history: History | None = None) -> "Increment":
        """Without the `history` of a trace that is appended to, everything is new."""
        digest, whole = options_digest(options), not (options.since or options.until)
        seen = sources_seen(history) if history and whole else []
        self = cls(digest, found, {each.source: each for each in seen if each.options == digest}, whole)
        marks = {each.name: each.mark for each in found}
        tables = {each.table for each in found if each.table and not each.is_period}
        outdated = [
            each
            for each in self.known.values()
            if each.of_table in tables and each.mark != marks.get(each.source)
        ]
        if history and outdated:
            names = (name for version in current_versions(history) for name in version.sources)
            starts = tuple(f"{table} (" for table in tables)
            if len(seen) == len(self.known) and all(name.startswith(starts) for name in names):
                self.outdated = outdated
            else:
                log.warning(
                    "%s also has requests from elsewhere or under other options, so rows that the table has "
                    "lost stay in it. To follow the table again, ingest it once with --replace.",
                    history.trace,
                )
        self.new = [each for each in found if self._must_read(each)]
        return self

    def _must_read(self, source: Source) -> bool:
        if not source.mark or not (seen := self.known.get(source.name)) or seen.mark != source.mark:
            return True
        first, last = seen.period
        return any(first < each.period[1] and each.period[0] < last for each in self.outdated)

    def keep_downloads(self, folder: Path) -> None:
        """Fetch each source only once, however often it is read. That is needed of a stream."""
        if sum(each.size or 0 for each in self.new) <= _KEPT_BYTES:
            self.new = [
                each if each.table else _kept(each, folder / str(i)) for i, each in enumerate(self.new)
            ]

    def oldest_us(self, reading: Reading) -> int | None:
        """The first arrival that the tables have now."""
        read = {each.name for each in self.new}
        unread = (self.known.get(each.name) for each in self.found if each.name not in read)
        firsts = [*(each.first_us for each in unread if each), *(us for us, _ in reading.spans_us.values())]
        return min((first for first in firsts if first is not None), default=None)

    def set_bad_files_aside(self, error: InputError, attempt: Callable[[Sequence[Source]], None]) -> None:
        """Find the files behind `error` by halving. Raise it again unless only some files are at fault."""

        def faults(sources: Sequence[Source]) -> Iterator[tuple[str, InputError]]:
            for half in filter(None, (sources[: len(sources) // 2], sources[len(sources) // 2 :])):
                try:
                    attempt(half)
                except InputError as fault:
                    yield from faults(half) if len(half) > 1 else [(half[0].name, fault)]

        if any(each.table for each in self.found):  # a piece of a table is no file that could be put right
            raise error
        self.set_aside = dict(islice(faults(self.new), _MOST_SET_ASIDE + 1))
        good = [each for each in self.new if each.name not in self.set_aside]
        earlier = (self.known.get(each.name) for each in self.found if each.name not in self.set_aside)
        if not 0 < len(self.set_aside) <= _MOST_SET_ASIDE or not (
            good or any(seen and not seen.fault for seen in earlier)
        ):
            raise error
        self.new = good

    @property
    def faults(self) -> dict[str, str]:
        """Every file that is set aside, now or earlier, with the reason."""
        read = {each.name for each in self.new}
        earlier = (self.known.get(each.name) for each in self.found if each.name not in read)
        found = {seen.source: seen.fault for seen in earlier if seen and seen.fault}
        return found | {name: str(error) for name, error in self.set_aside.items()}

    def remember(self, store: Store, version: TraceVersion, reading: Reading) -> None:
        """Record what was read, once `version` has its requests. The caller holds the lock."""
        marks = {each.name: each.mark for each in self.found}
        rows = [Seen(each.source, self.options) for each in self.outdated if each.source not in marks]
        rows += [
            Seen(
                each.name, self.options, each.mark, each.table, *reading.spans_us.get(each.name, (None, None))
            )
            for each in self.new
            if (each.name in reading.spans_us if each.is_period else each.mark and self.remembers)
        ]
        rows += [  # a file that could not be fetched is tried again
            Seen(
                name, self.options, None if isinstance(error, Unavailable) else marks[name], fault=str(error)
            )
            for name, error in self.set_aside.items()
            if self.remembers
        ]
        known = sources_seen(History(store, version.trace)) if rows else []
        about = {
            "trace": version.trace,
            "change": Changes(store).of(version.batch),
            "read_at": datetime.now(UTC),
        }
        news = [asdict(row) | about for row in dict.fromkeys(rows).keys() - {*known}]
        store.append("trace_sources", pl.DataFrame(news, infer_schema_length=None))


def _kept(source: Source, file: Path) -> Source:
    if isinstance(fetch := source.content, Path):
        return source

    def fetch_once(path: Path) -> None:
        if not file.exists():
            fetch(path)
            path.rename(file)
        os.symlink(file, path)

    return replace(source, content=fetch_once)

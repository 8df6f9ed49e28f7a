"""Ingesting traces: each ingest makes a version, finds that the store has it, or repairs it."""

import glob
import json
import logging
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import polars as pl

from tracefit.analysis.store.damage import DamageError
from tracefit.analysis.store.erasures import binding_on, keep_out, without_names
from tracefit.analysis.store.increments import Increment, current_versions, sources_seen
from tracefit.analysis.store.loading import load_trace, load_workload, unknown_trace
from tracefit.analysis.store.remote import Edit
from tracefit.analysis.store.rewriting import rewrite
from tracefit.analysis.store.store import Store
from tracefit.analysis.store.versions import (
    ALL_TIME,
    Draft,
    History,
    Period,
    TraceVersion,
    draft_version,
    stage_earlier,
    stage_replaced,
    within,
    write_batch,
    write_version,
)
from tracefit.replay.core.diagnostic import as_diagnostic
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.text import first_few
from tracefit.replay.traces import counting
from tracefit.replay.traces.diagnostics import FILES_SET_ASIDE
from tracefit.replay.traces.locations import STDIN, default_name, find_sources
from tracefit.replay.traces.options import ReadOptions
from tracefit.replay.traces.prometheus import read_twice
from tracefit.replay.traces.reading import DATES, NO_CLOCK, OWN_CLOCK, BadLine, Reading, read_logs
from tracefit.replay.traces.remote import is_url
from tracefit.replay.traces.sources import Frame, Log, Source
from tracefit.replay.traces.staging import COLUMNS, Staging, TraceTotals
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.options import Selection, parse_period
from tracefit.replay.workload.workload import Served, Workload

_Earlier = Callable[[Staging], None] | None
# Stages requests, as `read_logs` does once it has its logs.
Reader = Callable[[Staging, Path, Reading, _Earlier], None]
IfExists = Literal["refuse", "append", "replace", "rename"]

_DEFAULTS = ReadOptions()
_MAX_NAME = 200
_LOGGED_BAD_LINES = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LogTotals:
    """The totals of some requests, and an account of the logs that were just read."""

    format: str
    requests: int
    prompt_tokens: int
    output_tokens: int
    span_s: float | None
    models: dict[str, int]  # the requests of each
    skipped: dict[str, int]
    unserved: dict[str, int]  # skipped records that are kept as demand
    bad_lines: list[BadLine]
    notes: list[str]  # what was guessed or assumed in reading
    warnings: list[str]  # about the traffic, which its runs repeat

    @classmethod
    def of(cls, totals: TraceTotals | TraceVersion, reading: Reading, **more: Any) -> Self:
        """Log the bad lines and the notes, and give the account."""
        for line in reading.bad_lines[:_LOGGED_BAD_LINES]:
            log.warning("%s", line)
        if (unlisted := len(reading.bad_lines) - _LOGGED_BAD_LINES) > 0:
            log.warning("ingest --json lists %s more bad lines.", f"{unlisted:,}")
        for note in reading.notes:
            log.info("%s", note)
        return cls(
            requests=totals.served,
            prompt_tokens=totals.prompt_tokens,
            output_tokens=totals.output_tokens,
            span_s=totals.span_s,
            skipped=dict(reading.skipped.most_common()),
            unserved=reading.unserved,
            bad_lines=reading.bad_lines,
            notes=reading.notes,
            warnings=_latest_of_each_kind(reading.warnings),
            **more,
        )


@dataclass(frozen=True, kw_only=True)
class Ingested(LogTotals):
    """The version that has the logs' requests. The totals are those of all of it."""

    trace: str
    version: int
    added: int  # 0 if the store had it all already
    read_before: int = 0  # files, or pieces of a table, that an append did not need to read again
    set_aside: list[str] = field(default_factory=list)  # the bad files that this append met


def ingest(
    store: Store,
    logs: Sequence[Log] | Log,
    name: str | None = None,
    options: ReadOptions = _DEFAULTS,
    *,
    if_exists: IfExists = "refuse",
    now: datetime | None = None,
) -> Ingested:
    """Read logs into a trace, named by default after the first. A log may be an Arrow table or a frame.

    `if_exists` decides when the name already has other content: `append` and `replace` make its next
    version, and `rename` stores the logs under the name plus their digest. Ages count back from `now`.
    """
    logs = [logs] if isinstance(logs, str | Path | Frame) else logs
    name = _checked_name(default_name(logs[0]) if name is None and logs else name or "")
    options = with_dates(options, now)
    ingest = _Ingest(store, name, options)
    with store.lock() if if_exists == "append" else nullcontext():  # so that no period is found new twice
        seen = sources_seen(History(store, name)) if if_exists == "append" else []
        found = find_sources(logs, options, [each.source for each in seen], now)
        # The names of sources are stored, and may hold an erased tenant's.
        if erasures := binding_on(store, name):
            unnamed = partial(without_names, erasures=erasures, is_path=True)
            found = [replace(s, name=unnamed(s.name), table=s.table and unnamed(s.table)) for s in found]
        # A stream can be read only once.
        again = found if all(isinstance(each, str | Path) and str(each) != STDIN for each in logs) else []
        ingest.repair(partial(_readers_of, again), thorough=if_exists != "append")
        if if_exists == "append":
            return ingest.append(found)
    increment = None if if_exists == "rename" else Increment.of(found, options)
    if if_exists == "replace" and any(options.period):
        since_us, until_us = (moment and round(moment.timestamp() * 1e6) for moment in options.period)
        period = since_us or ALL_TIME[0], until_us or ALL_TIME[1]
        return ingest.write(partial(_read_a_period, found), "append", increment, [period])
    return ingest.write(partial(read_logs, found), if_exists, increment)


def _readers_of(found: Sequence[Source], broken: TraceVersion) -> Iterator[Reader]:
    """The logs that were this version's, if they are among others; then all of them."""
    names = {Path(source).name for source in broken.sources}
    own = [source for source in found if Path(source.name).name in names]
    if 0 < len(own) < len(found):
        yield partial(read_logs, own)
    if found:
        yield partial(read_logs, found)


def with_dates(options: ReadOptions, now: datetime | None = None) -> ReadOptions:
    """The options, with dates in the place of ages."""
    since, until = parse_period(options.since, options.until, now or datetime.now(UTC))
    if since and until and since >= until:
        raise InputError(f"--since {options.since} is not before the period's end. Give an earlier time.")
    return options.model_copy(update={"since": since and str(since), "until": until and str(until)})


def _read_a_period(
    sources: Sequence[Source], staging: Staging, scratch: Path, reading: Reading, earlier: _Earlier
) -> None:
    reading.stored_requests = 0  # so that logs with no request in the period are refused, and do not empty it
    read_logs(sources, staging, scratch, reading, earlier)


def save_trace(store: Store, trace: Trace, *, if_exists: Literal["refuse", "replace"] = "refuse") -> Ingested:
    """Store a trace that was made in memory, such as a synthetic one."""
    dated = trace.timed and not trace.requests["arrived_at"].null_count()
    times = (
        pl.col("arrived_at").dt.epoch("us") if dated else (pl.col("arrival_s") * 1e6).round().cast(pl.Int64)
    )
    rows = pl.concat([trace.requests, *([] if trace.unserved is None else [trace.unserved])])
    rows = rows.with_columns(t_us=times, jitter_us=None, lineage=None, logged_usd=None).select(*COLUMNS)
    clock = DATES if dated else OWN_CLOCK if trace.timed else NO_CLOCK

    def read(staging: Staging, _scratch: Path, reading: Reading, _earlier: object) -> None:
        reading.clock, reading.hash_block_size = clock, trace.hash_block_size
        reading.warnings += trace.warnings
        staging.db.register("given", rows.to_arrow())
        staging.add_rows("FROM given", file=0)
        staging.run("UPDATE staged SET skip = NULL WHERE skip IS NOT NULL")

    ingest = _Ingest(store, _checked_name(trace.name))
    ingest.repair(lambda _: iter([read]))
    return ingest.write(read, if_exists)


def append_again(store: Store, version: TraceVersion, rows: str) -> None:
    """Append the requests that `version` added in another store, which the query `rows` gives in order."""
    # Requests that two stores rebuilt from the same metrics are not alike, so they are told by their period.
    ours = [name for each in current_versions(History(store, version.trace)) for name in each.sources]
    if twice := not version.replaced_us and read_twice(ours, version.sources):
        rows = f"FROM ({rows}) WHERE NOT {within(twice)}"

    def read(staging: Staging, _scratch: Path, reading: Reading, earlier: _Earlier) -> None:
        blocks = {reading.hash_block_size, version.hash_block_size} - {None}
        if reading.clock not in (None, version.clock) or len(blocks) > 1:
            raise InputError(
                f"The remote's trace {version.trace} has another kind of clock or of hashes than this "
                "store's. Delete it here, ingest its logs under a name of their own, and sync again."
            )
        reading.clock, reading.hash_block_size = version.clock, next(iter(blocks), None)
        reading.files += version.sources
        reading.warnings += version.warnings
        staging.add_rows(rows, file=0)
        if earlier:
            counting.name_spans(staging)
            earlier(staging)
            counting.drop_wrappers(staging, nested=version.format != "table")
        counting.drop_repeats(staging, several_files=bool(earlier))
        counting.keep_unserved(staging, several_files=bool(earlier))

    _Ingest(store, version.trace).write(read, "append", None, version.replaced_us or (), version.format)


def resolve_version(store: Store, name_or_path: str | Path) -> tuple[str, int | None]:
    """The name and version of a stored trace, or of a log, which is ingested under its stem.

    A `Path` that exists is always a log. Text is a stored name first, and otherwise a location.
    """
    text = str(name_or_path)
    on_disk = _exists(text)
    stored_names = {span.trace for part in store.parts("traces") for span in part.spans}
    if not (on_disk and isinstance(name_or_path, Path)) and text in stored_names:
        if on_disk and Path(text).is_file():
            log.warning("Using the stored trace %s. For the file of that name, write ./%s.", text, text)
        return text, None
    if not (on_disk or text == STDIN or is_url(text) or glob.has_magic(text)):
        raise unknown_trace(store, text)
    stored = ingest(store, [text], if_exists="rename")
    if stored.skipped:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in stored.skipped.items())
        log.info("%s has %s requests; skipped: %s.", text, f"{stored.requests:,}", counts)
    return stored.trace, stored.version


def resolve_trace(store: Store, name_or_path: str | Path) -> Trace:
    """All of a stored trace or of a log."""
    return load_trace(store, *resolve_version(store, name_or_path))


def resolve_workload(
    store: Store,
    name_or_path: str | Path,
    selection: Selection,
    *,
    now: datetime | None = None,
    served: Served | None = None,
) -> Workload:
    """The chosen requests of a stored trace or a log, for the `served` model. No others are loaded."""
    return load_workload(store, *resolve_version(store, name_or_path), selection, now=now, served=served)


def _exists(path: str) -> bool:
    try:
        return bool(path) and Path(path).expanduser().exists()
    except (OSError, RuntimeError):
        return False


def _checked_name(name: str) -> str:
    if not name.strip() or len(name) > _MAX_NAME or not name.isprintable():
        raise InputError(f"A trace's name is 1 to {_MAX_NAME} printable characters. Choose one with --name.")
    return name


@dataclass
class _Ingest:
    """Reading requests into the trace of one name."""

    store: Store
    name: str
    options: ReadOptions = _DEFAULTS
    repaired: bool = False

    def append(self, found: list[Source]) -> Ingested:
        """Append the sources that are new. If some of several files are bad, append the others.

        The caller holds the lock.
        """

        def read(staging: Staging, scratch: Path, reading: Reading, earlier: _Earlier) -> None:
            reading.warnings = [each for each in reading.warnings if not FILES_SET_ASIDE.among([each])]
            if faults := increment.faults:
                reading.warnings.append(FILES_SET_ASIDE(count=len(faults), files=first_few([*faults], 10)))
            read_logs(increment.new, staging, scratch, reading, earlier)
            reading.oldest_us = increment.oldest_us(reading)

        def attempt(sources: Sequence[Source]) -> None:
            def read_some(staging: Staging, scratch: Path, reading: Reading, earlier: _Earlier) -> None:
                reading.stored_requests = reading.stored_requests or 1  # these few files may have no request
                read_logs(sources, staging, scratch, reading, earlier)

            with self._drafted(read_some, history, history.find()):
                pass

        with self.store.scratch() as downloads:
            increment = Increment.of(found, self.options, history := History(self.store, self.name))
            increment.keep_downloads(downloads)
            outdated = sorted({each.period for each in increment.outdated})
            append = partial(self.write, read, "append", increment, outdated)
            try:
                result = append()
            except InputError as error:
                if len(found) == 1:
                    raise
                increment.set_bad_files_aside(error, attempt)
                result = append()
        for file, fault in increment.set_aside.items():
            log.warning("%s was set aside. %s", file, fault)
        unread = len(found) - len(increment.new) - len(increment.set_aside)
        return replace(result, read_before=unread, set_aside=[*increment.set_aside])

    @contextmanager
    def _drafted(
        self,
        read: Reader,
        history: History,
        parent: TraceVersion | None,
        replaced: Sequence[Period] = (),
        *,
        served_only: bool = False,
        screened: bool = True,
    ) -> Iterator[tuple[Draft, Reading, Path]]:
        """What `read` stages, added to `parent`; what it found; and a scratch folder."""
        reading, earlier = Reading(), None
        if parent:
            history.require(parent)
            reading = Reading(parent.clock, parent.hash_block_size, warnings=[*parent.warnings])
            reading.stored_requests = parent.served
            if parent.first_us is not None and parent.last_us is not None:
                reading.stored_us = parent.first_us, parent.last_us
            earlier = partial(stage_earlier, history, parent, replaced)
        reading.screen = partial(keep_out, binding_on(self.store, self.name)) if screened else None
        with self.store.scratch() as scratch:
            staging = Staging(scratch, self.options)
            with staging.db:
                read(staging, scratch, reading, earlier)
                if parent and replaced:
                    reading.replaced_us = stage_replaced(
                        history, parent, replaced, reading.oldest_us, staging
                    )
                if served_only and "outcome" in staging.columns:
                    staging.run("DELETE FROM staged WHERE outcome IS NOT NULL")
                yield draft_version(history, parent, staging, scratch), reading, scratch

    def repair(self, readers: Callable[[TraceVersion], Iterator[Reader]], *, thorough: bool = True) -> None:
        """Make each damaged version again, if what is read gives the very requests that its record states."""
        with self.store.reading() as generation:
            history = History(self.store, self.name, generation)
            broken = history.broken(history.versions, thorough=thorough)
        for version in broken:
            with self.store.lock():
                self.repaired |= any(self._remake(version, read) for read in readers(version))

    def _remake(self, version: TraceVersion, read: Reader) -> bool:
        """Erased requests are not kept out, since those that stayed would not get their ids back."""
        history = History(self.store, self.name)
        # Format 1 does not say whether a version that shares nothing was appended.
        for appended in [True] if version.shared_requests else [version.appended, not version.appended]:
            with suppress(InputError, DamageError):
                parent = history.find(version.version - 1) if appended else None
                replaced, served_only = version.replaced_us or (), not version.unserved
                drafting = self._drafted(
                    read, history, parent, replaced, served_only=served_only, screened=False
                )
                with drafting as (draft, _, scratch):
                    rows = draft.shared, draft.totals.requests
                    if rows == (version.shared_requests, version.requests) and _has_stated_totals(
                        draft, version
                    ):
                        parts = write_batch(draft.rows, version, scratch, draft.totals.added)
                        left = Edit("trace_requests", f"batch = {version.batch}", owners=[str(version.batch)])
                        rewrite(self.store, [left], add=parts)
                        log.warning(
                            "%s version %s was damaged, and is repaired.", version.trace, version.version
                        )
                        return True
        return False

    def write(
        self,
        read: Reader,
        if_exists: IfExists,
        increment: Increment | None = None,
        replaced: Sequence[Period] = (),
        found_format: str | None = None,
    ) -> Ingested:
        """Store what `read` stages as the next version, unless the store has it."""
        store, name, append = self.store, self.name, if_exists == "append"
        with store.lock() if append else nullcontext():  # so that two appends cannot start from one version
            history = History(store, name)
            parent = history.find() if append else None
            with self._drafted(read, history, parent, replaced) as (draft, reading, scratch), store.lock():
                totals = draft.totals
                digest = f"{totals.digest}/{reading.clock}/{reading.hash_block_size or 0}"
                history = History(store, name)
                if (
                    if_exists == "rename"
                    and history.last_number
                    and not _version_with_digest(history, digest, latest=False)
                ):
                    name, taken = f"{name}-{totals.digest[:8]}", name
                    reading.notes.append(f"The store has another trace named {taken}, so this log is {name}.")
                    history = History(store, name)
                # A log that is only being run may be any version. One that is ingested must become the
                # latest.
                same = (
                    _version_with_digest(history, digest, latest=if_exists != "rename")
                    if draft.changes
                    else parent
                )
                if not same and if_exists == "refuse" and self.options == _DEFAULTS:
                    same = _read_before(history, draft, reading)
                if history.last_number and not same and if_exists == "refuse":
                    if not self.repaired:
                        raise InputError(
                            f"The store already has a trace named {name}, with other requests. Choose "
                            "another --name, or make its next version with --replace (or, for logs, "
                            "--append)."
                        )
                    same, increment = history.find(), None
                    reading.notes.append("The logs only repaired the trace. To add to it too, use --append.")
                version = same or TraceVersion(
                    trace=name,
                    version=history.last_number + 1,
                    batch=secrets.randbits(63),
                    shared_requests=draft.shared,
                    digest=digest,
                    format=found_format or "+".join(reading.formats) or "synthetic",
                    sources=reading.files,
                    clock=reading.clock or NO_CLOCK,
                    first_us=totals.first_us,
                    span_s=totals.span_s,
                    requests=totals.requests,
                    prompt_tokens=totals.prompt_tokens,
                    output_tokens=totals.output_tokens,
                    hash_block_size=reading.hash_block_size,
                    skipped=json.dumps(dict(reading.skipped.most_common())),
                    warnings=_latest_of_each_kind(reading.warnings),
                    appended=append,
                    unserved=totals.unserved,
                    models=json.dumps(totals.models),
                    first_new_id=history.next_id,
                    replaced_us=reading.replaced_us or None,
                )
                if not same:
                    write_version(store, version, draft.rows, scratch, totals.added)
                if increment:
                    increment.remember(store, version, reading)
                models = history.models(version)
        added, formats = 0 if same else totals.added, "+".join(reading.formats) or version.format
        return Ingested.of(
            version, reading, trace=name, version=version.version, format=formats, added=added, models=models
        )


def _has_stated_totals(draft: Draft, version: TraceVersion) -> bool:
    stated = ("served", "prompt_tokens", "output_tokens", "first_us", "span_s")
    return all(getattr(draft.totals, name) == getattr(version, name) for name in stated)


def _read_before(history: History, draft: Draft, reading: Reading) -> TraceVersion | None:
    """The latest version, if it is these very logs, read by an earlier release or with other options."""
    for version in history.versions[-1:]:
        if version.sources == reading.files != [] and _has_stated_totals(draft, version):
            reading.notes.append(
                "The trace has these requests already. Use --replace to read their other fields again."
            )
            return _version_with_digest(history, version.digest, latest=True)
    return None


def _latest_of_each_kind(warnings: Sequence[str]) -> list[str]:
    """Keep the latest warning of each kind."""
    found = map(as_diagnostic, warnings)
    return list({each if each.code == "other" else each.code: each for each in found}.values())


def _version_with_digest(history: History, digest: str, *, latest: bool) -> TraceVersion | None:
    """The last whole version with this content."""
    for version in reversed(history.versions):
        if version.digest == digest and (version.version == history.last_number or not latest):
            with suppress(DamageError):
                history.require(version)
                return version
    return None

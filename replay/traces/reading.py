"""Reading logs into staged requests, with an account of every record that was left out."""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import duckdb

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.progress import tracking
from tracefit.replay.traces import checks, counting, diagnostics, formats
from tracefit.replay.traces.checks import jitter_sql, settle_start_or_end
from tracefit.replay.traces.containers import open_tables
from tracefit.replay.traces.formats import mapping
from tracefit.replay.traces.formats.guessed import SAYS_START
from tracefit.replay.traces.formats.mapping import Fields, Format
from tracefit.replay.traces.formats.special_cases import BAILIAN_SESSIONS, unpack
from tracefit.replay.traces.options import ReadOptions
from tracefit.replay.traces.record import NULL, Record
from tracefit.replay.traces.sources import Source
from tracefit.replay.traces.staging import (
    BAD,
    BLANK,
    DUPLICATE,
    MALFORMED,
    OTHER_PERIOD,
    Staging,
    clean_names,
)
from tracefit.replay.traces.table import LogTable
from tracefit.replay.traces.tokenizer import count_tokens, load_tokenizer
from tracefit.replay.traces.trace import CLOCK_SAMPLE_ROWS, is_coarse, tick_us

MAX_LISTED = 1000  # bad lines that are listed; all are counted
DATES, OWN_CLOCK, NO_CLOCK = "dates", "own", "none"
_CLOCK_WORDS = {DATES: "dates", OWN_CLOCK: "times without a date", NO_CLOCK: "no times"}


@dataclass(frozen=True)
class BadLine:
    """A record that could not be read. Its content is never shown, since it may hold a prompt."""

    file: str
    line: int
    reason: str
    place: str = "line"  # `record` in a JSON document and `row` in Parquet

    def __str__(self) -> str:
        return f"{self.file}, {self.place} {self.line}: {BAD[self.reason]}"


@dataclass
class Reading:
    """What is known of the staged logs. To append, start from the stored trace's clock and block size."""

    clock: str | None = None
    hash_block_size: int | None = None
    stored_us: tuple[int, int] | None = None  # the first and last arrival of the trace that is appended to
    stored_requests: int = 0
    formats: dict[str, Format] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    unserved: dict[str, int] = field(default_factory=dict)  # skipped records that are kept as demand
    bad_lines: list[BadLine] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # about this reading
    warnings: list[str] = field(default_factory=list)  # about the traffic: these follow it into every run
    fields: dict[str, str] = field(default_factory=dict)  # where each came from, as --map would say it
    spans_us: dict[str, tuple[int, int]] = field(default_factory=dict)  # each source's first and last arrival
    screen: Callable[[Staging, bool], None] | None = None  # skips erased requests, given whether it has dates
    oldest_us: int | None = None  # the first arrival that a table which is followed still has
    replaced_us: Sequence[tuple[int, int]] = ()  # the periods whose stored requests gave way to these


@dataclass
class _Staged:
    """A table whose records are in `staged`, from `first_row` on."""

    table: LogTable
    first_row: int
    rows: int
    format: Format
    fields: Fields


def read_logs(
    sources: Sequence[Source],
    staging: Staging,
    scratch: Path,
    reading: Reading,
    earlier: Callable[[Staging], None] | None = None,
) -> None:
    """Stage every log, then settle what only all of them together can: sums, repeats, physics and the clock.

    `earlier` stages the stored requests that the new ones may repeat, once those are known.
    """
    options, stored = staging.options, staging.rows
    mapping.parse_map(options.map)
    formats.named(options.format)
    if options.tokenizer:
        _register_tokenizer(staging.db, options.tokenizer)
    files: dict[int, _Staged] = {}
    source_of: dict[int, str] = {}
    # The last log's working copy stays, to find the line of a warning.
    with ExitStack() as folder, tracking("Reading") as task:
        for source in sources:
            task.doing = f"Reading {source.name}" + (
                f", after {staging.rows:,} records" if staging.rows else ""
            )
            folder.close()
            path = Path(folder.enter_context(tempfile.TemporaryDirectory(dir=scratch)))
            try:
                files |= (found := _read_source(source, staging, path, reading))
                source_of |= dict.fromkeys(found, source.name)
            except InputError:
                if not source.optional:
                    raise
                reading.notes.append(f"{source.name} is not a request log, and was skipped.")
        rows = sum(each.rows for each in files.values())
        if not (rows or reading.stored_requests) and any(each.is_period for each in sources):
            raise InputError(
                f"{sources[0].table} has no request of vLLM in that period. Check --since and --selector, "
                "and that it scrapes vLLM's /metrics."
            )
        task.doing = f"Checking {rows:,} records"
        _refuse_unusable(reading, reading.skipped + _skip_counts(staging, rows), options)
        if not files:
            return
        reading.notes += clean_names(staging, next(iter(files.values())).fields.columns)
        if unsure := {number: each for number, each in files.items() if each.fields.may_be_end}:
            column = next(iter(unsure.values())).fields.columns["arrival"]
            reading.notes.append(settle_start_or_end(staging, [*unsure], column, reading.warnings))
        counting.mark_unserved(staging, timed=reading.clock != NO_CLOCK)
        _keep_period(staging, reading)
        if reading.screen:
            reading.screen(staging, reading.clock == DATES)
        if earlier:
            earlier(staging)
        several_files = bool(stored or earlier) or len(files) > 1
        _count_once(staging, reading, list(files.values()), several_files)
        locate = partial(_locate, staging, files)
        reading.warnings += checks.impossible_counts(staging, locate)
        if reading.clock != NO_CLOCK:
            reading.warnings += checks.stray_arrivals(
                staging, locate, reading.stored_us, reading.stored_requests, dated=reading.clock == DATES
            )
        counts = _skip_counts(staging, rows)
        reading.skipped.update({reason: n for reason, n in counts.items() if reason not in (None, BLANK)})
        if not counts[None]:
            _refuse_unusable(reading, reading.skipped.copy(), options)
        reading.warnings += checks.impossible_values(staging, locate)
    counting.keep_unserved(staging, several_files=several_files)
    reading.unserved = counting.count_unserved(staging)
    _judge_clock(staging, reading)
    requests = f"FROM staged WHERE file >= 0 AND t_us IS NOT NULL AND (skip IS NULL OR skip = '{DUPLICATE}')"
    for file, *times in staging.db.sql(f"SELECT file, min(t_us), max(t_us) {requests} GROUP BY 1").fetchall():
        times += reading.spans_us.get(source_of[file], ())
        reading.spans_us[source_of[file]] = min(times), max(times)


def _keep_period(staging: Staging, reading: Reading) -> None:
    for test, moment in zip(("<", ">="), staging.options.period, strict=True):
        if moment and reading.clock != DATES:
            raise InputError("The log has no dates for --since and --until to choose from. Drop them.")
        if moment:
            staging.leave_out(f"t_us {test} {round(moment.timestamp() * 1e6)}", OTHER_PERIOD)


def _read_source(source: Source, staging: Staging, scratch: Path, reading: Reading) -> dict[int, _Staged]:
    """Stage a source's tables, and give them by their number among the files."""
    found = {}
    tables = list(open_tables(source, scratch, unpack, staging.options.sheet))
    for table in tables or [LogTable(source.name, scratch, [])]:
        if staged := _read_table(table, dict(source.partitions), staging, scratch, reading):
            found[len(reading.files) - 1] = staged
    reading.warnings += source.warnings
    return found


def _skip_counts(staging: Staging, rows: int) -> Counter[Any]:
    """The new rows by the reason for which they are skipped, with the usable ones under None."""
    skipped = "SELECT skip, count(*) FROM staged WHERE skip IS NOT NULL AND file >= 0 GROUP BY skip"
    counts = Counter(dict(staging.db.execute(skipped).fetchall()))
    return counts + Counter({None: rows - counts.total()})


def _count_once(staging: Staging, reading: Reading, files: list[_Staged], several_files: bool) -> None:
    guessed = all(each.format is formats.TABLE for each in files)
    if "previous_turn" in staging.columns:
        staging.run(BAILIAN_SESSIONS)
    counting.skip_unmoved(staging)
    insists = "requests" in mapping.parse_map(staging.options.map)
    before = diagnostics.RUNNING_TOTALS.among(reading.warnings)
    running = counting.to_differences(staging, files[0].fields, guessed=guessed, before=before)
    reading.warnings += running
    if guessed and not (insists or staging.options.counts):
        counting.refuse_scrapes(staging, files[0].table.name, files[0].fields, are_counters=bool(running))
    if running or staging.options.counts == "running":
        counting.mark_unserved(staging, timed=reading.clock != NO_CLOCK)
    layouts = {str(each.fields.columns): each for each in reversed(files) if each.format is formats.TABLE}
    for each in () if insists else layouts.values():
        counting.refuse_buckets(staging, each.table.name, each.first_row, each.rows)
    reading.warnings += counting.drop_wrappers(staging, nested=not guessed)
    for column, wanted in staging.options.only.items():
        staging.keep_only(column, wanted, may_be_empty=bool(reading.stored_requests))
    if guessed and not SAYS_START.search(files[0].fields.columns.get("arrival", "start").lower()):
        counting.date_by_first_record(staging)
    reading.warnings += counting.drop_repeats(staging, several_files=several_files)
    reading.warnings += counting.drop_copies(staging, guessed=guessed)
    if guessed or "node" in staging.columns:
        reading.warnings += counting.drop_look_alikes(staging)


def _locate(staging: Staging, files: dict[int, _Staged], row: int) -> str:
    staged = files[staging.one(f"SELECT file FROM staged WHERE rowid = {row}")[0]]
    table, ordinal = staged.table, row - staged.first_row
    with suppress(OSError, IndexError):
        return f"{table.name}, {table.place} {table.lines([ordinal])[0]}"
    return f"{table.name}, record {ordinal + 1}"


def _register_tokenizer(db: duckdb.DuckDBPyConnection, name: str) -> None:
    import pyarrow as pa

    tokenizer = load_tokenizer(name)

    def count(texts: Any) -> Any:
        return pa.array(count_tokens(tokenizer, texts.to_pylist()), pa.int64())

    db.create_function("count_tokens", count, ["VARCHAR"], "BIGINT", type="arrow")  # type: ignore[call-overload]


def _read_table(
    table: LogTable, partitions: dict[str, str | None], staging: Staging, scratch: Path, reading: Reading
) -> _Staged | None:
    name, file = table.name, len(reading.files)
    reading.files.append(name)
    if not table.sample:
        table = table.read_leniently(scratch) or table
        if lines := getattr(table, "origins", ()):
            reading.skipped[MALFORMED] += len(lines)
            reading.bad_lines += [BadLine(name, n, MALFORMED, table.place) for n in lines[:MAX_LISTED]]
    if not table.sample:
        reading.notes.append(f"{name} has no records.")
        return None
    dropped = None
    while dropped is None:
        try:
            record = Record(table, staging.options, partitions)
            found, fields = formats.interpret(record)
            rows = staging.add(file, record, fields)
            dropped = table.dropped(staging.db, rows)
        except (duckdb.InvalidInputException, duckdb.IOException, duckdb.ConversionException):
            pass  # DuckDB's message quotes the line, which may hold a prompt
        if dropped is None:
            staging.db.execute(f"DELETE FROM staged WHERE file = {file}")
            if (slower := table.read_leniently(scratch)) is None:
                raise InputError(f"{name} is damaged, and cannot be read to its end. Export it again.")
            table = slower
    first_row = staging.one(f"SELECT coalesce(min(rowid), 0) FROM staged WHERE file = {file}")[0]
    if table.delimiter and rows <= counting.SHEET_ROWS:
        counting.skip_total_row(staging, file)
    _require_same_clock_and_blocks(reading, name, fields)
    reading.formats[found.name] = found
    reading.fields = mapping.shown(record, fields.columns) | reading.fields
    reading.notes += [note for note in dict.fromkeys(fields.notes) if note not in reading.notes]
    reading.warnings += [text for text in dict.fromkeys(fields.warnings) if text not in reading.warnings]
    reading.skipped += Counter({MALFORMED: len(dropped)})
    if (room := MAX_LISTED - len(reading.bad_lines)) > 0:
        bad = staging.bad_rows(file, room)
        numbers = table.lines([row - first_row for row, _ in bad]) if bad else []
        listed = [(number, reason) for number, (_, reason) in zip(numbers, bad, strict=False)]
        listed = sorted(listed + [(number, MALFORMED) for number in dropped[:room]])
        reading.bad_lines += [BadLine(name, *entry, table.place) for entry in listed[:room]]
    table.sample = []
    return _Staged(table, first_row, rows, found, fields)


def _require_same_clock_and_blocks(reading: Reading, name: str, fields: Fields) -> None:
    """Refuse a file whose kind of clock or hash block size differs from the trace's."""
    kind = NO_CLOCK if fields.arrival is None else DATES if fields.arrival.dated else OWN_CLOCK
    if reading.clock not in (None, kind):
        raise InputError(
            f"{name} has {_CLOCK_WORDS[kind]}, and the requests before it have "
            f"{_CLOCK_WORDS[reading.clock]}. Ingest it under a name of its own."
        )
    reading.clock = kind
    if fields.hash_ids != NULL:
        if reading.hash_block_size not in (None, fields.hash_block_size):
            raise InputError(
                f"{name} has a hash for every {fields.hash_block_size} tokens, and the requests before it "
                f"for every {reading.hash_block_size}. Ingest it under a name of its own."
            )
        reading.hash_block_size = fields.hash_block_size


def _refuse_unusable(reading: Reading, counts: Counter[Any], options: ReadOptions) -> None:
    del counts[BLANK]
    line = mapping.map_line(dict.fromkeys(("prompt_tokens", "output_tokens"), "COLUMN") | reading.fields)
    columns = f"\nIf a column is wrong, edit and add:\n  {line}" if reading.formats else ""
    records, bad = counts.total(), sum(counts[reason] for reason in BAD)
    if bad > max(options.max_bad_share * records, 1 if options.max_bad_share and counts[None] else 0):
        listed = "".join(f"\n  {line}" for line in reading.bad_lines[:10])
        raise InputError(
            f"{bad:,} of {records:,} records are bad, over the limit of {options.max_bad_share:.4g} of them, "
            f"so nothing was stored. Repair them, or raise --max-bad-share.{listed}{columns}"
        )
    if not counts[None] and not reading.stored_requests:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
        logs = " and ".join([*reading.files[:1], *["the other files" for _ in reading.files[1:2]]])
        if counts[OTHER_PERIOD]:
            raise InputError(f"No request of {logs} is in the period ({reasons}). Check --since and --until.")
        raise InputError(
            f"No usable request in {logs or 'the folder'} ({reasons or 'no records'}). A request needs "
            "prompt and output token counts above zero: turn on usage logging, or name their columns with "
            f"--map.{columns}"
        )


def _judge_clock(staging: Staging, reading: Reading) -> None:
    if reading.clock == NO_CLOCK:
        reading.notes.append(
            "The log has no times, so the trace has lengths only. Run it with --concurrency N, "
            "or name a time column with --map arrival=COLUMN."
        )
        return
    if reading.clock == OWN_CLOCK and len(reading.files) > 1:
        reading.notes.append("The logs' times have no dates, so all files are taken to be on one clock.")
    times = staging.db.execute(
        f"SELECT t_us FROM staged WHERE skip IS NULL AND file >= 0 LIMIT {CLOCK_SAMPLE_ROWS}"
    ).fetchnumpy()["t_us"]
    tick = tick_us(times)
    if len(times) > 2 and times.min() == times.max():
        reading.warnings.append(diagnostics.SAME_TIME(count=len(times)))
    elif staging.options.jitter and tick > 1:
        staging.require("jitter_us")
        staging.db.execute(jitter_sql(tick, staging.options.seed))
        reading.notes.append(f"Arrivals were spread at random within the clock's tick of {tick / 1e6:.3g} s.")
    elif is_coarse(times, tick):
        reading.warnings.append(diagnostics.COARSE_CLOCK(tick_s=tick / 1e6))

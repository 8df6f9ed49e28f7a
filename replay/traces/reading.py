"""Reading logs into staged requests, with an account of every record that was left out."""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import duckdb

from tracefit.replay.errors import InputError
from tracefit.replay.traces import clock, formats
from tracefit.replay.traces.decode import PARQUET, ZIP, decode, head
from tracefit.replay.traces.delimited import open_delimited
from tracefit.replay.traces.documents import open_json
from tracefit.replay.traces.formats import guessed, mapping
from tracefit.replay.traces.formats.base import NO_USAGE, Fields, Format
from tracefit.replay.traces.formats.vllm_log import open_vllm_log
from tracefit.replay.traces.options import ReadOptions
from tracefit.replay.traces.record import NULL, Record
from tracefit.replay.traces.sources import Log, Source, find_sources
from tracefit.replay.traces.staging import BAD, BLANK, MALFORMED, Staging
from tracefit.replay.traces.table import Table, open_parquet
from tracefit.replay.traces.tokenizer import count_tokens, load_tokenizer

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
    formats: dict[str, Format] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    bad_lines: list[BadLine] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # about this reading
    warnings: list[str] = field(default_factory=list)  # about the traffic: these follow it into every run


def read_logs(
    logs: Sequence[Log],
    staging: Staging,
    scratch: Path,
    reading: Reading,
    earlier: Callable[[Staging], None] | None = None,
) -> None:
    """Stage every log, then settle what only all of them together can: wrappers, repeats and the clock."""
    options, stored = staging.options, staging.rows
    mapping.parse_map(options.map)
    if options.format:
        formats.named(options.format)
    if options.tokenizer:
        _register_tokenizer(staging.db, options.tokenizer)
    for source in find_sources(logs):
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            _read_file(source, staging, Path(folder), reading)
    if earlier:
        earlier(staging)
    for found in reading.formats.values():
        if found.finish:
            staging.require("node", "parent")
            staging.db.execute(found.finish)
    counted = "SELECT skip, count(*) FROM staged WHERE file >= 0 GROUP BY skip"
    _check(reading, reading.skipped + Counter(dict(staging.db.execute(counted).fetchall())), options)
    for column, wanted in (("model", options.model), ("tenant", options.tenant)):
        if wanted:
            staging.keep_only(column, wanted)
    if unlike := staging.drop_repeats(several_files=bool(stored or earlier) or len(reading.files) > 1):
        reading.warnings.append(
            f"{unlike:,} records were dropped as repeats by their request id, though their times or counts "
            "differ. If the ids are not unique, name a column that is with --map id=COLUMN."
        )
    counts = staging.db.execute(counted).fetchall()
    reading.skipped.update({reason: count for reason, count in counts if reason not in (None, BLANK)})
    _judge_clock(staging, reading)


def _register_tokenizer(db: duckdb.DuckDBPyConnection, name: str) -> None:
    import pyarrow as pa

    tokenizer = load_tokenizer(name)

    def count(texts: Any) -> Any:
        return pa.array(count_tokens(tokenizer, texts.to_pylist()), pa.int64())

    db.create_function("count_tokens", count, ["VARCHAR"], "BIGINT", type="arrow")  # type: ignore[call-overload]


def _open(source: Source, scratch: Path) -> Table | None:
    path = decode(source, scratch)
    if head(path).startswith(ZIP):
        raise InputError(f"{source.name} is a zip archive or a workbook. Unpack it, or save it as CSV.")
    if head(path).startswith(PARQUET):
        return open_parquet(source.name, path)
    if path.stat().st_size < 4096 and not path.read_bytes().strip():
        return None
    return (
        open_json(source.name, path, scratch, formats.unpack)
        or open_vllm_log(source.name, path, scratch)
        or open_delimited(source.name, path, scratch)
    )


def _read_file(source: Source, staging: Staging, scratch: Path, reading: Reading) -> None:
    table, file = _open(source, scratch), len(reading.files)
    reading.files.append(source.name)
    if table is not None and not table.sample:
        table = table.carefully(scratch) or table
        if lines := getattr(table, "origins", ()):
            reading.skipped[MALFORMED] += len(lines)
            reading.bad_lines += [BadLine(source.name, n, MALFORMED, table.place) for n in lines[:MAX_LISTED]]
    if table is None or not table.sample:
        reading.notes.append(f"{source.name} has no records.")
        return
    dropped = None
    while dropped is None:
        try:
            found, fields, record = _interpret(table, staging.options)
            rows = staging.add(file, record, fields)
            dropped = table.dropped(staging.db, rows)
        except (duckdb.InvalidInputException, duckdb.IOException, duckdb.ConversionException):
            pass  # DuckDB's message quotes the line, which may hold a prompt
        if dropped is None:
            staging.db.execute(f"DELETE FROM staged WHERE file = {file}")
            if (table := table.carefully(scratch)) is None:
                raise InputError(f"{source.name} is damaged, and cannot be read to its end. Export it again.")
    _agree(reading, source.name, fields)
    reading.formats[found.name] = found
    reading.notes += [note for note in fields.notes if note not in reading.notes]
    reading.skipped += Counter({MALFORMED: len(dropped)})
    if (room := MAX_LISTED - len(reading.bad_lines)) > 0:
        bad = staging.bad_rows(file, room)
        numbers = table.lines([ordinal for ordinal, _ in bad]) if bad else []
        listed = [(number, reason) for number, (_, reason) in zip(numbers, bad, strict=False)]
        listed = sorted(listed + [(number, MALFORMED) for number in dropped[:room]])
        reading.bad_lines += [BadLine(source.name, *entry, table.place) for entry in listed[:room]]


def _interpret(table: Table, options: ReadOptions) -> tuple[Format, Fields, Record]:
    record = Record(table, options)
    found = formats.named(options.format) if options.format else formats.detect(record)
    fields = found.fields(record)
    if found is not guessed.FORMAT:
        mapping.apply(record, mapping.parse_map(options.map), fields)
        if not (found.detect(record) or record.has_counts):
            raise InputError(
                f"{table.name} lacks the fields of the {found.name} format. Leave out --format, or name its "
                f"columns with --map. They are: {mapping.column_list(record)}."
            )
    return found, fields, record


def _agree(reading: Reading, name: str, fields: Fields) -> None:
    """One trace has one kind of clock and one size of block."""
    kind = NO_CLOCK if fields.arrival is None else DATES if fields.arrival.dated else OWN_CLOCK
    if reading.clock not in (None, kind):
        raise InputError(
            f"{name} has {_CLOCK_WORDS[kind]}, and the requests before it have "
            f"{_CLOCK_WORDS[reading.clock]}. "
            "Ingest it under a name of its own."
        )
    reading.clock = kind
    if fields.hash_ids != NULL:
        if reading.hash_block_size not in (None, fields.hash_block_size):
            raise InputError(
                f"{name} has a hash for every {fields.hash_block_size} tokens, and the requests "
                "before it for "
                f"every {reading.hash_block_size}. Ingest it under a name of its own."
            )
        reading.hash_block_size = fields.hash_block_size


def _check(reading: Reading, counts: Counter[Any], options: ReadOptions) -> None:
    del counts[BLANK]
    records, bad = counts.total(), sum(counts[reason] for reason in BAD)
    if bad > max(options.max_bad_share * records, 1 if options.max_bad_share and counts[None] else 0):
        listed = "".join(f"\n  {line}" for line in reading.bad_lines[:10])
        raise InputError(
            f"{bad:,} of {records:,} records are bad, over the limit of {options.max_bad_share:.4g} of "
            "them, so "
            f"nothing was stored. Repair them, check the columns (--map), or raise --max-bad-share.{listed}"
        )
    if not counts[None]:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
        names = reading.files[0] + (" and the other files" if len(reading.files) > 1 else "")
        raise InputError(
            f"No usable request in {names} ({reasons or 'no records'}). A request needs prompt and output "
            "token counts above zero: turn on usage logging, or name their columns with --map."
        )
    if (uncounted := counts[NO_USAGE] + counts["zero_tokens"]) > 0.05 * (counts[None] + uncounted):
        reading.warnings.append(
            f"{uncounted:,} of {counts[None] + uncounted:,} requests have no token counts and are "
            "left out, so "
            "the real traffic is heavier. Streams often need stream_options.include_usage."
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
        f"SELECT t_us FROM staged WHERE skip IS NULL AND file >= 0 LIMIT {clock.SAMPLE_ROWS}"
    ).fetchnumpy()["t_us"]
    tick = clock.tick_us(times)
    if len(times) > 2 and times.min() == times.max():
        reading.warnings.append(f"{len(times):,} requests have the very same time. Check the time column.")
    elif staging.options.jitter and tick > 1:
        staging.require("jitter_us")
        staging.db.execute(clock.jitter_sql(tick, staging.options.seed))
        reading.notes.append(f"Arrivals were spread at random within the clock's tick of {tick / 1e6:.3g} s.")
    elif clock.is_coarse(times, tick):
        reading.warnings.append(
            f"The log's clock is coarse: it ticks every {tick / 1e6:.5g} s, so the requests of a tick "
            "arrive as "
            "one burst, which raises TTFT. Ingest with --jitter to spread them."
        )

"""CSV and its relatives, and Excel workbooks. A sheet is written out as CSV, so both read alike."""

import csv
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, time, timedelta
from itertools import islice
from pathlib import Path
from typing import IO, Any

import duckdb

from tracefit.replay.core.errors import InputError, TracefitError
from tracefit.replay.core.sql import literal
from tracefit.replay.traces.containers.lines import record_in
from tracefit.replay.traces.sources import has_line_over, save
from tracefit.replay.traces.table import (
    MAX_RECORD_BYTES,
    SAMPLE_BYTES,
    SAMPLE_RECORDS,
    LogTable,
    Numbered,
    spool,
)
from tracefit.replay.traces.vocabulary import side_of

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 50
_MAX_COLUMNS = 5000
_FIELD_WORDS = re.compile(r"token|len|prompt|input|output|time|model|request", re.IGNORECASE)
_VALUE = re.compile(r"[-+]?\d[\d\s.,:/'TZ+-]*")
_WRONG_WIDTH = ("MISSING COLUMNS", "TOO MANY COLUMNS")


@dataclass
class DelimitedTable(LogTable):
    """DuckDB reads a regular file. Anything else goes through Python's csv module, line by line."""

    header: list[str] = field(default_factory=list)
    header_line: int = 1
    rejected: list[int] = field(default_factory=list)
    one_line_a_row: bool | None = None
    rows: int = 0

    def scan(self, columns: Mapping[str, str]) -> str:
        types = ", ".join(f"f{i}: 'VARCHAR'" for i in range(len(self.header)))
        chosen = ", ".join(f"f{self.header.index(column)} AS c{i}" for i, column in enumerate(columns))
        return (
            f"SELECT {chosen} FROM read_csv({literal(self.path)}, auto_detect=false, header=true, "
            f"columns={{{types}}}, delim={literal(self.delimiter)}, quote='\"', escape='\"', "
            "store_rejects=true, compression='none', hive_partitioning=false)"
        )

    def dropped(self, db: duckdb.DuckDBPyConnection, rows: int) -> list[int] | None:
        rejects = db.execute(
            "SELECT DISTINCT line, if(regexp_full_match(csv_line, '[\\s,;|]*'), 'BLANK', "
            "error_type::VARCHAR) FROM reject_errors"
        ).fetchall()
        self.rejected, self.rows = sorted({line for line, _ in rejects}), rows
        # A stray quote can swallow the lines after it, and only the lenient route gets those back.
        if rejects and not (all(kind in _WRONG_WIDTH for _, kind in rejects) and self._regular()):
            return None
        return None if self._ends_in_a_quote() else self.rejected

    def lines(self, ordinals: Sequence[int]) -> list[int]:
        if not self._regular():
            with _text(self.path) as file:
                starts = [line for line, cells in _rows(file, self.delimiter or ",") if cells != []]
            return [starts[min(ordinal + 1, len(starts) - 1)] for ordinal in ordinals]
        numbers, passed = [], 0
        for ordinal in ordinals:
            while passed < len(self.rejected) and self.rejected[passed] <= ordinal + 2 + passed:
                passed += 1
            numbers.append(ordinal + 2 + passed)
        return numbers

    def read_leniently(self, scratch: Path) -> LogTable:
        table = spool(self.name, self.records(), scratch, self.place)
        table.delimiter = self.delimiter
        return table

    def records(self) -> Numbered:
        """Each row under the header, without blank rows and repeats of the header."""
        width = len(self.header)
        with _text(self.path) as file:
            for line, cells in _rows(file, self.delimiter or ",", self.header_line):
                if cells is None:
                    yield line, None
                elif "".join(cells).strip() and _names(cells)[:width] != self.header:
                    fits = len(cells) >= width and not "".join(cells[width:]).strip()
                    values = map(_value, cells)
                    yield line, dict(zip(self.header, values, strict=False)) if fits else None

    def _regular(self) -> bool:
        """Whether every line after the header is one row."""
        if self.one_line_a_row is None:
            breaks, last = 0, b""
            with self.path.open("rb") as file:
                while chunk := file.read(1 << 20):
                    breaks, last = breaks + chunk.count(b"\n"), chunk[-1:]
            self.one_line_a_row = breaks + (last != b"\n") == 1 + self.rows + len(self.rejected)
        return self.one_line_a_row

    def _ends_in_a_quote(self) -> bool:
        with self.path.open("rb") as file:
            file.seek(max(0, self.path.stat().st_size - (1 << 16)))
            return file.read().rstrip().rpartition(b"\n")[2].count(b'"') % 2 == 1


def has_header(path: Path) -> bool:
    """Whether a file's first line is a row of names, above rows with as many cells."""
    with _text(path) as file:
        head = [file.readline(1 << 20) for _ in range(20)]
    if re.search(r"\d\d:\d\d|[{=]", head[0]) or not _FIELD_WORDS.search(head[0]):
        return False
    widths = ([len(cells) for _, cells in _rows(iter(head), each) if cells] for each in _DELIMITERS)
    return any(row and row[0] > 1 and 2 * row.count(row[0]) > len(row) for row in widths)


def open_delimited(name: str, path: Path, scratch: Path, place: str = "line") -> LogTable:
    """Find the delimiter and the header, which may stand under title rows."""
    if has_line_over(path, MAX_RECORD_BYTES):
        raise InputError(f"{name} has a line over the limit of {MAX_RECORD_BYTES >> 20} MB. Is it a log?")
    with _text(path) as file:
        head = list(islice(file, 4 * _TITLE_ROWS))
    candidates = [
        (_header_score(cells), -line, delimiter, cells)
        for delimiter in _DELIMITERS
        for line, cells in islice(_rows(iter(head), delimiter), _TITLE_ROWS)
        if cells and len(cells) <= _MAX_COLUMNS
    ]
    if headless := _without_header(head):
        delimiter, width = headless
        table = DelimitedTable(name, path, [], place, delimiter, header=_names([""] * width), header_line=0)
        return table.read_leniently(scratch)
    if not candidates or (best := max(candidates))[0][1] < 2:
        raise InputError(
            f"{name} is not a log that tracefit can read: it has no records in JSON, and no row of column "
            "names. A table needs a header such as timestamp,prompt_tokens,output_tokens."
        )
    _, line, delimiter, cells = best
    while not cells[-1].strip() and not _is_common_width(head[-line:], delimiter, len(cells)):
        cells.pop()
    table = DelimitedTable(name, path, [], place, delimiter, header=_names(cells), header_line=-line)
    size = 0
    for _, record in islice(table.records(), SAMPLE_RECORDS):
        if record and (size := size + sum(len(str(cell or "")) for cell in record.values())) > 0:
            table.sample.append(record)
        if size > SAMPLE_BYTES:
            break
    has_maps = any(isinstance(cell, dict) for record in table.sample for cell in record.values())
    return table if table.header_line == 1 and not has_maps else table.read_leniently(scratch)


def _without_header(head: list[str]) -> tuple[str, int] | None:
    """The delimiter and the width, if the first row already has numbers wherever the rows below it do."""
    for delimiter in _DELIMITERS:
        rows = [cells for _, cells in islice(_rows(iter(head), delimiter), _TITLE_ROWS) if cells]
        numeric = [tuple(bool(_VALUE.fullmatch(cell.strip())) for cell in cells) for cells in rows]
        if rows and sum(numeric[0]) >= 2 and 2 * numeric.count(numeric[0]) > len(rows):
            return delimiter, len(rows[0])
    return None


def _value(cell: str) -> Any:
    """A cell's value. ClickHouse writes a map, and pandas a dict, with single quotes."""
    text = cell.strip()
    return (record_in(text) if text.startswith("{'") else None) or text or None


def _text(path: Path) -> IO[str]:
    return path.open(encoding="utf-8", errors="replace")


def _names(cells: Sequence[str]) -> list[str]:
    """Distinct column names, whatever the case."""
    names, seen = [], Counter[str]()
    for index, cell in enumerate(cells):
        name = cell.strip(" \t\ufeff\xa0").replace("\0", "") or f"column{index + 1}"
        seen[name.casefold()] += 1
        names.append(name if seen[name.casefold()] == 1 else f"{name} ({seen[name.casefold()]})")
    return names


def _header_score(cells: Sequence[str]) -> tuple[int, int]:
    if any(cell.lstrip().startswith(("{", '"{')) for cell in cells):
        return 0, 0
    words = [cell for cell in map(str.strip, cells) if 0 < len(cell) < 80 and not _VALUE.fullmatch(cell)]
    values = sum(bool(_VALUE.fullmatch(cell.strip())) for cell in cells)
    familiar = sum(bool(_FIELD_WORDS.search(word)) for word in words)
    return (min(familiar, 2) if len(words) > 1 and values < 2 else 0), len(words) - values


def _is_common_width(lines: list[str], delimiter: str, width: int) -> bool:
    widths = Counter(len(cells) for _, cells in _rows(iter(lines), delimiter) if cells)
    return not widths or widths.most_common(1)[0][0] >= width


def _rows(lines: Iterator[str], delimiter: str, skip: int = 0) -> Iterator[tuple[int, list[str] | None]]:
    """Each row with its first line's number. Broken quoting costs that one line, given as None."""
    csv.field_size_limit(MAX_RECORD_BYTES)
    again: list[str] = []
    taken: list[str] = []
    lines = islice(lines, skip, None)

    def feed() -> Iterator[str]:
        while (line := again.pop() if again else next(lines, None)) is not None:
            taken.append(line)
            yield line.replace("\0", "")

    number = skip + 1
    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
                yield number, cells
                number += len(taken)
                taken.clear()
            return
        except csv.Error:
            yield number, None
            number += 1
            again.extend(reversed(taken[1:]))
            taken.clear()


# Excel workbooks

MAX_WORKBOOK_BYTES = 1 << 30  # unpacked


def sheets_as_csv(name: str, path: Path, scratch: Path, wanted: str | None) -> list[tuple[str, Path]]:
    """The wanted sheet, or else those with token counts, each with its name for messages."""
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > MAX_WORKBOOK_BYTES:
                raise InputError(
                    f"{name} is over the limit of {MAX_WORKBOOK_BYTES >> 30} GB once unpacked. Unpack it, "
                    "or save it as CSV."
                )
            sheets = _chosen_sheets(
                name, openpyxl.load_workbook(file, read_only=True, data_only=True), wanted
            )
            return [
                (f"{name} (sheet {sheet.title})", save(name, _csv_lines(sheet), scratch / f"sheet{index}"))
                for index, sheet in enumerate(sheets)
            ]
    except TracefitError:
        raise
    except Exception:  # the library passes on whatever its zip and XML parsers raise
        raise InputError(
            f"{name} is a zip archive, but not a complete .xlsx workbook. Unpack it, or save it as CSV."
        ) from None


def _chosen_sheets(name: str, book: Any, wanted: str | None) -> list[Any]:
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs state a size that is too small
    if wanted is not None:
        sheets = [sheet for sheet in book.worksheets if sheet.title.casefold() == wanted.casefold()]
        if not sheets:
            raise InputError(f"{name} has no sheet {wanted}. It has: {', '.join(book.sheetnames)}.")
        return sheets
    shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    headers = {sheet: header for sheet in shown if (header := _sheet_header(sheet))}
    sheets = list(headers) or [sheet for sheet in shown if any(map(any, islice(sheet.values, _TITLE_ROWS)))]
    if len(sheets) > 1 and len(set(headers.values())) != 1:
        raise InputError(
            f"{name} has sheets with different columns: {', '.join(sheet.title for sheet in sheets)}. "
            "Say which has a row for each request with --sheet NAME."
        )
    return sheets


def _sheet_header(sheet: Any) -> frozenset[str] | None:
    for row in islice(sheet.values, _TITLE_ROWS):
        cells = frozenset(cell.strip() for cell in row if isinstance(cell, str))
        if len({name.role for name in map(side_of, cells) if name}) == 2:
            return cells
    return None


def _csv_lines(sheet: Any) -> Iterator[bytes]:
    """A sheet as lines of CSV, padded with the empty last cells that a workbook leaves out."""
    width = max(map(len, islice(sheet.values, 4 * _TITLE_ROWS)), default=0)
    for row in sheet.rows:
        csv.writer(line := io.StringIO(), lineterminator="\n").writerow(
            [*map(_cell_value, row), *[""] * (width - len(row))]
        )
        yield line.getvalue().encode()


def _cell_value(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, datetime) and value.time() == time() and "h" not in cell.number_format.lower():
        return value.date()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value.replace("\r", " ").replace("\n", " ") if isinstance(value, str) else value

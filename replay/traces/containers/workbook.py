"""Excel workbooks. A sheet is written out as CSV, so that it reads as the same table saved as CSV would."""

import csv
import io
import warnings
import zipfile
from collections.abc import Iterator
from datetime import datetime, time, timedelta
from itertools import islice
from pathlib import Path
from typing import Any

from tracefit.replay.core.errors import InputError, TracefitError
from tracefit.replay.traces.sources import save
from tracefit.replay.traces.vocabulary import side_of

MAX_WORKBOOK_BYTES = 1 << 30  # unpacked
_TITLE_ROWS = 50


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
            sheets = _chosen(name, openpyxl.load_workbook(file, read_only=True, data_only=True), wanted)
            return [
                (f"{name} (sheet {sheet.title})", save(name, _lines(sheet), scratch / f"sheet{index}"))
                for index, sheet in enumerate(sheets)
            ]
    except TracefitError:
        raise
    except Exception:  # the library passes on whatever its zip and XML parsers raise
        raise InputError(
            f"{name} is a zip archive, but no whole .xlsx workbook. Unpack it, or save it as CSV."
        ) from None


def _chosen(name: str, book: Any, wanted: str | None) -> list[Any]:
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs state a size that is too small
    if wanted is not None:
        sheets = [sheet for sheet in book.worksheets if sheet.title.casefold() == wanted.casefold()]
        if not sheets:
            raise InputError(f"{name} has no sheet {wanted}. It has: {', '.join(book.sheetnames)}.")
        return sheets
    shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    headers = {sheet: header for sheet in shown if (header := _header(sheet))}
    sheets = list(headers) or [sheet for sheet in shown if any(map(any, islice(sheet.values, _TITLE_ROWS)))]
    if len(sheets) > 1 and len(set(headers.values())) != 1:
        raise InputError(
            f"{name} has sheets with different columns: {', '.join(sheet.title for sheet in sheets)}. "
            "Say which has a row for each request with --sheet NAME."
        )
    return sheets


def _header(sheet: Any) -> frozenset[str] | None:
    for row in islice(sheet.values, _TITLE_ROWS):
        cells = frozenset(cell.strip() for cell in row if isinstance(cell, str))
        if len({name.role for name in map(side_of, cells) if name}) == 2:
            return cells
    return None


def _lines(sheet: Any) -> Iterator[bytes]:
    """A row leaves out its empty last cells, which CSV has."""
    width = max(map(len, islice(sheet.values, 4 * _TITLE_ROWS)), default=0)
    for row in sheet.rows:
        csv.writer(line := io.StringIO(), lineterminator="\n").writerow(
            [*map(_text, row), *[""] * (width - len(row))]
        )
        yield line.getvalue().encode()


def _text(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, datetime) and value.time() == time() and "h" not in cell.number_format.lower():
        return value.date()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value.replace("\r", " ").replace("\n", " ") if isinstance(value, str) else value

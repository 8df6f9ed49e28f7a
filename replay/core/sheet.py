"""A small CSV file that a user keeps by hand, as a spreadsheet may have saved it."""

import csv
import io
import re
from collections.abc import Collection
from pathlib import Path

from tracefit.replay.core.errors import InputError

Line = tuple[int, dict[str, str]]  # its number, and its filled cells by column


def read_sheet(path: Path, text: str, needed: Collection[str]) -> tuple[list[str], list[Line]] | None:
    """The columns and the rows of `text`. Its header is the first line that names all that is `needed`."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise InputError(f"Cannot read {path}: {error}. Save it as a CSV file.") from None
        for index, (_, header) in enumerate(lines):
            names = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in header]
            if all(name in names for name in needed):
                if twice := next((name for name in names if name and names.count(name) > 1), None):
                    raise InputError(f"{path} has two columns named {twice}. Remove one.")
                body = ((line, cells) for line, cells in lines[index + 1 :] if any(cells) and cells != header)
                return names, [(line, _filled(path, line, names, cells)) for line, cells in body]
    return None


def _filled(path: Path, line: int, names: list[str], cells: list[str]) -> dict[str, str]:
    if any(cells[len(names) :]):
        raise InputError(f"{path}, line {line} has more cells than the header. Quote any that hold a comma.")
    return {name: cell for name, cell in zip(names, cells, strict=False) if name and cell}

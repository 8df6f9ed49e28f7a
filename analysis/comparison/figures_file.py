"""Reads the CSV of `tracefit compare`: `config,output_tok_s`, a row a position, in order."""

import csv
import re
from pathlib import Path

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.text import MIB, read_text

_MOST_CONFIGS = 200
_COLUMNS = ("config", "output_tok_s")
_PLAIN = re.compile(r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?")
_GROUPED = re.compile(r"\d{1,3}(,\d{3})+(\.\d*)?")
_SUMMING = re.compile(r"(grand |sub)?total:?|sum|mean|average", re.IGNORECASE)
_SWAP_MARKS = str.maketrans(".,", ",.")


def read_figures(path: Path) -> tuple[list[str], list[float]]:
    """The configs and their throughputs, from the file as a spreadsheet may have saved it."""
    rows = _rows(path)
    texts = [re.sub(r"[\s'’]", "", text) for _, _, text in rows]
    # The whole column must read one way: with a decimal point, or with a decimal comma.
    readings = [[_number(text) for text in texts], [_number(text.translate(_SWAP_MARKS)) for text in texts]]
    whole = [reading for reading in readings if all(reading)]
    if not whole:
        fewest_bad = min(readings, key=lambda reading: reading.count(0))
        line, _, text = rows[fewest_bad.index(0)]
        raise InputError(
            f"{path}, line {line}: {text[:40]!r} is not a throughput above 0. Correct it or remove the row."
        )
    if whole[0] != whole[-1] and any("," in text for text in texts):
        raise InputError(
            f"{path}: a comma in output_tok_s may mark thousands or decimals. Write the numbers as in 1632.4."
        )
    configs = [config for _, config, _ in rows]
    if "" in configs:
        raise InputError(f"{path}, line {rows[configs.index('')][0]}: the config is empty. Name it.")
    if configs and _SUMMING.fullmatch(configs[-1]) and configs.count(configs[-1]) == 1:
        raise InputError(
            f"{path}, line {rows[-1][0]}: {configs[-1]} looks like a sum of the rows. Remove it."
        )
    if not 2 <= len(set(configs)) <= _MOST_CONFIGS:
        raise InputError(
            f"{path} has {len(set(configs))} configs, and a comparison needs 2 to {_MOST_CONFIGS}."
        )
    if len({" ".join(name.lower().split()) for name in configs}) < len(set(configs)):
        raise InputError(f"{path} has configs whose names differ only in case or spaces. Spell each one way.")
    return configs, whole[0]


def _number(text: str) -> float:
    """0 for what is no number."""
    return float(text.replace(",", "")) if _PLAIN.fullmatch(text) or _GROUPED.fullmatch(text) else 0


def _rows(path: Path) -> list[tuple[int, str, str]]:
    text = read_text(path, MIB, "a CSV file with a row for each position: config,output_tok_s")
    for delimiter in ",;\t|":
        reader = csv.reader(text.splitlines(), delimiter=delimiter, skipinitialspace=True)
        try:
            table = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error:
            continue
        for start, (_, header) in enumerate(table):
            names = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in header]
            if all(column in names for column in _COLUMNS):
                body = [(line, cells) for line, cells in table[start + 1 :] if any(cells) and cells != header]
                if long := next((line for line, cells in body if any(cells[len(names) :])), None):
                    raise InputError(
                        f"{path}, line {long}: it has more cells than the header. Quote a number that "
                        "holds a comma."
                    )
                config, value = (names.index(column) for column in _COLUMNS)
                padded = [(line, cells + [""] * len(names)) for line, cells in body]
                return [(line, cells[config], cells[value]) for line, cells in padded]
    raise InputError(
        f"{path} has no header with the columns config and output_tok_s. Add one, then a row a position."
    )

"""The store's own diagnostics, and how any diagnostic is kept."""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import polars as pl

from tracefit.analysis.store.store import Store
from tracefit.replay.core.diagnostic import Diagnostic, Rule, as_diagnostic

TOKEN_TIMES_DROPPED = Rule(
    "token_times_dropped",
    "info",
    "The run's token times were dropped to save space, so `tokens` has none of its rows.",
    "Its requests and its summary are still complete.",
)
RUN_ROWS_LOST = Rule(
    "run_rows_lost",
    "error",
    "Some of the run's stored rows were lost to damage, so only its summary is complete.",
    "Run it again, or delete it.",
)
RUN_ROWS_ERASED = Rule(
    "run_rows_erased",
    "warning",
    "Requests of the run were erased. Its summary and its cost still cover them, and the views with a row "
    "for each request or token do not.",
    "To judge it by another SLO, explain it or calibrate on it, run it again.",
)
JOURNAL_UNREADABLE = Rule(
    "journal_unreadable",
    "error",
    "The run was killed and its journal could not be read, so its last requests are missing.",
    "Run it again, or delete it.",
)
TRACE_ROWS_LOST = Rule(
    "trace_rows_lost",
    "warning",
    "{lost:,} of the trace's {requests:,} requests were lost to damage, so the real traffic was heavier.",
    "If you find their logs, append them.",
)


def _record(message: str) -> dict[str, str]:
    found = as_diagnostic(message)
    kept = {"code": found.code, "severity": found.severity, "message": str(found), "remedy": found.remedy}
    return kept | {"values": json.dumps(found.values, default=str)}


def as_columns(warnings: Iterable[str]) -> dict[str, list[Any]]:
    """The columns `warnings` and `diagnostics` of a record. Each message is kept once."""
    records = [_record(message) for message in dict.fromkeys(warnings)]
    return {"warnings": [record["message"] for record in records], "diagnostics": records}


def from_record(record: Mapping[str, str]) -> Diagnostic:
    """A row of the view `diagnostics`, or an item of such a column."""
    severity: Any = record["severity"]
    return Diagnostic(
        record["message"], record["code"], severity, record["remedy"], json.loads(record["values"])
    )


def from_columns(row: Mapping[str, Any]) -> list[Diagnostic]:
    """The reverse of `as_columns`."""
    if row["diagnostics"] is None:
        return [from_released_text(message) for message in row["warnings"] or ()]
    return [from_record(record) for record in row["diagnostics"]]


def from_released_text(message: str) -> Diagnostic:
    """The migration of a diagnostic that an earlier release stored as a sentence alone."""
    for severity, sentences in _released_sentences().items():
        for code, sentence in sentences.items():
            if match := re.match(".*?".join(map(re.escape, sentence.split("{}"))), message, re.DOTALL):
                return Diagnostic(message, code, severity, message[match.end() :].strip())
    return Diagnostic(message)


@cache
def _released_sentences() -> dict[Any, dict[str, str]]:
    return tomllib.loads(Path(__file__).with_name("released_diagnostics.toml").read_text(encoding="utf-8"))


def of_runs(store: Store, run_ids: Iterable[str]) -> dict[str, list[Diagnostic]]:
    """Each run's diagnostics."""
    found: dict[str, list[Diagnostic]] = {run_id: [] for run_id in run_ids}
    for row in store.query("FROM diagnostics WHERE list_contains(?, run_id)", [[*found]]).to_dicts():
        found[row["run_id"]].append(from_record(row))
    return found


def with_codes(store: Store, run_id: str, messages: Iterable[str]) -> list[Diagnostic]:
    """A run's `warnings`, as the records that they are the messages of."""
    records = {str(each): each for each in of_runs(store, [run_id])[run_id]}
    return [records.get(message) or from_released_text(message) for message in messages]


def add(store: Store, found: Iterable[tuple[str, str]]) -> None:
    """Give runs that are already stored more diagnostics: pairs of a run's id and a message."""
    store.append("diagnostics", as_rows(found))


def as_rows(found: Iterable[tuple[str, str]]) -> pl.DataFrame:
    return pl.DataFrame([{"run_id": run_id} | _record(text) for run_id, text in found])

"""Records that add up other requests: usage reports, running totals, and a spreadsheet's last row."""

import re
from collections import defaultdict
from itertools import pairwise
from math import gcd

import numpy as np

from tracefit.replay.core.diagnostic import Diagnostic
from tracefit.replay.core.errors import InputError
from tracefit.replay.traces import diagnostics
from tracefit.replay.traces.formats import mapping, usage
from tracefit.replay.traces.formats.base import NO_USAGE, ZERO_TOKENS, Fields
from tracefit.replay.traces.staging import DUPLICATE, NEW, TOTAL_ROW, Staging
from tracefit.replay.traces.table import SAMPLE_RECORDS
from tracefit.replay.traces.vocabulary import words

_COUNTED = "prompt_tokens > 0 AND output_tokens > 0"
SHEET_ROWS = 1 << 20  # the most that a spreadsheet holds
_MINUTE_US = 60_000_000
_LEAST_STEPS, _LEAST_NAMED_STEPS = 6, 2  # that show running totals, without and with `total` in their name


def refuse_buckets(staging: Staging, name: str, first_row: int, size: int) -> None:
    """A usage report that does not count its requests still shows by its periods or its sizes."""
    width = "logged_e2e_ms" if "logged_e2e_ms" in staging.columns else "NULL"
    rows, on_minutes, on_hours, widths, width_ms, prompt, output = staging.one(
        f"SELECT count(*), bool_and(t_us % {_MINUTE_US} = 0), bool_and(t_us % {60 * _MINUTE_US} = 0), "
        f"count(DISTINCT {width}), min({width}), median(prompt_tokens), median(output_tokens) FROM staged "
        f"WHERE rowid BETWEEN {first_row} AND {first_row + min(size, SAMPLE_RECORDS) - 1} AND skip IS NULL"
    )
    if not rows:
        return
    if on_minutes and widths == 1 and width_ms and width_ms % 60_000 == 0:
        raise mapping.sums_refused(name, f"each covers {width_ms / 60_000:,.0f} whole minutes")
    if prompt > 2e6 or output > 2e5 or (on_hours and rows > 1 and (prompt > 5e4 or output > 8e3)):
        raise mapping.sums_refused(
            name, f"a typical one has {prompt:,.0f} prompt and {output:,.0f} output tokens"
        )


def refuse_scrapes(staging: Staging, name: str, fields: Fields, *, are_counters: bool) -> None:
    """A server's metrics show by their names, or as counters or large sums read at a fixed period."""
    column = fields.columns.get("prompt_tokens", "")
    rows = staging.db.sql(
        f"SELECT t_us, output_tokens FROM staged WHERE {NEW} AND t_us IS NOT NULL LIMIT {SAMPLE_RECORDS}"
    ).fetchnumpy()
    gaps_s = np.diff(np.unique(rows["t_us"])) / 1e6
    period_s = round(float(np.median(gaps_s))) if len(gaps_s) >= _LEAST_STEPS else 0
    periodic = period_s and np.mean(abs(gaps_s - period_s) < 0.05 * period_s) > 0.9
    named = re.search(r"_tokens_(total|sum)$", column)
    summed = periodic and period_s % 5 == 0 and (are_counters or np.median(rows["output_tokens"]) > 8e3)
    if (
        re.search(r"(vllm|sglang)[:_]\w+_(total|sum)\b", column)
        or summed
        or (periodic and named and are_counters)
    ):
        raise InputError(
            f"{name} holds scrapes of a server's metrics, not requests: each value of {column} is the sum of "
            "many requests. Use a log with a row for each request, such as your gateway's. If each record is "
            f"one request after all, add:\n  {mapping.map_line({'requests': mapping.NONE})}"
        )


def skip_total_row(staging: Staging, file: int) -> None:
    """The last row, if it is the sum of four or more above it."""
    rows = f"FROM staged WHERE file = {file}"
    staging.run(
        f"UPDATE staged SET skip = '{TOTAL_ROW}' WHERE rowid = (SELECT max(rowid) {rows} AND {_COUNTED}) "
        "AND [prompt_tokens, output_tokens] = "
        f"(SELECT [sum(prompt_tokens) / 2, sum(output_tokens) / 2] {rows} HAVING count(prompt_tokens) > 4)"
    )


def skip_unmoved(staging: Staging) -> None:
    """A running total that stands still beside a request's own counts shows that they come again."""
    if "running_total" in staging.columns:
        staging.run(
            f"UPDATE staged SET skip = '{DUPLICATE}' WHERE rowid IN (SELECT rowid FROM staged "
            "WHERE skip IS NULL AND file >= 0 QUALIFY [running_total, prompt_tokens, output_tokens] = "
            "lag([running_total, prompt_tokens, output_tokens]) OVER (PARTITION BY file ORDER BY rowid) "
            "AND running_total IS NOT NULL)"
        )


def to_differences(staging: Staging, fields: Fields, *, guessed: bool, before: bool) -> list[Diagnostic]:
    """Turn running totals into requests: if told, if the trace had them `before`, or on the evidence."""
    told = {"running": True, "own": False, None: None}[staging.options.counts]
    name = " ".join(words(fields.columns.get("prompt_tokens", "")))
    sure = told or (guessed and (before or bool(usage.CUMULATIVE.search(name))))
    if told is False or not (told or guessed) or "running_total" in fields.columns:
        return []
    names: list[str] = [column for column in ("session", "tenant", "model") if column in staging.columns]
    choices = [names[:count] for count in range("session" in names, len(names) + 1)]
    steps, keys = max(((_rising_steps(staging, keys), keys) for keys in choices), key=lambda pair: pair[0])
    if not sure and steps < (_LEAST_NAMED_STEPS if usage.MAYBE_CUMULATIVE.search(name) else _LEAST_STEPS):
        return []
    _subtract(staging, keys)
    return [] if told else [diagnostics.RUNNING_TOTALS()]


def _series(keys: list[str]) -> str:
    """A counter belongs to a session, or else to its file."""
    return ", ".join(["if(session IS NULL, file, 0)" if "session" in keys else "file", *keys])


def _rising_steps(staging: Staging, keys: list[str]) -> int:
    """How often both counts rise from a record to the next, if they do little else."""
    series = defaultdict(list)
    for key, prompt, output in staging.db.execute(
        f"SELECT hash({_series(keys)}), prompt_tokens, output_tokens FROM "
        f"(SELECT rowid AS position, * FROM staged WHERE file >= 0 AND {_COUNTED} LIMIT {SAMPLE_RECORDS}) "
        "ORDER BY t_us, position"
    ).fetchall():
        series[key].append((prompt, output))
    steps = [(b[0] - a[0], b[1] - a[1]) for rows in series.values() for a, b in pairwise(rows) if a != b]
    rising = [step for step in steps if min(step) > 0]
    restarts = sum(max(step) < 0 for step in steps)
    if not rising or len(rising) + min(restarts, len(steps) // 10) < len(steps):
        return 0
    # A sweep of lengths rises too, but by even or doubling steps.
    planned = any(2 * len(set(side)) <= min(len(side), 20) for side in zip(*rising, strict=True))
    return (
        0
        if planned or (len(rising) > 2 and gcd(*(size for step in rising for size in step)) > 1)
        else len(rising)
    )


def _subtract(staging: Staging, keys: list[str]) -> None:
    """A counter that fell began again. A series' first total includes what the trace already has of it.

    If what is left of that total is far more than any later step, it began before the log did.
    """
    staging.require("cached_tokens")
    stored = "".join(f" AND {key} IS NOT DISTINCT FROM total.{key}" for key in keys)
    stored = f"FROM staged WHERE file < 0 AND t_us < total.t_us{stored}"

    def each(sql: str) -> str:
        return ", ".join(sql.replace("@", side) for side in ("prompt", "output", "cached"))

    staging.run(f"""
        WITH totals AS (
            SELECT *, {each("lag(@_tokens) OVER series AS @_before")}, prompt_before IS NULL AS opens
            FROM (SELECT rowid AS position, * FROM staged WHERE file >= 0 AND {_COUNTED})
            WINDOW series AS (PARTITION BY {_series(keys)} ORDER BY t_us, position)
        ), steps AS (
            SELECT position, opens, prompt_tokens < prompt_before OR output_tokens < output_before AS fell,
                {each("@_tokens - if(fell, 0, coalesce(@_before, 0)) AS @")}
            FROM (
                FROM totals WHERE NOT opens
                UNION ALL
                SELECT * REPLACE ({each(f"(SELECT sum(@_tokens) {stored}) AS @_before")})
                FROM totals AS total WHERE opens)
        ), largest AS (
            SELECT max(prompt) AS prompts, max(output) AS outputs FROM steps WHERE NOT opens
            HAVING count(*) > 1
        )
        UPDATE staged SET {each("@_tokens = if(@ >= 0, @, NULL)")}, skip = coalesce(skip, CASE
            WHEN prompt = 0 AND output = 0 THEN '{DUPLICATE}'
            WHEN least(prompt, output) = 0 THEN '{ZERO_TOKENS}'
            WHEN opens AND prompt > 3 * prompts AND output > 3 * outputs THEN '{NO_USAGE}' END)
        FROM steps LEFT JOIN largest ON true WHERE staged.rowid = position""")

"""Counting each request once, in any format: within a file, across files, and against the stored trace.

Three kinds of record would make the count wrong: those that repeat a request, those that add up other
requests, and those of requests that were not served, which were still demand.
"""

import re
from collections import defaultdict
from itertools import pairwise
from math import gcd

import numpy as np
import pyarrow as pa

from tracefit.replay.core.diagnostic import Diagnostic
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.sql import literal
from tracefit.replay.traces import diagnostics
from tracefit.replay.traces.formats import mapping, usage
from tracefit.replay.traces.formats.mapping import FAILED, NOT_GENERATION, WRAPPER, ZERO_TOKENS, Fields
from tracefit.replay.traces.staging import DUPLICATE, NEW, TOTAL_ROW, Staging, span_key
from tracefit.replay.traces.table import SAMPLE_RECORDS
from tracefit.replay.traces.trace import CANCELLED, CLOCK_SAMPLE_ROWS, NO_USAGE, REJECTED, tick_us
from tracefit.replay.traces.vocabulary import words

_MAX_DEPTH = 32
_LINKS_AT_ONCE = 500_000  # lists are built in memory
_HASHES_AT_ONCE = 6_000_000
_SHORT_ID = 12  # such an id may start again in each file, so the prompts must match too
_LONGEST_REPLY_US = 600_000_000
_SAME_START_US = 1_000_000
_MOST_COPIES = 20  # of one record under its id
_FIRST_CHUNK_TOKENS = 8  # a stream's first event may state so many
_FINE_TICK_US = 1000
_NUMBERED = "strlen(log_id) < 10 AND try_cast(log_id AS BIGINT) IS NOT NULL"  # a row number

# Each request, under the key of its span, and the spans that it is known to have run in.
_CALLS = f"""
CREATE OR REPLACE TABLE keyed AS
    SELECT rowid AS position, coalesce(node, lineage[1], {span_key("log_id")}) AS id, file, t_us,
        logged_e2e_ms, prompt_tokens::BIGINT AS prompt, output_tokens::BIGINT AS output
    FROM staged WHERE skip IS NULL AND (node IS NOT NULL OR file < 0);
CREATE OR REPLACE TABLE calls AS FROM keyed
    WHERE position IN (SELECT arg_min(position, file) FROM keyed WHERE id IS NOT NULL GROUP BY id);
DROP TABLE keyed;
CREATE TABLE links AS SELECT node, min(parent) AS parent FROM staged WHERE parent <> node GROUP BY 1;
CREATE OR REPLACE TABLE above AS
    SELECT id, id AS ancestor, 1 AS depth FROM calls
    UNION ALL
    SELECT id, unnest(lineage[2:]), generate_subscripts(lineage[2:], 1) + 1
    FROM staged JOIN calls ON position = staged.rowid WHERE len(lineage) > 1"""
# A level at a time, since a recursive query cannot spill to disk.
_CLIMB = """
INSERT INTO above SELECT id, parent, depth + 1 FROM above JOIN links ON node = ancestor
WHERE depth = {depth} AND parent <> id AND id NOT IN (SELECT id FROM above WHERE depth = {depth} + 1)"""

# A span repeats the calls in it if it has the counts of one of them, or their sum. Two libraries may count
# one call differently, so for calls inside it, an equal output or counts within a quarter are enough.
_AROUND = """
CREATE OR REPLACE TABLE around AS
    WITH inner_calls AS (SELECT *, id NOT IN (SELECT ancestor FROM above) AS innermost FROM calls)
    SELECT span.id, span.file, bool_or(call.file < 0) AS has_stored_calls,
        bool_or({nested} OR call.t_us <= span.t_us + span.logged_e2e_ms * 1e3) AS inside,
        sum(call.prompt) FILTER (innermost) / span.prompt AS prompts,
        sum(call.output) FILTER (innermost) / span.output AS outputs,
        bool_or((call.prompt, call.output) = (span.prompt, span.output))
            OR (prompts = 1 AND outputs = 1) AS equal,
        outputs = 1 OR greatest(abs(prompts - 1), abs(outputs - 1)) < 0.25 AS near,
        coalesce(if(inside IS NULL, equal, inside AND (equal OR near)), false) AS repeats
    FROM calls AS span JOIN above ON ancestor = span.id JOIN inner_calls AS call ON call.id = above.id
    GROUP BY span.id, span.file, span.prompt, span.output"""

_SKIP_WRAPPERS = f"""
UPDATE staged SET skip = '{WRAPPER}' WHERE file >= 0 AND CASE
    WHEN skip IS NULL THEN node IN (SELECT id FROM around WHERE repeats AND file >= 0)
    WHEN skip = '{NO_USAGE}' OR (skip = '{NOT_GENERATION}' AND output_tokens > 0)
        THEN node IN (SELECT ancestor FROM above) END;
-- A stored span leaves once the calls in it are all there.
UPDATE staged SET skip = '{WRAPPER}' WHERE rowid IN (
    SELECT position FROM calls JOIN around USING (id) WHERE calls.file < 0 AND repeats AND has_stored_calls);
-- If the trace has none of them, the span stands for them, and it is they that come again.
UPDATE staged SET skip = '{DUPLICATE}' WHERE {NEW} AND node IN (
    SELECT id FROM calls WHERE file < 0
    UNION ALL
    SELECT above.id FROM above JOIN around ON around.id = ancestor
    WHERE file < 0 AND NOT has_stored_calls AND (repeats OR (inside AND greatest(prompts, outputs) <= 1)))"""
_NOTE_LINEAGE = f"""
UPDATE staged SET lineage = found.lineage FROM (
    SELECT id, list_prepend(id, list(ancestor ORDER BY depth)) AS lineage
    FROM above WHERE {{part}} GROUP BY id
) AS found WHERE {NEW} AND node = id"""

# The records of one request agree on its prompt and its start, and its output only grows.
_REUSED_IDS = f"""
CREATE OR REPLACE TABLE reused AS SELECT log_id FROM (
    SELECT log_id, count(DISTINCT prompt_tokens) AS prompts, count(DISTINCT output_tokens) AS outputs,
        count(DISTINCT logged_us) AS times, max(logged_us) - min(logged_us) AS span_us,
        arg_max(output_tokens, (logged_us, output_tokens)) < max(output_tokens) AS shrinks,
        max(logged_us) > min(logged_us + logged_e2e_ms * 1e3) + {_SAME_START_US} AS one_after_another
    FROM suspects GROUP BY log_id, key
) WHERE prompts > 2
    OR (prompts > 1 AND (times = 0 OR (times > 1 AND outputs > 1) OR span_us > {_SAME_START_US}))
    OR (outputs > 1 AND span_us > {_LONGEST_REPLY_US}) OR shrinks OR one_after_another
    OR times > outputs + {_MOST_COPIES};
DELETE FROM suspects WHERE log_id IN (FROM reused)"""

# A record with the time of an earlier one corrects it, if its prompt differs or a later file has it.
# Otherwise the record with the most output is the finished one. The first time is the arrival.
_CHOOSE_FINISHED = f"""
CREATE OR REPLACE TABLE finished AS
    WITH judged AS (
        SELECT *, min(logged_us) OVER same AS first_us, CASE
            WHEN first_us <> max(logged_us) OVER same THEN NULL
            WHEN min(prompt_tokens) OVER same <> max(prompt_tokens) OVER same THEN [file, position]
            WHEN output_tokens > {_FIRST_CHUNK_TOKENS} THEN [file, 0] END AS recency
        FROM suspects WINDOW same AS (PARTITION BY key)
    ), ranked AS (
        SELECT *, (prompt_tokens, output_tokens) = first_value((prompt_tokens, output_tokens)) OVER (
            PARTITION BY key ORDER BY recency DESC NULLS LAST, output_tokens DESC, file, position) AS is_final
        FROM judged
    )
    SELECT position, first_us - logged_us AS shift_us,
        row_number() OVER (PARTITION BY key ORDER BY is_final DESC, file, position) = 1 AS is_kept,
        NOT is_final AND (file < 0 OR recency[2] > 0) AS is_corrected
    FROM ranked;
UPDATE staged SET skip = if(is_kept, NULL, '{DUPLICATE}'),
    t_us = t_us + if(is_kept AND file >= 0, shift_us, 0)
FROM finished WHERE staged.rowid = position"""

# Rows with one time and prompt but different outputs show a client that sends a prompt several times.
_COPIES = """
SELECT coalesce(sum(copies), 0), count(*) - count(DISTINCT (t_us, prompt_tokens)) FROM (
    SELECT any_value(t_us) AS t_us, any_value(prompt_tokens) AS prompt_tokens, count(*) - 1 AS copies
    FROM suspects GROUP BY content)"""

# Real logs repeat rows, so a row is kept as often as the side, such as the file, that holds it most.
_KEEP_MOST = f"""
UPDATE staged SET skip = '{DUPLICATE}' WHERE file >= 0 AND rowid IN (
    SELECT position
    FROM (SELECT *, row_number() OVER (PARTITION BY key, side ORDER BY file, position) AS copy FROM suspects)
    QUALIFY row_number() OVER (PARTITION BY key, copy ORDER BY file, position) > 1)"""


def name_spans(staging: Staging) -> None:
    """Make spans again of requests that another store has ingested."""
    if "lineage" in staging.columns:
        staging.require("node", "parent")
        staging.run("UPDATE staged SET node = lineage[1], parent = lineage[2]")


def drop_wrappers(staging: Staging, *, nested: bool) -> list[Diagnostic]:
    """Skip spans that repeat the calls in them. Unless `nested`, a parent may be only the turn before."""
    if "node" not in staging.columns:
        return []
    staging.require("parent", "lineage", "log_id", "logged_e2e_ms")
    staging.run(_CALLS)
    for depth in range(1, _MAX_DEPTH):
        staging.run(_CLIMB.format(depth=depth))
        if staging.one("SELECT coalesce(max(depth), 0) FROM above")[0] <= depth:
            break
    staging.run("DELETE FROM above WHERE depth = 1; DROP TABLE links")
    staging.run(_AROUND.format(nested=nested))
    staging.run(_SKIP_WRAPPERS)
    parts = staging.one("SELECT count(*) FROM above")[0] // _LINKS_AT_ONCE + 1
    for part in range(parts):
        staging.run(_NOTE_LINEAGE.format(part=f"id % {parts} = {part}"))
    staging.run(f"UPDATE staged SET lineage = [node] WHERE {NEW} AND lineage IS NULL AND node IS NOT NULL")
    (kept,) = staging.one("SELECT count(*) FROM around WHERE inside AND NOT repeats AND file >= 0")
    staging.run("DROP TABLE calls; DROP TABLE above; DROP TABLE around")
    return [diagnostics.NESTED_CALLS(count=kept)] if kept else []


def drop_repeats(staging: Staging, *, several_files: bool) -> list[Diagnostic]:
    """Skip requests that came before: by their id, and without one that is theirs alone by their content."""
    logged, content = _logged_time(staging), _content(staging)
    has_ids, corrected = "log_id" in staging.columns, 0
    staging.run("CREATE OR REPLACE TABLE reused (log_id VARCHAR)")
    if has_ids:
        short = f"strlen(log_id) < {_SHORT_ID}"
        key = f"log_id, CASE WHEN {_NUMBERED} THEN hash({content}) WHEN {short} THEN prompt_tokens END"
        duration = "logged_e2e_ms" if "logged_e2e_ms" in staging.columns else "NULL AS logged_e2e_ms"
        columns = f"log_id, {logged} AS logged_us, prompt_tokens, output_tokens, {duration}"
        if _suspects(staging, key, "log_id IS NOT NULL", columns, hashed="log_id"):
            staging.run(_REUSED_IDS)
            staging.run(_CHOOSE_FINISHED)
            (corrected,) = staging.one("SELECT count(*) FROM finished WHERE is_corrected")
    no_id = "(log_id IS NULL OR log_id IN (FROM reused))" if has_ids else "true"
    if several_files and _suspects(staging, content, no_id, "file AS side"):
        staging.run(_KEEP_MOST)
    mixed = "SELECT count(log_id) NOT IN (0, count(*)) FROM staged WHERE skip IS NULL"
    if several_files and has_ids and staging.one(mixed)[0]:  # one copy was read with its id, one without
        _suspects(
            staging, f"{logged}, prompt_tokens, output_tokens", "t_us IS NOT NULL", "log_id IS NULL AS side"
        )
        staging.run(_KEEP_MOST)
    return [diagnostics.CORRECTED(count=corrected)] if corrected else []


def drop_copies(staging: Staging, *, guessed: bool) -> list[Diagnostic]:
    """Skip rows that have the time and the content of another, where that cannot be chance.

    It can be if the clock is coarse or lengths hardly vary. Rows with different ids are one request only if
    there are two of them, and such pairs are common or their ids are of two kinds.
    """
    told, logged = staging.options.repeats, _logged_time(staging)
    log_id = "log_id" if "log_id" in staging.columns else "NULL::VARCHAR AS log_id"
    columns = f"{logged} AS t_us, prompt_tokens, hash({_content(staging)}) AS content, {log_id}"
    if told == "keep" or not _suspects(staging, f"{logged}, prompt_tokens", "t_us IS NOT NULL", columns):
        return []
    copies, parallel = staging.one(_COPIES)
    sample = staging.db.sql(
        f"SELECT DISTINCT * FROM (SELECT {logged} AS t_us, prompt_tokens, output_tokens FROM staged "
        f"WHERE skip IS NULL AND t_us IS NOT NULL LIMIT {CLOCK_SAMPLE_ROWS})"
    ).pl()
    (rows,) = staging.one(f"SELECT count(*) FROM staged WHERE {NEW}")
    varied = sample.height >= 5 and sample.n_unique(["prompt_tokens", "output_tokens"]) > sample.height / 4
    if not (told or (varied and copies > parallel)):
        return []
    is_fine = tick_us(sample["t_us"].to_numpy()) <= _FINE_TICK_US
    common = copies >= max(5, 0.05 * rows)
    if not (told or is_fine or (guessed and common)):
        return []
    kinds = "count(DISTINCT regexp_extract(log_id, '^[A-Za-z]+[-_]')) OVER same"
    (dropped,) = staging.one(f"""
        UPDATE staged SET skip = '{DUPLICATE}' WHERE file >= 0 AND rowid IN (
            SELECT position FROM suspects WINDOW same AS (PARTITION BY content)
            QUALIFY row_number() OVER (same ORDER BY file, position) > 1
                AND ({bool(told)} OR count(DISTINCT log_id) OVER same < 2
                    OR ({is_fine} AND count(*) OVER same = 2 AND ({common} OR {kinds} = 2))))""")
    if dropped and not (told or is_fine):
        raise InputError(
            f"{dropped:,} of {rows:,} rows have the time and the token counts of another row. The log's "
            "clock is too coarse to show whether they are duplicates or separate requests. Add --repeats "
            "drop or --repeats keep, or name a column of request ids with --map id=COLUMN."
        )
    return [diagnostics.COPIES_DROPPED(count=dropped)] if dropped and not told else []


def drop_unserved_repeats(staging: Staging, *, several_files: bool) -> None:
    """Leave out unserved records whose request is there already, as served or as another such record."""
    unserved, no_id = "outcome IS NOT NULL", "true"
    if "log_id" in staging.columns:
        # An id that very many of these records have is a placeholder.
        staging.run(
            f"INSERT INTO reused SELECT log_id FROM staged WHERE outcome <> '{NO_USAGE}' "
            f"AND log_id IS NOT NULL GROUP BY 1 HAVING count(DISTINCT t_us) > {_MOST_COPIES}"
        )
        no_id = f"(log_id IS NULL OR log_id IN (FROM reused) OR ({_NUMBERED}))"
        # A stored one keeps its outcome, since it must leave the trace's totals as it entered them.
        staging.run(f"""
            UPDATE staged SET outcome = if(file < 0, outcome, NULL), skip = if(file < 0, '{DUPLICATE}', skip)
            WHERE rowid IN (
                SELECT rowid FROM staged
                WHERE (skip IS NULL OR {unserved}) AND NOT {no_id}
                    AND log_id IN (SELECT log_id FROM staged WHERE {unserved})
                QUALIFY {unserved} AND row_number() OVER (
                    PARTITION BY log_id ORDER BY {unserved}, outcome = '{NO_USAGE}', file, t_us, rowid
                ) > 1)""")
    if several_files:
        staging.run(f"""
            UPDATE staged SET outcome = NULL WHERE file >= 0 AND rowid IN (
                SELECT position FROM (
                    SELECT rowid AS position, file, hash({_content(staging)}, outcome) AS key,
                        row_number() OVER (PARTITION BY key, file ORDER BY rowid) AS copy
                    FROM staged WHERE {unserved} AND {no_id})
                QUALIFY row_number() OVER (PARTITION BY key, copy ORDER BY file, position) > 1)""")


def date_by_first_record(staging: Staging) -> None:
    """Move each arrival to the request's first record, which may have no counts yet."""
    if "log_id" in staging.columns:
        staging.run(f"""
            UPDATE staged SET t_us = first_us FROM (
                SELECT log_id AS id, min(t_us) AS first_us FROM staged
                WHERE skip IN ('{NO_USAGE}', '{NOT_GENERATION}', '{ZERO_TOKENS}') GROUP BY 1
            ) WHERE {NEW} AND log_id = id AND strlen(id) >= {_SHORT_ID}
                AND t_us - first_us BETWEEN 1 AND {_LONGEST_REPLY_US}""")


def drop_look_alikes(staging: Staging) -> list[Diagnostic]:
    """Find copies that no id ties together: lengths that vary, yet often equal those just before."""
    first = f"SELECT rowid AS position, * FROM staged WHERE {NEW} LIMIT {SAMPLE_RECORDS}"
    query = f"SELECT prompt_tokens, output_tokens FROM ({first}) ORDER BY t_us, position"
    rows = staging.db.execute(query).fetchall()
    alike, kinds = sum(a == b for a, b in pairwise(rows)), len({output for _, output in rows})
    told = staging.options.repeats
    if told == "keep" or alike < max(2, 0.15 * len(rows)) or kinds < max(4, min(len(rows) / 8, 50)):
        return []
    if told == "drop":
        staging.run(f"""
            UPDATE staged SET skip = '{DUPLICATE}' WHERE file >= 0 AND rowid IN (
                SELECT rowid FROM staged WHERE skip IS NULL QUALIFY (prompt_tokens, output_tokens)
                    = lag((prompt_tokens, output_tokens)) OVER (ORDER BY t_us, file, rowid))""")
        return []
    if "log_id" in staging.columns:  # by the log's own word they are separate requests
        return [diagnostics.LOOKS_REPEATED(share=alike / len(rows))]
    raise InputError(
        f"{alike / len(rows):.0%} of the log's first rows have the token counts of the row before, though "
        "lengths vary, so a request may be logged several times. Name a column of request ids with --map "
        "id=COLUMN, or add --repeats drop or --repeats keep."
    )


def _logged_time(staging: Staging) -> str:
    return "t_us - coalesce(jitter_us, 0)" if "jitter_us" in staging.columns else "t_us"


def _content(staging: Staging) -> str:
    names = [name for name in ("tenant", "model", "session", "hash_ids") if name in staging.columns]
    return ", ".join([_logged_time(staging), "prompt_tokens", "output_tokens", *names])


def _suspects(staging: Staging, key: str, condition: str, columns: str, hashed: str = "") -> int:
    """Rows whose key may repeat. Hashes find them cheaply, and the key itself then decides."""
    usable, hashed = f"FROM staged WHERE skip IS NULL AND {condition}", f"hash({hashed or key})"
    parts, repeated = staging.rows // _HASHES_AT_ONCE + 1, []
    for part in range(parts):  # sorting them takes a fraction of the time of GROUP BY
        chosen = f" AND {hashed} % {parts} = {part}" if parts > 1 else ""
        hashes = staging.db.execute(f"SELECT {hashed} AS hash {usable}{chosen}").fetchnumpy()["hash"]
        hashes.sort()
        repeated.append(hashes[1:][hashes[1:] == hashes[:-1]])
    staging.db.register("repeated", pa.table({"hash": np.concatenate(repeated)}))
    found: int = staging.one(
        f"CREATE OR REPLACE TABLE suspects AS SELECT rowid AS position, file, {columns}, "
        f"to_json(row({key}))::VARCHAR AS key {usable} AND {hashed} IN (FROM repeated)"
    )[0]
    return found


# Records that add up other requests: usage reports, running totals, and a spreadsheet's last row

_COUNTED = "prompt_tokens > 0 AND output_tokens > 0"
SHEET_ROWS = 1 << 20  # the most that a spreadsheet holds
_MINUTE_US = 60_000_000
_LEAST_STEPS, _LEAST_NAMED_STEPS = 6, 2  # that show running totals, without and with `total` in their name


def refuse_buckets(staging: Staging, name: str, first_row: int, size: int) -> None:
    """Refuse a usage report that shows only by its periods or by the size of its counts."""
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
    """Refuse scrapes of a server's metrics, known by their names or by counters at a fixed period."""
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
    """Skip the last row if it is the sum of four or more rows above it."""
    rows = f"FROM staged WHERE file = {file}"
    staging.run(
        f"UPDATE staged SET skip = '{TOTAL_ROW}' WHERE rowid = (SELECT max(rowid) {rows} AND {_COUNTED}) "
        "AND [prompt_tokens, output_tokens] = "
        f"(SELECT [sum(prompt_tokens) / 2, sum(output_tokens) / 2] {rows} HAVING count(prompt_tokens) > 4)"
    )


def skip_unmoved(staging: Staging) -> None:
    """Skip a record whose running total has not moved, since it repeats the one before."""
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
    """The columns that identify one counter. A counter belongs to a session, or else to its file."""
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


# Requests that were cancelled, turned away or logged with no usage

_UNSERVED = "outcome IS NOT NULL"


def mark_unserved(staging: Staging, *, timed: bool) -> None:
    """Give these records their `outcome`. A count that the log does not know becomes null."""
    outcomes = {FAILED: "failure"} if "failure" in staging.columns else {}
    if "running_total" not in staging.columns:  # a later total covers a record that has no counts
        outcomes |= dict.fromkeys((NO_USAGE, ZERO_TOKENS), f"'{NO_USAGE}'")
    cases = " ".join(f"WHEN '{reason}' THEN {outcome}" for reason, outcome in outcomes.items())
    outcome = f"CASE skip {cases} END" if cases else "NULL"
    records = f"file >= 0 AND skip IS NOT NULL AND {outcome} IS NOT NULL"
    if not staging.one(f"SELECT count(*) FROM staged WHERE {records}")[0]:
        return
    staging.require("outcome")
    # A record that has both counts and is still without usage counts characters, or is a running total.
    unusable = f"skip = '{NO_USAGE}' AND prompt_tokens > 0 AND output_tokens > 0"
    staging.run(f"""
        UPDATE staged SET outcome = {outcome},
            prompt_tokens = if(prompt_tokens > 0 AND ({unusable}) IS NOT true, prompt_tokens, NULL),
            output_tokens = CASE
                WHEN {unusable} OR {outcome} = '{REJECTED}' THEN NULL
                WHEN output_tokens > 0 OR ({outcome} = '{CANCELLED}' AND prompt_tokens > 0) THEN output_tokens
            END
        WHERE {records}""")
    if timed:
        _give_times(staging)


def keep_unserved(staging: Staging, *, several_files: bool) -> None:
    """Add the marked records to the usable rows, each request once.

    A record is no request of its own if a served one has its id, as a stream's chunk or a retried attempt
    does, or if it is a span around or inside another call. A stored one leaves when its retry is served.
    """
    if "outcome" not in staging.columns:
        return
    others = []
    for column, wanted in staging.options.only.items():
        others.append(f"NOT coalesce({column} IN ({', '.join(map(literal, wanted))}), false)")
    if "node" in staging.columns:
        staging.require("parent")
        others += [
            f"node IN (SELECT parent FROM staged WHERE skip IS NULL OR {_UNSERVED})",
            "parent IN (SELECT node FROM staged WHERE skip IS NULL)",
        ]
    if others:
        staging.run(
            f"UPDATE staged SET outcome = NULL WHERE file >= 0 AND {_UNSERVED} AND ({' OR '.join(others)})"
        )
    drop_unserved_repeats(staging, several_files=several_files)
    staging.run(f"UPDATE staged SET skip = NULL WHERE {_UNSERVED} AND skip <> '{DUPLICATE}'")


def _give_times(staging: Staging) -> None:
    """A log is written as things happen, so a record without a time gets that of the one before it.

    One that also has no outcome, id or model shows no sign of being a request.
    """
    untimed = f"file >= 0 AND {_UNSERVED} AND t_us IS NULL"
    if not staging.one(f"SELECT count(*) FROM staged WHERE {untimed}")[0]:
        return
    signs = [f"{name} IS NOT NULL" for name in ("log_id", "model") if name in staging.columns]
    is_request = " OR ".join([f"outcome <> '{NO_USAGE}'", "prompt_tokens > 0", *signs])
    before = "last_value(t_us IGNORE NULLS) OVER (PARTITION BY file ORDER BY rowid {})"
    staging.run(f"""
        UPDATE staged SET t_us = near_us FROM (
            SELECT rowid AS position, coalesce({before.format("")}, {before.format("DESC")}) AS near_us
            FROM staged
        ) WHERE staged.rowid = position AND {untimed} AND ({is_request});
        UPDATE staged SET outcome = NULL WHERE {untimed}""")


def count_unserved(staging: Staging) -> dict[str, int]:
    """The new rows that were kept, by outcome."""
    if "outcome" not in staging.columns:
        return {}
    kept = (
        f"SELECT outcome, count(*) FROM staged WHERE file >= 0 AND {_UNSERVED} GROUP BY 1 ORDER BY 2 DESC, 1"
    )
    return dict(staging.db.execute(kept).fetchall())

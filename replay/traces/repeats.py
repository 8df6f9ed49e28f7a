"""Counting each request once, in any format: within a file, across files, and against the stored trace."""

from itertools import pairwise

import numpy as np
import pyarrow as pa

from tracefit.replay.diagnostic import Diagnostic
from tracefit.replay.traces import diagnostics
from tracefit.replay.traces.formats.base import NO_USAGE, NOT_GENERATION, WRAPPER
from tracefit.replay.traces.staging import DUPLICATE, NEW, Staging, span_key
from tracefit.replay.traces.table import SAMPLE_RECORDS

_MAX_DEPTH = 32
_LINKS_AT_ONCE = 500_000  # lists are built in memory
_HASHES_AT_ONCE = 6_000_000
_SHORT_ID = 12  # such an id may start again in each file, so the prompts must match too
_LONGEST_REPLY_US = 600_000_000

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
    SELECT span.id, span.file,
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
-- A stored span stays, so then it is the calls in it that come again.
UPDATE staged SET skip = '{DUPLICATE}' WHERE {NEW} AND node IN (
    SELECT id FROM calls WHERE file < 0
    UNION ALL
    SELECT above.id FROM above JOIN around ON around.id = ancestor
    WHERE file < 0 AND (repeats OR (inside AND greatest(prompts, outputs) <= 1)))"""
_NOTE_LINEAGE = f"""
UPDATE staged SET lineage = found.lineage FROM (
    SELECT id, list_prepend(id, list(ancestor ORDER BY depth)) AS lineage
    FROM above WHERE {{part}} GROUP BY id
) AS found WHERE {NEW} AND node = id"""

# The record with the most output is the finished one, and the first time is the arrival. A stored request
# gives way only to its own finished reply.
_KEEP_FINISHED = f"""
UPDATE staged SET skip = if(position = finished, NULL, '{DUPLICATE}'),
    t_us = if(position = finished AND staged.file >= 0, first_us, t_us)
FROM (
    SELECT position, min(logged_us) OVER same AS first_us, first_value(position) OVER (
        same ORDER BY prompt_tokens = stored DESC NULLS LAST, output_tokens DESC, file, position) AS finished
    FROM (SELECT *, min(prompt_tokens) FILTER (file < 0) OVER (PARTITION BY key) AS stored FROM suspects)
    WINDOW same AS (PARTITION BY key)
) WHERE staged.rowid = position"""
_UNLIKE = f"""
SELECT coalesce(sum(greatest(prompts - 1, (span_us > {_LONGEST_REPLY_US})::INTEGER)), 0) FROM (
    SELECT count(DISTINCT prompt_tokens) AS prompts, max(logged_us) - min(logged_us) AS span_us
    FROM suspects GROUP BY key)"""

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
    """Skip requests that came before: by their id, and without one by their content."""
    logged = "t_us - coalesce(jitter_us, 0)" if "jitter_us" in staging.columns else "t_us"
    counts = f"{logged}, prompt_tokens, output_tokens"
    names = [name for name in ("tenant", "model", "session", "hash_ids") if name in staging.columns]
    content, has_ids, unlike = ", ".join([counts, *names]), "log_id" in staging.columns, 0
    if has_ids:
        numbered = "strlen(log_id) < 10 AND try_cast(log_id AS BIGINT) IS NOT NULL"  # a row number
        short = f"strlen(log_id) < {_SHORT_ID}"
        key = f"log_id, CASE WHEN {numbered} THEN hash({content}) WHEN {short} THEN prompt_tokens END"
        columns = f"{logged} AS logged_us, prompt_tokens, output_tokens"
        if _suspects(staging, key, "log_id IS NOT NULL", columns, hashed="log_id"):
            staging.run(_KEEP_FINISHED)
            (unlike,) = staging.one(_UNLIKE)
    if several_files and _suspects(staging, content, "log_id IS NULL" if has_ids else "true", "file AS side"):
        staging.run(_KEEP_MOST)
    mixed = "SELECT count(log_id) NOT IN (0, count(*)) FROM staged WHERE skip IS NULL"
    if several_files and has_ids and staging.one(mixed)[0]:  # one copy was read with its id, one without
        _suspects(staging, counts, "t_us IS NOT NULL", "log_id IS NULL AS side")
        staging.run(_KEEP_MOST)
    return [diagnostics.IDS_NOT_UNIQUE(count=unlike)] if unlike else []


def date_by_first_record(staging: Staging) -> None:
    """A request arrived with its first record, which may have no counts yet."""
    if "log_id" in staging.columns:
        staging.run(f"""
            UPDATE staged SET t_us = first_us FROM (
                SELECT log_id AS id, min(t_us) AS first_us FROM staged
                WHERE skip IN ('{NO_USAGE}', '{NOT_GENERATION}', 'zero_tokens') GROUP BY 1
            ) WHERE {NEW} AND log_id = id AND strlen(id) >= {_SHORT_ID}
                AND t_us - first_us BETWEEN 1 AND {_LONGEST_REPLY_US}""")


def look_alike(staging: Staging) -> list[Diagnostic]:
    """Lengths that vary, yet often equal those just before, show copies that no id has tied together."""
    first = f"SELECT rowid AS position, * FROM staged WHERE {NEW} LIMIT {SAMPLE_RECORDS}"
    query = f"SELECT prompt_tokens, output_tokens FROM ({first}) ORDER BY t_us, position"
    rows = staging.db.execute(query).fetchall()
    alike, kinds = sum(a == b for a, b in pairwise(rows)), len({output for _, output in rows})
    if alike < max(2, 0.15 * len(rows)) or kinds < max(4, min(len(rows) / 8, 50)):
        return []
    return [diagnostics.LOOKS_REPEATED(share=alike / len(rows))]


def _suspects(staging: Staging, key: str, condition: str, columns: str, hashed: str = "") -> int:
    """Rows whose key may repeat. Hashes find them cheaply, and the key itself then decides."""
    usable, hashed = f"FROM staged WHERE skip IS NULL AND {condition}", f"hash({hashed or key})"
    parts, repeated = staging.rows // _HASHES_AT_ONCE + 1, []
    for part in range(parts):  # sorting them takes a fraction of the time of GROUP BY
        chosen = f" AND {hashed} % {parts} = {part}" * (parts > 1)
        hashes = staging.db.execute(f"SELECT {hashed} AS hash {usable}{chosen}").fetchnumpy()["hash"]
        hashes.sort()
        repeated.append(hashes[1:][hashes[1:] == hashes[:-1]])
    staging.db.register("repeated", pa.table({"hash": np.concatenate(repeated)}))
    found: int = staging.one(
        f"CREATE OR REPLACE TABLE suspects AS SELECT rowid AS position, file, {columns}, "
        f"to_json(row({key}))::VARCHAR AS key {usable} AND {hashed} IN (FROM repeated)"
    )[0]
    return found

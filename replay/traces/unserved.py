"""Requests that were cancelled, turned away or logged with no usage. They were still demand, and are kept."""

from tracefit.replay.traces import repeats
from tracefit.replay.traces.formats.base import FAILED, NO_USAGE, ZERO_TOKENS
from tracefit.replay.traces.staging import DUPLICATE, Staging
from tracefit.replay.traces.table import literal
from tracefit.replay.traces.trace import CANCELLED, REJECTED

_UNSERVED = "outcome IS NOT NULL"


def mark(staging: Staging, *, timed: bool) -> None:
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


def keep(staging: Staging, *, several_files: bool) -> None:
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
    repeats.drop_unserved_repeats(staging, several_files=several_files)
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


def counts(staging: Staging) -> dict[str, int]:
    """The new rows that were kept, by outcome."""
    if "outcome" not in staging.columns:
        return {}
    kept = (
        f"SELECT outcome, count(*) FROM staged WHERE file >= 0 AND {_UNSERVED} GROUP BY 1 ORDER BY 2 DESC, 1"
    )
    return dict(staging.db.execute(kept).fetchall())

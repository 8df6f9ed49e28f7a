"""The Qwen-Bailian traces, whose turns name the turn before them."""

from tracefit.replay.traces.formats.base import Fields
from tracefit.replay.traces.record import Record

# A session is named after its first turn, or after the one before the first that the log has.
NAME_SESSIONS = """
UPDATE staged SET session = turns.root FROM (
    WITH RECURSIVE logged AS (SELECT session, previous_turn FROM staged WHERE previous_turn IS NOT NULL),
    turns(turn, root) AS (
        SELECT session, coalesce(nullif(previous_turn, '-1'), session) FROM logged
        WHERE previous_turn NOT IN (SELECT session FROM logged WHERE session IS NOT NULL)
        UNION
        SELECT session, root FROM logged JOIN turns ON previous_turn = turn
    ) SELECT turn, min(root) AS root FROM turns GROUP BY turn
) AS turns WHERE session = turn AND previous_turn IS NOT NULL"""


def adjust(record: Record, fields: Fields) -> None:
    """Until every file is staged, a turn's session is its own id."""
    if fields.columns.get("session") == "chat_id":
        fields.previous_turn = f"coalesce({record.text('parent_chat_id')}, '-1')"

"""The Qwen-Bailian traces: seconds, 16-token blocks, and turns that name their parent."""

from tracefit.replay.traces.formats.base import Fields, Format
from tracefit.replay.traces.formats.hashes import block_size
from tracefit.replay.traces.record import Record

# A session is named after its first turn, or after the parent of the first one that the log has.
_NAME_SESSIONS = """
UPDATE staged SET session = turns.root FROM (
    WITH RECURSIVE turns(node, root) AS (
        SELECT node, coalesce(parent, node) FROM staged AS turn
        WHERE NOT EXISTS (FROM staged WHERE node = turn.parent)
        UNION
        SELECT staged.node, root FROM staged JOIN turns ON staged.parent = turns.node
    ) SELECT node, min(root) AS root FROM turns GROUP BY node
) AS turns WHERE staged.node = turns.node"""


def _fields(record: Record) -> Fields:
    return Fields(
        arrival=record.time("timestamp", unit="s"),
        prompt_tokens=record.count("input_length"),
        output_tokens=record.count("output_length"),
        session=record.text("chat_id"),
        node=record.text("chat_id"),
        parent=f"nullif({record.text('parent_chat_id')}, '-1')",
        hash_ids=record.raw("hash_ids"),
        hash_block_size=block_size(record, "input_length", "hash_ids", 16),
    )


def _detect(record: Record) -> bool:
    return record.has("chat_id", "parent_chat_id", "input_length")


FORMAT = Format("bailian", _detect, _fields, finish=_NAME_SESSIONS)

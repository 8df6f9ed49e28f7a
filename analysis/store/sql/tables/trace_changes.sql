-- Which append or replacement a version of a trace stands for, where a sync stored it. Any other version is a change of its own, whose id is its batch.
CREATE TABLE trace_changes (
    stored_as VARCHAR,  -- The version's batch.
    change VARCHAR,  -- The batch that the change was first stored as; null for a copy that was made for a run.
    only_seen BOOLEAN  -- True for a further change that needed no version: it added nothing, or was replaced.
)

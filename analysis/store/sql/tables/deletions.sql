-- Something that was deleted. The row stays and syncs, so that no other store or remote brings the thing back.
CREATE TABLE deletions (
    kind VARCHAR,  -- run, plan, execution, change (an append to a trace, or a replacement of it), part (an accepted loss) or erasure (of a tenant, or before a date).
    id VARCHAR,
    deleted_at TIMESTAMPTZ
)

-- A file, or a piece of a table, that a trace has read. The latest row counts, until the trace is replaced.
CREATE TABLE trace_sources (
    trace VARCHAR,  -- The trace's name.
    change VARCHAR,  -- The append or replacement that made the trace's latest version at the time.
    read_at TIMESTAMPTZ,  -- When it was read.
    source VARCHAR,  -- The file, or the table and its piece.
    options VARCHAR,  -- A digest of the options that it was read with.
    mark VARCHAR,  -- Changes whenever the content does; null if it has gone, or is to be tried again.
    of_table VARCHAR,
    first_us BIGINT,
    last_us BIGINT,
    fault VARCHAR  -- Why it was set aside; null if it was read.
)

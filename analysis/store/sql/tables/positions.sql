-- A position that was seen through. Its runs count in comparisons; those of a broken attempt do not.
CREATE TABLE positions (
    experiment VARCHAR,
    execution INTEGER,
    position INTEGER,
    config VARCHAR,
    started BOOLEAN,  -- False if the config could not start.
    run_ids VARCHAR[]
)

-- The result of one capacity search: one config and workload, at one position.
CREATE TABLE capacities (
    experiment VARCHAR,
    execution INTEGER,
    config VARCHAR,
    position INTEGER,
    workload VARCHAR,
    run_id VARCHAR,  -- The fastest probe that met the SLO; null if none did.
    failed_run_id VARCHAR,  -- The slowest probe above it that did not.
    speed DOUBLE,  -- That probe's speed-up.
    failed_speed DOUBLE,  -- The slowest speed-up above it that missed the SLO; null if none did.
    offered_s DOUBLE,  -- The time over which that probe's requests arrived, in seconds.
    note VARCHAR
)

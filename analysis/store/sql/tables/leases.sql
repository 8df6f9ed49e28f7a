-- One event in the life of a lease. A column is null where the event says nothing new of it.
CREATE TABLE leases (
    lease VARCHAR,
    event VARCHAR,  -- requested (written before the provider is asked), created, ready, taken over or ended.
    happened_at TIMESTAMPTZ,
    experiment VARCHAR,
    execution INTEGER,
    provider VARCHAR,
    machine_id VARCHAR,
    gpu VARCHAR,
    gpu_count INTEGER,
    image VARCHAR,
    price_per_hour DOUBLE,
    deadline TIMESTAMPTZ,
    ending VARCHAR,
    holder VARCHAR,  -- Stands for the lock file of whoever looks after the machine.
    provider_arguments VARCHAR  -- JSON: the user's commands, for a machine that only they can release.
)

-- A diagnostic that a run got after it was stored. The others are in its start and end records.
CREATE TABLE diagnostics (
    run_id VARCHAR,  -- The run.
    code VARCHAR,  -- The kind of finding, such as overloaded; other for an old warning of no known kind.
    severity VARCHAR,  -- error: the figures cannot be used. warning: they may mislead. info: something was assumed.
    message VARCHAR,  -- What was seen, and what to do about it.
    remedy VARCHAR,  -- Only what to do about it.
    "values" VARCHAR  -- JSON: the figures and names in the message.
)

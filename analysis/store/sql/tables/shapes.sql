-- A cell of an experiment's shape map.
CREATE TABLE shapes (
    experiment VARCHAR,
    execution INTEGER,
    shape VARCHAR,  -- The shape's name, such as chat or 8000/1000.
    prompt_tokens INTEGER,
    output_tokens INTEGER,
    traffic_share DOUBLE  -- The share of the trace's requests that lie nearest to this shape; null with no trace.
)

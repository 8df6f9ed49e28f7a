-- A row is one shape under one config and load, with the share of the user's own traffic that lies nearest to it.
SELECT
    h.shape,
    h.prompt_tokens AS shape_prompt_tokens,  -- The shape's mean prompt, in tokens.
    h.output_tokens AS shape_output_tokens,  -- Its mean output, in tokens.
    h.traffic_share,
    c.* EXCLUDE (workload)
FROM cells AS c
JOIN parts.shapes AS h ON h.experiment = c.experiment AND h.execution = c.execution AND h.shape = c.workload
ORDER BY c.experiment, c.execution, c.first_position, h.prompt_tokens, h.output_tokens, c.concurrency, c.speed

-- For trace_drift: a row is the prompt or the output of a request in one of two traces.
CREATE MACRO trace_lengths(before_trace, after_trace) AS TABLE
SELECT s.later, r.arrival_s, unnest(['prompt', 'output']) AS side, unnest([r.prompt_tokens, r.output_tokens]) AS tokens
FROM trace_requests AS r
JOIN (SELECT false AS later, before_trace AS name UNION ALL SELECT true, after_trace) AS s ON r.trace = s.name;

-- A row is a phase of a request that succeeded. A request's rows add up to its e2e_ms, and a phase that took
-- no time has none.
SELECT * FROM (
    SELECT
        q.run_id,
        q.request_id,
        q.tenant,
        unnest([
            'client', 'sequence_slots', 'kv_cache', 'token_budget',
            CASE WHEN p.sequence_slots_us IS NULL THEN 'queue_or_prefill' ELSE 'prefill' END,
            'decode', 'other_prefills', 'preempted'
        ]) AS phase,  -- client, sequence_slots, kv_cache or token_budget (what it waited in or for); prefill; decode; other_prefills (slowed by them); preempted. Without the server's metrics, queue_or_prefill.
        unnest([
            q.sent_us - q.arrival_us, p.sequence_slots_us, p.kv_cache_us, p.token_budget_us,
            q.last_us - q.sent_us - coalesce(p.sequence_slots_us + p.kv_cache_us + p.token_budget_us, 0)
                - p.decode_us - p.other_prefills_us - p.preempted_us,
            p.decode_us, p.other_prefills_us, p.preempted_us
        ]) / 1000 AS ms,  -- The time in that phase, ms.
        s.source <> 'simulated' AS inferred  -- Whether it comes from token times and the server's metrics. A simulation's is exact.
    FROM parts.phases AS p
    JOIN parts.requests AS q ON q.run_id = p.run_id AND q.request_id = p.request_id
    JOIN parts.run_starts AS s ON s.run_id = p.run_id
)
WHERE ms <> 0

-- A row is the traffic of one day that `tracefit watch` judged. If a day was judged again, only the last time counts.
SELECT
    trace,
    question,
    day,
    plan_id IS NOT NULL AS complete,  -- False if its logs looked incomplete.
    list_contains([alert.kind FOR alert IN coalesce(alerts, [])], 'drift') AS drifted,  -- Whether it was unlike each of the seven days before.
    requests,
    prompt_mean,
    output_mean,
    peak_work_per_s,
    requests_change_pct,
    prompt_mean_change_pct,
    output_mean_change_pct
FROM parts.nights
QUALIFY judged_at = max(judged_at) OVER (PARTITION BY trace, question, day)

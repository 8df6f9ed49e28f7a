-- A row is one day that `tracefit watch` judged, with its plan and its projection. If a day was judged again, only the last time counts.
SELECT
    n.trace,
    n.question,
    n.day,
    n.plan_id IS NOT NULL AS complete,  -- False if its logs looked incomplete.
    [alert.kind FOR alert IN coalesce(n.alerts, [])] AS alerts,  -- The kinds of alert that it raised.
    n.plan_id,
    c.gpu,
    c.replicas,
    c.gpu_count,
    c.usd_per_month,
    p.current_meets_slo,
    p.current_slo_attainment,
    p.current_runs_out_at,
    p.current_errors,
    n.logged_worst_hour_attainment,
    n.horizon_days,
    n.forecast_weeks,
    n.weekly_growth_pct,
    n.projected_peak,
    n.projected_peak_low,
    n.projected_peak_high,
    n.forecast_error_pct,
    n.runs_out_on,
    n.runs_out_earliest,
    n.runs_out_latest
FROM parts.nights AS n
LEFT JOIN parts.plans AS p ON p.plan_id = n.plan_id
LEFT JOIN parts.plan_candidates AS c ON c.plan_id = n.plan_id AND c.position = 1 AND c.rank IS NOT NULL
QUALIFY n.judged_at = max(n.judged_at) OVER (PARTITION BY n.trace, n.question, n.day)

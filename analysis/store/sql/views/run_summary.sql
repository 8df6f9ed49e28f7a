-- A row is a run, with its figures and the columns that say which runs are comparable. Figures are null until it ends.
SELECT
    r.run_id,
    r.experiment,
    r.execution,
    r.config,
    r.position,
    r.block,
    r.role,
    r.started_at,
    r.trace,
    r.workload,
    r.load,
    r.cache,
    r.model,
    r.gpu,
    r.gpu_count,
    r.source,
    r.status,
    r.skipped,
    r.clipped,
    e.* EXCLUDE (run_id, ended_at, status, clock, warnings, diagnostics, prompt_weight) REPLACE (
        CASE WHEN e.overloaded OR e.requests >= r.planned_requests THEN e.overloaded END
            AS overloaded,  -- Whether the backlog kept growing, so that latency only reflects the run's length; null if the run broke off before it could tell.
        CASE WHEN e.requests >= r.planned_requests THEN e.slo_attainment END
            AS slo_attainment,  -- The share of all requests that were ok and met every limit; null with no SLO, or if the run broke off.
        CASE WHEN e.requests >= r.planned_requests THEN e.itl_attainment END
            AS itl_attainment,  -- The share of all gaps between tokens that are within the SLO's itl_ms; null with no such limit, or if the run broke off.
        CASE WHEN e.requests >= r.planned_requests THEN e.slo_classes_short END
            AS slo_classes_short  -- How many classes of the SLO miss their attainment; null if it has no classes, or if the run broke off.
    ),
    r.price_per_hour,
    CASE WHEN r.status = 'complete' THEN per_million(usd_for(r.price_per_hour, coalesce(c.offered_s, e.duration_s)), e.output_tokens) END
        AS usd_per_m_output,  -- $ per million output tokens: price_per_hour / (3600 * output tokens a second) * 1e6; null unless the run is complete.
    CASE WHEN c.run_id IS NULL THEN 'window' ELSE 'capacity' END
        AS cost_basis,  -- window (first arrival to last token), or capacity for the run that a capacity search settled on.
    r.warnings,
    r.prompts,
    r.replicas AS fleet_replicas,  -- Servers behind the router.
    r.period_start,
    r.period_end
FROM runs AS r
LEFT JOIN parts.run_ends AS e USING (run_id)
LEFT JOIN parts.capacities AS c USING (run_id)

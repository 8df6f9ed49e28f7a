-- One day of a trace, as `tracefit watch` judged it. A day that was judged again has several rows.
CREATE TABLE nights (
    trace VARCHAR,  -- The trace's name.
    question VARCHAR,  -- A digest of the model, the SLO and the search. Only days with the same one are compared.
    day DATE,  -- The day of the traffic.
    period_until TIMESTAMPTZ,  -- When its 24 hours end.
    judged_at TIMESTAMPTZ,  -- When it was judged.
    plan_id VARCHAR,  -- Its plan; null if its logs looked incomplete.
    alerts STRUCT(kind VARCHAR, summary VARCHAR)[],
    requests BIGINT,  -- The day's requests of any outcome.
    prompt_mean DOUBLE,  -- Their mean prompt, in tokens.
    output_mean DOUBLE,  -- Their mean output, in tokens.
    peak_work_per_s DOUBLE,  -- Prompt tokens plus ten times the output tokens, a second, in its busiest ten minutes.
    requests_change_pct DOUBLE,  -- The requests against those of the last complete day, percent.
    prompt_mean_change_pct DOUBLE,  -- The same for the mean prompt.
    output_mean_change_pct DOUBLE,  -- The same for the mean output.
    logged_worst_hour_attainment DOUBLE,  -- The share that met the SLO in the worst hour, by the log's own latencies; null without them.
    horizon_days INTEGER,  -- How far ahead it looked.
    forecast_weeks INTEGER,  -- The whole weeks of traffic up to this day, at most 12. A projection needs three.
    weekly_growth_pct DOUBLE,  -- The trend of the weekly peak, percent a week.
    projected_peak DOUBLE,  -- The weekly peak at the horizon, as a multiple of the last week's.
    projected_peak_low DOUBLE,  -- The low end of its 80% interval.
    projected_peak_high DOUBLE,  -- The high end.
    forecast_error_pct DOUBLE,  -- The mean error on up to four last weeks, each projected from those before it, percent.
    runs_out_on DATE,  -- When the weekly peak is projected to pass what today's fleet holds; null if not within a year.
    runs_out_earliest DATE,  -- The same for the high end of the interval.
    runs_out_latest DATE  -- The same for the low end.
)

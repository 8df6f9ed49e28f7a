-- A row is a fit of a trace.
CREATE TABLE profiles (
    trace VARCHAR, -- the trace that was fitted; `synth` takes this name for its latest fit
    version INTEGER, -- the trace's version
    fitted_at TIMESTAMPTZ, -- when it was fitted
    first_at TIMESTAMPTZ, -- the first arrival that was fitted, UTC; null without dates
    last_at TIMESTAMPTZ, -- and the last
    requests BIGINT, -- how many were fitted
    requests_per_s DOUBLE, -- requests ÷ seconds from the first arrival to the last
    gap_cv DOUBLE, -- standard deviation ÷ mean of the gaps between arrivals; Poisson has 1
    prompt_mean DOUBLE, -- tokens
    prompt_p50 DOUBLE, -- tokens
    prompt_p90 DOUBLE, -- tokens
    prompt_p99 DOUBLE, -- tokens
    prompt_max DOUBLE, -- tokens
    output_mean DOUBLE, -- tokens
    output_p50 DOUBLE, -- tokens
    output_p90 DOUBLE, -- tokens
    output_p99 DOUBLE, -- tokens
    output_max DOUBLE, -- tokens
    prefix_reuse DOUBLE, -- share of prompt tokens that an unlimited cache would serve; null if unknown
    prompt_ks DOUBLE, -- KS distance from a fit of one random half to the other half, 0 to 1
    prompt_ks_floor DOUBLE, -- KS distance between those halves themselves
    output_ks DOUBLE, -- as prompt_ks
    output_ks_floor DOUBLE, -- as prompt_ks_floor
    joint_ks DOUBLE, -- as prompt_ks, for both lengths together
    joint_ks_floor DOUBLE, -- as prompt_ks_floor, for both lengths together
    prompt_drift_ks DOUBLE, -- KS distance between the earlier and the later half of the requests
    output_drift_ks DOUBLE, -- as prompt_drift_ks
    prompt_distribution VARCHAR, -- the nearest named distribution, with its parameters
    output_distribution VARCHAR, -- as prompt_distribution
    profile VARCHAR
);

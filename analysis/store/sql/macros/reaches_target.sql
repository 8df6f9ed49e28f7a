-- Whether an attainment keeps an SLO's target.
CREATE MACRO reaches_target(attainment, target) AS attainment >= target - 1e-9

-- A row is a fit of a trace. Nightly fits make a history of the traffic.
SELECT * EXCLUDE (profile)
FROM parts.profiles

-- A row is one attempt to rent a machine, failed ones included: the time that was billed against the time that was measured.
WITH told AS (
    SELECT
        lease,
        max(experiment) AS experiment,
        max(execution) AS execution,
        max(provider) AS provider,
        max(machine_id) AS machine_id,
        max(gpu) AS gpu,
        max(gpu_count) AS gpu_count,
        max(image) AS image,
        arg_max(price_per_hour, happened_at) FILTER (price_per_hour IS NOT NULL) AS price_per_hour,
        min(happened_at) FILTER (event = 'requested') AS requested_at,
        min(happened_at) FILTER (event = 'ready') AS ready_at,
        max(happened_at) FILTER (event = 'ended') AS ended_at,
        max(deadline) AS deadline,
        arg_max(ending, happened_at) FILTER (event = 'ended') AS ending
    FROM parts.leases
    GROUP BY lease
), billed AS (
    SELECT *,
        CASE WHEN ending = 'refused' THEN 0
            ELSE greatest(epoch(coalesce(ended_at, now())) - epoch(requested_at), 0) END AS billed_s
    FROM told
), measured AS (
    SELECT s.machine AS lease, sum(e.duration_s) AS measured_s
    FROM parts.run_starts AS s JOIN parts.run_ends AS e USING (run_id)
    WHERE e.status = 'complete'
    GROUP BY s.machine
)
SELECT
    lease,  -- The machine's name at the provider, and the `machine` of its runs.
    experiment,  -- The experiment that rented it.
    execution,  -- That experiment's execution; its leases share one budget.
    provider,  -- Such as runpod.
    machine_id,  -- The provider's id; null if no machine is known to have been created.
    gpu,  -- The type of GPU, as the provider names it.
    gpu_count,  -- GPUs in the machine.
    image,  -- The container image.
    requested_at,  -- Just before the provider was asked.
    ready_at,  -- When the machine could be worked on; null if it never could.
    ended_at,  -- When it was deleted; null while it may still be billing.
    deadline,  -- When the budget would be used up. `reap` deletes the machine after this in any case.
    ending,  -- finished, budget, failed, interrupted, refused, never_booted, watchdog, reaped, or vanished (found gone, so billed_s is an upper bound).
    price_per_hour,  -- $ an hour for the whole machine, as the provider reported it.
    billed_s,  -- Seconds from requested_at to ended_at, or to now, on our clock; 0 if the provider refused.
    coalesce(measured_s, 0) AS measured_s,  -- Seconds within complete runs, from first arrival to last token.
    coalesce(measured_s, 0) / nullif(billed_s, 0) AS measured_share,  -- measured_s / billed_s.
    usd_for(price_per_hour, billed_s) AS usd  -- price_per_hour * billed_s / 3600.
FROM billed
LEFT JOIN measured USING (lease)
ORDER BY requested_at

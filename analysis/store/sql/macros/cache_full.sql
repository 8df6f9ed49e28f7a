-- Whether the KV cache held a run back; null if the server does not say.
CREATE MACRO cache_full(peak_usage, preemptions) AS preemptions > 0 OR peak_usage >= 0.95

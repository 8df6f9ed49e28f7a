-- Whether a request met an SLO. A limit or a latency that is null is not missed.
CREATE MACRO within_limits(status, ttft_ms, tpot_ms, ttft_limit_ms, tpot_limit_ms) AS
status = 'ok' AND coalesce(ttft_ms <= ttft_limit_ms, true) AND coalesce(tpot_ms <= tpot_limit_ms, true)

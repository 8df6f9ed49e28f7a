"""A simulator of vLLM: scheduler, KV blocks, step time, and GPU and model figures."""

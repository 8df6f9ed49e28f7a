"""The places where vLLM runs."""

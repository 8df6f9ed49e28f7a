"""The simulator's scheduler on the wall clock, behind vLLM's HTTP API."""

"""How a server is configured: vLLM's flags, the serve line, and the topology."""

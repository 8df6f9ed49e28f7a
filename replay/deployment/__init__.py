"""What is deployed: vLLM's flags, the serve line, models and GPUs."""

"""The timed load generator: a process of its own that needs only httptools and msgspec."""

"""Readers that turn request logs into a Trace."""

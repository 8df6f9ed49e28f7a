"""Configs against a baseline: the change, its interval, and whether to act on it."""

"""Simulating one run, and the result of a run of any source."""

"""Simulating a fleet on a workload, and finding the smallest one that meets an SLO."""

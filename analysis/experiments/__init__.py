"""Experiments: cells of config × workload × load, run in an order that cancels drift."""

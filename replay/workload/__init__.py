"""Fitting, synthesis, and the choice of requests to run."""

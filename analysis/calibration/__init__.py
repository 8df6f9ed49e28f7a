"""Fitting the step-time model to measurements, and judging it on those that were held out."""

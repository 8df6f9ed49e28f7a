"""From a run's timings to its figures and its diagnostics. Each figure is defined here once."""

"""From a log to token timings."""

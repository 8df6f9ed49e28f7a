"""From token timings to answers."""

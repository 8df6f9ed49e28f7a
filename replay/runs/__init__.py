"""A run, the schedule that it sends, and what is recorded of it."""

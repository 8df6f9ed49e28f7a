"""Watching production: each day's traffic is planned for again, compared with the last, and projected."""

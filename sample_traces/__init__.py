"""Small generated logs and example experiment files."""

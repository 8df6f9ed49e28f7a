"""The jobs that read and fit traffic."""

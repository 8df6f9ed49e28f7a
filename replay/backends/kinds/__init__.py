"""A module for each `kind` of `[server]`. Each names its class in `BACKEND`."""

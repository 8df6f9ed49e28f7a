"""The kinds of layer. Each states its matrices, its cache and its work."""

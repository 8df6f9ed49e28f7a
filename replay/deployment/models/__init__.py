"""Models as groups of layers, read from their config.json. Nothing here knows a GPU."""

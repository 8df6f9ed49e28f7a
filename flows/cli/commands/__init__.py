"""One module a command. Heavy libraries are imported inside the functions, so that --help stays quick."""

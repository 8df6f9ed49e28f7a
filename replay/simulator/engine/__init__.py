"""vLLM's scheduler and the loop that drives it, compiled with numba. Importing a module here loads numba."""

"""Programs for the worker threads of a CPU."""

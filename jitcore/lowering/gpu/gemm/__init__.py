"""MATMUL on a GPU."""

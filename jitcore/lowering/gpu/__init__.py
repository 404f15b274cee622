"""The programs that a GPU runs."""

"""`@syntax`: Python's own `while` and `if` as loops and branches."""

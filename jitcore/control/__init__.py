"""Loops and branches as functions, over trees of state."""

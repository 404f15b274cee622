"""Seeing arrays and the trace."""

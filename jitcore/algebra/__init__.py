"""Matrices, complex numbers and quaternions in each lane, and functions of vectors."""

"""Functions on arrays: creation, mathematics, gathers, shapes, reductions and sorting."""

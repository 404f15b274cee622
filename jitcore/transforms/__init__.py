"""Transformations of functions: `vjp`, `jvp`, `checkpoint` and custom derivatives."""

"""The array types and their indexing."""

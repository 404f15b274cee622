"""The names of `jitcore.trees` that the array functions use."""

from jitcore.trees import Branch, branch, field_names, map_tree, variables

__all__ = ["Branch", "branch", "field_names", "map_tree", "variables"]

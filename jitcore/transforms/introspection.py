"""Looking into the user's functions, as `@syntax` has to."""

from jitcore.trees.kinds import cells_of

__all__ = ["cells_of"]

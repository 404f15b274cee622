"""Ray casts and closest points on triangle meshes, and the neighbours of particles."""

from jitcore.geometry.grid import NeighborGrid
from jitcore.geometry.mesh import Hit, Mesh, Nearest

__all__ = ["Mesh", "Hit", "Nearest", "NeighborGrid"]

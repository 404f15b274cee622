"""What the user's containers and objects hold. Whatever looks for arrays in them asks here.

`kinds.py` is the table. It is read in two ways:

- As a *tree*, a value that is taken apart and built anew: `branch`, `variables` and `map_tree`.
- As *places*, entries of objects that keep their identity: `walk` and `replaced`.

To name the arrays in an object, and to replace one of them in place or in a copy::

    found = [place for place in walk(net, enter) if isinstance(place.value, ArrayBase)]
    names = [".".join(map(str, place.path)) for place in found]
    found[0].set(array)  # Unless its owner is immutable: see `Place.can_set`.
    other = replaced(net, lambda x: x * 2, ArrayBase, enter)

`enter(place)` says whether to look inside `place.value`. The default, `is_data`, leaves out
functions. To find what a function rebinds, in its closure, its globals and their objects::

    before = list(walk(body, is_reachable, "body"))
    body()
    rebound = [place for place in before if place.get() is not place.value]

Then `place.label` names each in an error, and `place.set(place.value)` takes the change back. An
entry that is new has no place in `before`: compare the keys of `kind_of(type(x)).entries(x)`.
"""

from jitcore.trees.kinds import ABSENT, Kind, Role, attributes, kind_of
from jitcore.trees.levels import (
    Branch,
    branch,
    entry_branch,
    field_names,
    listed,
    map_tree,
    variables,
)
from jitcore.trees.places import Place, holds_arrays, is_data, is_reachable, replaced, walk

__all__ = [
    "ABSENT", "Kind", "Role", "attributes", "kind_of",
    "Branch", "branch", "entry_branch", "field_names", "listed", "map_tree", "variables",
    "Place", "holds_arrays", "is_data", "is_reachable", "replaced", "walk",
]  # fmt: skip

"""Write docs/reference.md from the signatures and docstrings of the public names."""

from __future__ import annotations

import enum
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jitcore
from jitcore.catalog import TYPES

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
HEAD = """# Reference

Every public name, with its signature and docstring. `python tools/reference.py` writes this page.
"""


def groups() -> dict[str, list[str]]:
    """The names in `jitcore.__all__`, under the comments that divide it."""
    listing = inspect.getsource(jitcore).partition("__all__ = [")[2].partition("]")[0]
    sections = re.findall(r"# (.*)\n([^#]*)", listing)
    return {title: re.findall(r'"(\w+)"', names) for title, names in sections}


def signature(function: Any, bound: bool = False) -> str:
    """The parameters without their annotations, and the defaults without their addresses."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in list(inspect.signature(function).parameters.values())[bound:]
    ]
    text = str(inspect.Signature(parameters)).replace("Ellipsis", "...")
    return re.sub(r"<([\w.]+): \d+>", r"\1", re.sub(r"<object [^>]*>", "...", text))


def docstring(name: str, thing: Any) -> str:
    if not thing.__doc__:
        raise ValueError(f"the public name {name} has no docstring")
    return inspect.cleandoc(thing.__doc__)


def members(cls: type, described: set[type]) -> Iterator[str]:
    """A line for each method and property that no class before has had one for."""
    seen = set()
    for base in cls.__mro__:
        fresh = base not in described and base.__module__.startswith("jitcore")
        described.add(base)
        for name, member in vars(base).items():
            function = getattr(member, "__func__", member)
            public = not name.startswith("_") and name not in seen
            seen.add(name)
            if fresh and public and (inspect.isfunction(function) or isinstance(member, property)):
                static = isinstance(member, staticmethod)
                call = "" if isinstance(member, property) else signature(function, not static)
                # An override without a docstring is described where it is declared.
                if function.__doc__ or not any(name in vars(older) for older in base.__mro__[1:]):
                    text = " ".join(docstring(f"{cls.__name__}.{name}", function).split())
                    yield f"- `.{name}{call}`: {text}"


def entry(name: str, thing: Any, described: set[type]) -> str:
    if inspect.isroutine(thing):
        return f"**`{name}{signature(thing)}`**  \n{docstring(name, thing)}"
    if isinstance(thing, float | int | None) and not isinstance(thing, enum.Enum):
        return f"**`{name}`** = {thing}"
    cls = thing if inspect.isclass(thing) else type(thing)
    if issubclass(cls, enum.Enum):
        lines = [
            f"- `{key}`" + f": {each.value}" * isinstance(each.value, str)
            for key, each in cls.__members__.items()
        ]
    else:
        lines = list(members(cls, described))
        if cls is thing and inspect.isfunction(cls.__init__):
            name += signature(cls.__init__, bound=True)
    return "\n\n".join([f"**`{name}`**  \n{docstring(name, cls)}", "\n".join(lines)]).strip()


def section(title: str, module: ModuleType, names: list[str], described: set[type]) -> str:
    kinds = defaultdict(list)  # The types that have one docstring share an entry.
    for name in names:
        thing = TYPES[name][0] if name in TYPES else getattr(module, name)
        if name in TYPES:
            thing = next((kind for kind in kinds if kind.__doc__ == thing.__doc__), thing)
        kinds[thing].append(name)
    entries = [entry(", ".join(same), thing, described) for thing, same in kinds.items()]
    return "\n\n".join([f"## {title}", *entries])


def page() -> str:
    listed, described = groups(), set()
    modules = [getattr(jitcore, name) for name in listed.pop("Modules")]
    sections = [section(title, jitcore, names, described) for title, names in listed.items()]
    for module in modules:
        shared = {*TYPES, *(jitcore.coop.__all__ if module is jitcore.nn else ())}
        title = f"`{module.__name__}`\n\n{docstring(module.__name__, module)}"
        names = [name for name in module.__all__ if name not in shared]
        sections.append(section(title, module, names, described))
    return HEAD + "\n" + "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

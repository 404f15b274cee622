"""Random programs under @syntax: each lane must do what Python does with that lane's numbers."""

import linecache
import random
from dataclasses import dataclass

import numpy as np
import pytest

import jitcore as jc

LANES, VARIABLES = 5, ["a", "b", "box.value", "record.value", "items[0]", "items[1]"]


class Box:
    def __init__(self, value):
        self.value = value

    def add(self, amount):
        self.value = (self.value + amount) % 97


@dataclass
class Record(Box):
    value: object


def statements(pick, depth):
    def value():
        return f"({pick(VARIABLES)} * {pick([1, 2, 3])} + {pick([*VARIABLES, '1', 'lane'])}) % 97"

    def block():
        return [f"    {line}" for _ in range(pick([1, 2])) for line in statements(pick, depth - 1)]

    def test():
        return pick([f"{value()} % 2 == 0", f"{value()} > 20", "number(1) > 0", "len(items) > 2"])

    i, trips = f"i{depth}", pick([f"{pick(VARIABLES)} % 3", "2", "lane % 3"])
    simple = [
        lambda: [f"{pick(VARIABLES)} = {value()}"],
        lambda: [f"{pick(VARIABLES)} ^= {value()}"],
        lambda: [f"scratch = {value()}", f"{pick(VARIABLES)} = scratch + 1"],
        lambda: [f"{pick(['box', 'record'])}.add({value()})"],
        lambda: [f"count(bins, {value()} + lane)"],
        lambda: [f"local[{value()} % 2] += lane", f"{pick(VARIABLES)} = local[0] % 97"],
    ]
    compound = [
        lambda: [f"if {test()}:", *block()],
        lambda: [f"if {test()}:", *block(), f"elif {test()}:", *block(), "else:", *block()],
        lambda: [f"{i} = number(0)", f"while {i} < {trips}:", f"    {i} += 1", *block()],
        lambda: ["for _ in range(2):", *block()],
    ]
    return pick(simple + compound * 2 if depth else simple)()


def program(seed):
    pick = random.Random(seed).choice
    lines = [
        "a, b, box, record = lane + 1, number(2), Box(number(3)), Record(lane * 2)",
        "items = [number(4), lane + 5]",
        *(line for _ in range(2) for line in statements(pick, 3)),
        f"return {', '.join(VARIABLES)}",
    ]
    return "\n    ".join(["def f(lane, number, count, bins, local):", *lines]) + "\n"


def count_number(bins, key):
    bins[key % len(bins)] += 1


def count_lanes(bins, key):
    jc.scatter_add(bins, 1, key % len(bins))


@pytest.mark.parametrize("seed", range(8))
def test_lanes_agree_with_python(t, mode, seed, monkeypatch):
    text, name, space = program(seed), f"<program {seed}>", {"Box": Box, "Record": Record}
    monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
    exec(compile(text, name, "exec"), space)
    size = LANES + seed % 2
    counts, bins = [0] * size, jc.zeros(t.Int32, size)
    want = [space["f"](lane, int, count_number, counts, [0, 0]) for lane in range(LANES)]
    lanes, local = jc.arange(t.Int32, LANES), jc.alloc_local(t.Int32, 2)
    got = jc.syntax(space["f"])(lanes, t.Int32, count_lanes, bins, local)
    jc.eval(got)
    assert [list(np.broadcast_to(x, LANES)) for x in got] == np.transpose(want).tolist(), text
    assert list(bins) == counts, text

"""Every back end agrees with eager NumPy on generated programs."""

import pytest

from tests.programs import check
from tests.programs.generator import MIXES, Program, Statement, generate

pytestmark = pytest.mark.filterwarnings("ignore:this line has compiled")

EXAMPLES = {"reference": 40, "llvm": 10, "cuda": 10}


@pytest.mark.parametrize("mix", MIXES)
def test_generated_programs_agree_with_numpy(t, mix):
    for seed in range(EXAMPLES[t.name]):
        program = generate(seed, mix)
        print(program)
        check(program, t)


KEPT = {
    "subtracting a saturated conversion of a constant": Program(
        (2, 7), ("Bool", "Int32", "Float32"), 983,
        [Statement("loop", 5, 2, 0, 3, 3773, ([
            Statement("switch", 7, 0, 4, 6, 2106, (
                [Statement("operate", 7, 6, 1, 3, 1179)], [], [],
            )),
        ],))], contract=False, threads=1, runs=1,
    ),
    "narrowing conversions of doubles that share their low word": Program(
        (2, 1023), ("Int64", "Bool", "UInt8"), 622,
        [
            Statement("derive", 1, 7, 6, 5, 3316, ([Statement("select", 0, 4, 2, 1, 3143)],)),
            Statement("derive", 7, 1, 4, 7, 2017, ([
                Statement("reduce", 1, 7, 3, 7, 1441), Statement("gather", 0, 2, 0, 1, 3390),
                Statement("scatter_reduce", 0, 6, 6, 6, 790),
            ],)),
        ],
    ),
    "a shift of a comparison by 64, in a branch": Program(
        (2, 2), ("UInt64", "Float16", "Float64"), 834,
        [Statement("branch", 1, 0, 7, 0, 424, (
            [Statement("operate", 7, 2, 2, 2, 3598), Statement("in_place", 7, 7, 7, 7, 4848)], [],
        ))],
    ),
    "a negated zero that came from a Bool": Program(
        (2, 2), ("Bool", "Float16", "Float64"), 994,
        [Statement("bitcast", 1, 1, 6, 0, 231), Statement("operate", 7, 0, 7, 6, 792)],
    ),
    "a negative byte as a UInt32, and then as a float": Program(
        (2, 2), ("Float16", "Int8", "UInt32"), 624,
        [
            Statement("operate", 2, 6, 4, 2, 1769), Statement("copy", 6, 1, 3, 7, 2335),
            Statement("copy", 2, 3, 5, 2, 2560),
        ],
    ),
    "flags that take each other's values in the derivative of a loop": Program(
        (2, 2), ("UInt32", "Int8", "Int8"), 843,
        [Statement("derive", 1, 3, 4, 0, 1655, ([Statement("loop", 2, 6, 3, 1, 4584, ([
            Statement("scatter_reduce", 6, 7, 6, 0, 4790), Statement("operate", 1, 7, 0, 7, 325),
        ],))],))],
    ),
    "a masked-off write to memory that is local to a branch": Program(
        (32, 1), ("Float16", "Float32", "UInt64"), 182,
        [Statement("switch", 7, 2, 5, 6, 2306, (
            [], [], [Statement("scatter", 6, 4, 1, 2, 3732), Statement("local", 7, 1, 1, 1, 642)],
        ))],
    ),
    "loop state that never changes": Program(
        (65, 3), ("Int32", "Float64", "Float64"), 804,
        [Statement("loop", 4, 3, 2, 7, 908, ([Statement("alias", 5, 0, 7, 1, 67)],))],
    ),
    "a selection in a branch between outer values that differ only in their derivatives": Program(
        (2, 2), ("Int8", "Float16", "Float64"), 85,
        [Statement("derive", 7, 5, 1, 6, 4300, ([Statement("switch", 7, 2, 2, 4, 1594, (
            [], [Statement("switch", 3, 6, 3, 4, 675, ([], [], []))], [],
        ))],))],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", KEPT)
def test_programs_that_once_failed(t, name):
    check(KEPT[name], t)

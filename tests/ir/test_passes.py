"""What each pass leaves of a small kernel."""

import pytest

from jitcore.ir.builder import Builder
from jitcore.ir.dtypes import VarType
from jitcore.ir.kernel import Kernel
from jitcore.ir.ops import Access, Op
from jitcore.ir.passes.bounds import check_bounds
from jitcore.ir.passes.carrying import carry
from jitcore.ir.passes.cleanup import eliminate_dead, simplify_regions
from jitcore.ir.passes.contraction import contract
from jitcore.ir.placement import PROLOGUE, ROOT, Placement
from jitcore.ir.verifier import verify


def kernel_of(function, dtype=VarType.Float32):
    builder = Builder()
    result = function(builder, builder.emit(Op.LOAD, dtype, attr=0))
    builder.emit(Op.STORE, result.dtype, (result,), 1)
    return builder.finish(Kernel((), 3, 1))


def count(kernel, *ops):
    verify(kernel)
    return [len(kernel.find(op)) for op in ops]


def test_only_a_product_with_one_use_is_fused():
    once = eliminate_dead(contract(kernel_of(lambda _, x: 1 - x * x)))
    twice = eliminate_dead(contract(kernel_of(lambda _, x: (x * x + 1) / (x * x))))
    assert (count(once, Op.FMA, Op.MUL), count(twice, Op.FMA, Op.MUL)) == ([1, 0], [0, 1])


def test_unused_loop_state_is_dropped():
    def loop(builder, x):
        return builder.loop(x < 9, [x, x], lambda a, b: [a + 1, b * b, a < 9])[0]

    assert count(eliminate_dead(kernel_of(loop)), Op.PARAM, Op.MUL) == [1, 0]


def test_invariant_work_leaves_the_loop():
    def loop(builder, x):
        uniform = builder.emit(Op.ARGUMENT, x.dtype, attr=0)
        return builder.loop(x < 9, [x], lambda a: [a + x * (uniform / 3), a < 9])[0]

    kernel = kernel_of(loop)
    scopes = Placement(kernel).scopes
    places = [scopes[kernel.find(op)[0]] for op in (Op.DIV, Op.MUL, Op.ADD)]
    assert places == [PROLOGUE, ROOT, *kernel.find(Op.SCOPE)]


@pytest.mark.parametrize(("shift", "inside"), [(0, 1), (1, 2)])
def test_a_body_reuses_what_the_condition_computed(shift, inside):
    def loop(builder, x):
        def body(a):
            following = a + (a * 3).apply(Op.SIN)
            return [following, ((following - shift) * 3).apply(Op.SIN) > 0]

        return builder.loop((x * 3).apply(Op.SIN) > 0, [x], body)[0]

    kernel = carry(kernel_of(loop))
    scopes = Placement(kernel).scopes
    assert count(kernel, Op.SIN, Op.PARAM) == [1 + inside, 3 - inside]
    assert sum(scopes[value] != ROOT for value in kernel.find(Op.SIN)) == inside


def test_a_branch_that_is_always_taken_is_inlined():
    def branch(builder, x):
        yes, no = (builder.literal(VarType.Bool, value) for value in (True, False))
        return builder.loop(yes, [x], lambda a: [a + 1, no])[0]

    assert count(simplify_regions(kernel_of(branch)), Op.REGION, Op.ADD) == [0, 1]


@pytest.mark.parametrize("checked", [True, False])
def test_only_checked_accesses_get_a_check(checked):
    def gather(builder, index):
        memory = builder.emit(Op.MEMORY, VarType.Float32, attr=2)
        operands = memory, index, builder.literal(VarType.Bool, True)
        return builder.emit(Op.GATHER, VarType.Float32, operands, Access(checked))

    assert count(check_bounds(kernel_of(gather, VarType.Int64)), Op.CHECK) == [checked]


def test_the_verifier_refuses_mixed_types():
    with pytest.raises(AssertionError, match="wrong operand types"):
        verify(kernel_of(lambda _, x: x + x.cast(VarType.Int32)))

"""Python's operators in terms of ops, once for everything that computes: arrays, rules, passes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

from jitcore.ir.ops import Op

S = TypeVar("S", bound="Operators")
F = TypeVar("F", bound=Callable[..., object])
_meanings: dict[object, tuple[Op, bool]] = {}


def _unary(op: Op) -> Callable[[S], S]:
    return lambda self: self._apply(op, self)


def _left(op: Op) -> Callable[[S, Any], S]:
    return _meaning(lambda self, other: self._apply(op, self, other), op, reflected=False)


def _right(op: Op) -> Callable[[S, Any], S]:
    return _meaning(lambda self, other: self._apply(op, other, self), op, reflected=True)


def _meaning(method: F, op: Op, reflected: bool) -> F:
    _meanings[method] = op, reflected
    return method


Comparison = Callable[["Operators", object], Any]


class Operators:
    """A mixin that sends every operator to `_apply`."""

    __slots__ = ()

    def _apply(self, op: Op, *operands: Any) -> Self:
        """Compute `op` of the operands, one of which is `self`."""
        raise NotImplementedError

    __neg__, __abs__, __invert__ = _unary(Op.NEG), _unary(Op.ABS), _unary(Op.NOT)
    __add__, __radd__ = _left(Op.ADD), _right(Op.ADD)
    __sub__, __rsub__ = _left(Op.SUB), _right(Op.SUB)
    __mul__, __rmul__ = _left(Op.MUL), _right(Op.MUL)
    __truediv__, __rtruediv__ = _left(Op.DIV), _right(Op.DIV)
    __floordiv__, __rfloordiv__ = _left(Op.FLOORDIV), _right(Op.FLOORDIV)
    __mod__, __rmod__ = _left(Op.MOD), _right(Op.MOD)
    __pow__, __rpow__ = _left(Op.POW), _right(Op.POW)
    __and__, __rand__ = _left(Op.AND), _right(Op.AND)
    __or__, __ror__ = _left(Op.OR), _right(Op.OR)
    __xor__, __rxor__ = _left(Op.XOR), _right(Op.XOR)
    __lshift__, __rlshift__ = _left(Op.SHL), _right(Op.SHL)
    __rshift__, __rrshift__ = _left(Op.SHR), _right(Op.SHR)

    __eq__: ClassVar[Comparison] = _left(Op.EQ)
    __ne__: ClassVar[Comparison] = _left(Op.NE)
    __lt__: ClassVar[Comparison] = _left(Op.LT)
    __le__: ClassVar[Comparison] = _left(Op.LE)
    __gt__: ClassVar[Comparison] = _right(Op.LT)
    __ge__: ClassVar[Comparison] = _right(Op.LE)
    __hash__ = object.__hash__


BINARY = {
    name: _meanings[x] for name, x in vars(Operators).items() if callable(x) and x in _meanings
}
"""For each method with two operands, its op and whether `self` is the second."""


def binary_operators(
    make: Callable[[str, Op, bool], Callable[..., object]],
) -> Callable[[type[S]], type[S]]:
    """Give a class `make(name, op, reflected)` as each binary operator that it does not define."""

    def decorate(cls: type[S]) -> type[S]:
        for name, meaning in BINARY.items():
            if name not in vars(cls):
                setattr(cls, name, make(name, *meaning))
        return cls

    return decorate

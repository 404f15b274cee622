"""One small vocabulary twice: on a back end, and in eager NumPy, sharing no code."""

import operator

import numpy as np
from ml_dtypes import bfloat16

import jitcore as jc
from jitcore import coop
from jitcore.array.base import array_type
from jitcore.array.nested.vectors import ArrayX
from jitcore.array.tensor import Tensor

_UFUNCS = {
    "Add": np.add, "Mul": np.multiply, "Min": np.minimum, "Max": np.maximum,
    "And": np.bitwise_and, "Or": np.bitwise_or,
}  # fmt: skip
_LENIENT = jc.ADFlag.Default | jc.ADFlag.AllowNoGrad
_STEP, _DIFFERENCE = 1e-100, 1e-7


class Traced:
    def __init__(self, types):
        self.types = types

    def array(self, dtype, values):
        return getattr(self.types, dtype)(values)

    cast = array

    def full(self, dtype, number, width):
        return jc.full(getattr(self.types, dtype), number, width)

    def lane(self, width):
        return jc.arange(self.types.UInt32, width)

    def bitcast(self, dtype, x):
        return jc.reinterpret_array(getattr(self.types, dtype), x)

    def apply(self, name, *operands):
        return (getattr(operator, name, None) or getattr(jc, name))(*operands)

    def apply_in_vectors(self, name, *operands):
        vectors = [coop.CoopVec(x, -x) for x in operands]
        first, second = self.apply(name, *vectors)
        return jc.select(self.lane(len(first)) % 2 == 0, first, second)

    def through_vectors(self, function, length, *operands):
        return function(*(coop.CoopVec([x] * length) for x in operands))[length // 2]

    def update(self, name, target, operand):
        return getattr(operator, "i" + name.strip("_"))(target, operand)

    def gather(self, source, index, mask):
        return jc.gather(type(source), source, index, mask)

    def gather_record(self, source, length, index, mask):
        record = array_type(ArrayX, source._dtype, source._backend)
        return list(jc.gather(record, source, index, mask, shape=(length, len(index))))

    def scatter(self, combine, target, value, index, mask):
        if isinstance(value, list):
            value = array_type(ArrayX, target._dtype, target._backend)(*value)
        if combine == "Identity":
            jc.scatter(target, value, index, mask)
        else:
            jc.scatter_reduce(jc.ReduceOp[combine], target, value, index, mask)

    def increment(self, target, index, mask):
        return jc.scatter_inc(target, index, mask)

    def reduce(self, name, x):
        return type(x)(getattr(jc, name)(x))  # A sum of bytes has 64 bits.

    def compress(self, mask):
        return jc.compress(mask)

    def rearrange(self, name, x, count):
        if name == "concat":
            return jc.concat([x[-count:], x])
        return jc.flip(x) if name == "flip" else getattr(jc, name)(x, count)

    def _tensor(self, x, shape):
        return array_type(Tensor, x._dtype, x._backend)(x, shape)

    def slice(self, x, shape, key):
        return self._tensor(x, shape)[key].array

    def assign_slice(self, x, shape, key, source, source_key):
        tensor = self._tensor(x, shape)
        tensor[key] = self._tensor(source, shape)[source_key]
        return tensor.array

    def local(self, value, size, width):
        return jc.alloc_local(type(value), size, value)

    def exchange(self, local, value, write_at, read_at, mask):
        local.write(value, write_at, mask)
        return local.read(read_at)

    def network(self, matrix, bias, layout, elements, trips, adding, total, mask):
        weights = self._tensor(type(elements[0])(matrix.ravel()), matrix.shape)
        weights = coop.pack(weights, layout=layout) if layout else coop.view(weights)
        x = coop.CoopVec(*elements)
        y = jc.maximum(coop.matvec(weights, x, bias), 0)

        def again(y):
            return (coop.matvec(weights, jc.clip(coop.matvec(weights, y, transpose=True), -1, 1)),)

        if trips is not None:
            (y,) = self.loop([y], trips, again, "symbolic")
        a, b = (y, x) if adding != "corner" else (coop.CoopVec(y[0]), coop.CoopVec(x[0]))
        rows, cols = len(a), 1 if adding == "vector" else len(b)
        target = coop.MatrixView(total, (rows, cols), "row_major", 3, cols, rows * cols)
        if adding == "vector":
            coop.accumulate(target, a, mask)
        else:
            coop.outer_product_accumulate(target, a, b, mask)
        return list(coop.matvec(weights, y, transpose=True))[-1]

    def matvec(self, table, shape, elements, transpose, packed):
        matrix = self._tensor(table, shape)
        matrix = coop.pack(matrix, layout="training") if packed else coop.view(matrix)
        return list(coop.matvec(matrix, coop.CoopVec(*elements), transpose=transpose))

    def detach(self, x):
        return jc.detach(x)

    def tangents(self, function, points, directions):
        jc.enable_grad(points)
        outputs = function(*points)
        jc.set_grad(points, directions)
        return jc.forward_to(outputs, flags=_LENIENT)

    def gradients(self, function, points, directions):
        jc.enable_grad(points)
        jc.backward(function(*points), flags=_LENIENT)
        return [jc.sum(x.grad * direction) for x, direction in zip(points, directions)]

    def backward_in_loop(self, function, trips):
        """Outputs with the gradients of `trips` times the function: none, as that is done here."""
        self.loop([], trips, lambda: jc.backward(function(), flags=_LENIENT) or (), "symbolic")
        return []

    def slope(self, function, points, directions):
        """The derivative of the sum of all outputs along the directions, as a function."""
        copies = [type(x)(x) for x in points]
        jc.enable_grad(copies)
        jc.backward(function(*copies), flags=_LENIENT, create_graph=True)
        terms = [jc.sum(x.grad * direction) for x, direction in zip(copies, directions)]
        jc.clear_grad(copies)
        return [sum(terms)]

    def loop(self, state, trips, body, mode, bound=None):
        _, *state = jc.while_loop(
            (self.array("UInt32", 0), *state),
            lambda i, *_: i < trips,
            lambda i, *s: (i + 1, *body(*s)),
            mode=mode,
            max_iterations=bound,
        )
        return state

    def branch(self, state, condition, bodies, mode):
        return jc.if_stmt(tuple(state), condition, *bodies, mode=mode)

    def switch(self, state, index, bodies, mode):
        # As the last argument, a Bool would be taken for a mask.
        targets = [lambda state, body=body: body(*state) for body in bodies]
        return jc.switch(index, targets, tuple(state), mode=mode)

    def freeze(self, function):
        return jc.freeze(function, constants=[np.random])

    def fragment(self, function):
        return jc.fragment(function)

    def evaluate(self, name, arrays):
        getattr(jc, name)(*arrays)

    def read(self, x):
        return x.numpy()


class Box:
    """An array that has an identity. Its values are replaced, never changed."""

    def __init__(self, values):
        self.values = np.atleast_1d(values)

    def __len__(self):
        return len(self.values)


def _unbox(operands):
    return [x.values if isinstance(x, Box) else x for x in operands]


def _plain(x):
    return x.astype(np.float32) if getattr(x, "dtype", None) == bfloat16 else x


def _convert(values, dtype):
    values = _plain(values)
    if dtype == bfloat16:  # `astype` would round twice.
        exact = values.astype(np.longdouble)
        last_place = np.maximum(np.frexp(exact)[1], -125) - 8
        values = np.ldexp(np.rint(np.ldexp(exact, -last_place)), last_place).astype(np.float32)
    if values.dtype.kind != "f" or dtype.kind not in "iu":
        return values.astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = values.astype(np.float64)
    result = np.where((values > low) & (values < high), values, 0).astype(dtype)
    result[values <= low], result[values >= high] = low, high
    return result


def _of_digits(function):
    """A function of a string of binary digits, as one of integer arrays."""

    def apply(x):
        unsigned = x.view(f"u{x.itemsize}")
        digits = [format(n, f"0{8 * x.itemsize}b") for n in unsigned.tolist()]
        return np.array([function(each) for each in digits], unsigned.dtype).view(x.dtype)

    return apply


_FUNCTIONS = {
    "select": np.where,
    "round": np.rint,
    "fma": lambda a, b, c: a * b + c,
    "mul_hi": lambda a, b: (a.astype(object) * b.astype(object) >> 8 * a.itemsize).astype(a.dtype),
    "popcnt": _of_digits(lambda digits: digits.count("1")),
    "lzcnt": _of_digits(lambda digits: (digits + "1").index("1")),
    "tzcnt": _of_digits(lambda digits: (digits[::-1] + "1").index("1")),
    "brev": _of_digits(lambda digits: int(digits[::-1], 2)),
}


class Eager:
    """Control flow runs every body on all lanes, with `active` masking its side effects."""

    active = np.True_

    def array(self, dtype, values):
        return Box(np.array(values, dtype.lower()))

    def cast(self, dtype, x):
        return Box(_convert(x.values, np.dtype(dtype.lower())))

    def full(self, dtype, number, width):
        return Box(np.full(width, number, dtype.lower()))

    def lane(self, width):
        return Box(np.arange(width, dtype=np.uint32))

    def bitcast(self, dtype, x):
        return Box(x.values.view(dtype.lower()))

    def apply(self, name, *operands):
        function = _FUNCTIONS.get(name) or getattr(operator, name, None) or getattr(np, name)
        operands = _unbox(operands)
        result = function(*map(_plain, operands))
        widened = result.dtype == np.float32 and any(_plain(x) is not x for x in operands)
        return Box(result.astype(bfloat16) if widened else result)

    def apply_in_vectors(self, name, *operands):
        first = self.apply(name, *operands).values
        second = self.apply(name, *(-x for x in _unbox(operands))).values
        return Box(np.where(np.arange(len(first)) % 2, second, first))

    def through_vectors(self, function, length, *operands):
        return function(*operands)

    def update(self, name, target, operand):
        target.values = self.apply(name, target, operand).values
        return target

    def gather(self, source, index, mask):
        index, mask = np.broadcast_arrays(index.values, mask.values)
        result = np.zeros(len(index), source.values.dtype)
        result[mask] = source.values[index[mask]]
        return Box(result)

    def gather_record(self, source, length, index, mask):
        return [self.gather(source, Box(index.values * length + i), mask) for i in range(length)]

    def scatter(self, combine, target, value, index, mask):
        old = target.values
        if isinstance(value, list):
            *fields, first, mask = np.broadcast_arrays(*_unbox([*value, index, mask]))
            value, mask = np.stack(fields), Box(mask)
            index = first.astype(np.int64) * len(fields) + np.arange(len(fields))[:, None]
        *operands, mask = np.broadcast_arrays(*_unbox((value, index)), mask.values & self.active)
        value, index = (operand[mask] for operand in operands)
        if combine == "Identity":
            target.values = old.copy()
            target.values[index] = value
        else:
            wide = old.astype(np.float32 if old.dtype in (np.float16, bfloat16) else old.dtype)
            _UFUNCS[combine].at(wide, index, _plain(value))
            target.values = wide.astype(old.dtype)

    def increment(self, target, index, mask):
        before = self.gather(target, index, mask)
        self.scatter("Add", target, self.array("UInt32", 1), index, mask)
        return before

    def reduce(self, name, x):
        values = x.values.astype(np.float64) if "float" in x.values.dtype.name else x.values
        result = np.cumsum(values) - values if name == "prefix_sum" else getattr(np, name)(values)
        return Box(np.asarray(result).astype(x.values.dtype))

    def compress(self, mask):
        return Box(np.flatnonzero(mask.values).astype(np.uint32))

    def rearrange(self, name, x, count):
        if name == "concat":
            return Box(np.concatenate([x.values[-count:], x.values]))
        return Box(x.values[::-1] if name == "flip" else getattr(np, name)(x.values, count))

    def slice(self, x, shape, key):
        return Box(x.values.reshape(shape)[key].ravel())

    def assign_slice(self, x, shape, key, source, source_key):
        result = x.values.reshape(shape).copy()
        result[key] = source.values.reshape(shape)[source_key]
        return Box(result.ravel())

    def local(self, value, size, width):
        return Box(np.broadcast_to(value.values, (size, width)))

    def exchange(self, local, value, write_at, read_at, mask):
        chosen = np.arange(len(local))[:, None] == write_at.values
        local.values = np.where(chosen & mask.values & self.active, value.values, local.values)
        return Box(local.values[read_at.values, np.arange(local.values.shape[1])])

    def network(self, matrix, bias, layout, elements, trips, adding, total, mask):
        x, matrix = np.stack(_unbox(elements)).astype(np.float64), matrix.astype(np.float64)
        y = np.maximum(matrix @ x + (0 if bias is None else bias[:, None]), 0)
        for i in range(0 if trips is None else trips.values.max(initial=0)):
            y = np.where(i < trips.values, matrix @ np.clip(matrix.T @ y, -1, 1), y)
        a = y * (mask.values & self.active)
        added = {"corner": a[0] @ x[0], "outer": a @ x.T, "vector": a.sum(1)}[adding].ravel()
        total.values = total.values.copy()
        total.values[3 : 3 + len(added)] += added
        return Box((matrix.T @ y)[-1].astype(elements[0].values.dtype))

    def matvec(self, table, shape, elements, transpose, packed):
        matrix, x = table.values.reshape(shape), np.stack(np.broadcast_arrays(*_unbox(elements)))
        return [Box(row) for row in (matrix.T if transpose else matrix) @ x]

    def detach(self, x):
        return Box(x.values.real)

    def tangents(self, function, points, directions):
        """The imaginary part of f(x + i h d) is h f'(x) d, and no difference cancels its digits."""
        pairs = zip(_unbox(points), _unbox(directions))
        outputs = function(*(Box(x + np.complex128(_STEP * 1j) * d) for x, d in pairs))
        return [
            Box((y.values.imag / np.float64(_STEP)).astype(points[0].values.dtype)) for y in outputs
        ]

    def gradients(self, function, points, directions):
        """For each argument, the slope of the sum of all outputs along its direction alone."""
        slopes = []
        for chosen in directions:
            alone = [Box(d.values * (d is chosen)) for d in directions]
            tangents = np.concatenate(_unbox(self.tangents(function, points, alone)))
            slopes.append(self.reduce("sum", Box(tangents)))
        return slopes

    def backward_in_loop(self, function, trips):
        return [Box(function().values * trips.values)]

    def slope(self, function, points, directions):
        def total(step):
            moved = [Box(x + step * d) for x, d in zip(_unbox(points), _unbox(directions))]
            return np.concatenate(_unbox(function(*moved))).sum()

        return [Box((total(_DIFFERENCE) - total(-_DIFFERENCE)) / (2 * _DIFFERENCE))]

    def _where(self, mask, body, state):
        before = self.active
        self.active = before & mask
        results = body(*(Box(x.values) for x in state))
        self.active = before
        return [Box(np.where(mask, new.values, old.values)) for new, old in zip(results, state)]

    def loop(self, state, trips, body, mode, bound=None):
        for i in range(trips.values.max(initial=0)):
            state = self._where(i < trips.values, body, state)
        return state

    def branch(self, state, condition, bodies, mode):
        return self.switch(state, Box(~condition.values), bodies, mode)

    def switch(self, state, index, bodies, mode):
        for position, body in enumerate(bodies):
            state = self._where(index.values == position, body, state)
        return state

    def freeze(self, function):
        return function

    fragment = freeze

    def evaluate(self, name, arrays):
        pass

    def read(self, x):
        return x.values

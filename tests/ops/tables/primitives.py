"""A row for each primitive, over all its element types.

Each row's last sample holds its extremes: the slow emitters run that one.
"""

import functools
import itertools
import operator

import numpy as np
import scipy.special

import functrace as ft
from functrace.core import dtypes
from functrace.core.errors import ShapeError
from functrace.primitives import elementary, indexed, matmul, movement, reductions, windows
from functrace.primitives import pointwise as ops
from functrace.primitives.barrier import labelled
from tests.ops.spec import COMPLEX, FLOATS, OpSpec
from tests.ops.spec import INTEGERS as COMMON_INTEGERS

INTEGERS = (*COMMON_INTEGERS, np.uint16)
BOOL = (np.bool_,)
REAL, INEXACT, BITS = FLOATS + INTEGERS, FLOATS + COMPLEX, INTEGERS + BOOL
NUMBER = REAL + COMPLEX
ANY = NUMBER + BOOL
# Moving an element depends only on its size.
EACH_SIZE = (np.float32, np.bool_, FLOATS[3], np.int64, np.complex128)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def in_python(function):
    """An integer reference in unbounded arithmetic, wrapped to the operands' type."""

    def reference(*operands):
        dtype = operands[0].dtype
        bits = 8 * dtype.itemsize
        wrapped = np.vectorize(lambda *xs: function(*map(int, xs), bits) % 2**bits, [np.uint64])
        return wrapped(*operands).astype(dtype)

    return reference


def finite_for_complex(make, extremes):
    # Complex infinities differ between C libraries, and zero is a pole or branch point.
    return make(7, low=-9, high=9) if make.dtype.kind == "c" else extremes


def unary(primitive, reference, types, low=-2.0, high=2.0, more=(), **options):
    def samples(make):
        extremes = np.concatenate([make.extremes(), np.array(more).astype(make.dtype)])
        line = np.concatenate([make(37, low=low, high=high), finite_for_complex(make, extremes)])
        return [(make(3, 5, low=low, high=high),), (line,)]

    return OpSpec(primitive.name, primitive, reference, samples, types, **options)


def binary(primitive, reference, types, low=-2.0, high=2.0, **options):
    def samples(make):
        draw = functools.partial(make, low=low, high=high)
        line = np.concatenate([finite_for_complex(make, make.extremes()), draw(4)])
        return [(draw(3, 1, 5), draw(2, 5)), (line[:, None], line)]

    mixed = ((ones(2, dtype=types[0]), ones(2, dtype=np.int16)), TypeError, "does not accept")
    return OpSpec(
        primitive.name, primitive, reference, samples, types, bad_inputs=[mixed], **options
    )


def _truncated(x, y, bits):
    return -1 if y == 0 else abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


def _div(x, y):
    return in_python(_truncated)(x, y) if x.dtype.kind in "iu" else x / y


def _rem(x, y):
    integer = in_python(lambda x, y, bits: x - y * _truncated(x, y, bits))
    return integer(x, y) if x.dtype.kind in "iu" else np.fmod(x, y)


def _shift(direction):
    return in_python(lambda x, count, bits: direction(x, count if 0 <= count < bits else bits))


def _threefry(key, counter, bits):
    """Threefry-2x32-20, round by round as its paper gives it."""
    mask = 2**32 - 1
    keys = [key >> 32, key & mask, key >> 32 ^ key & mask ^ 0x1BD11BDA]
    a, b = (counter >> 32) + keys[0] & mask, counter + keys[1] & mask
    for step in range(1, 21):
        distance = (13, 15, 26, 6, 17, 29, 16, 24)[(step - 1) % 8]
        a = a + b & mask
        b = (b << distance & mask | b >> 32 - distance) ^ a
        if step % 4 == 0:
            a, b = a + keys[step // 4 % 3] & mask, b + keys[(step // 4 + 1) % 3] + step // 4 & mask
    return a << 32 | b


def _converted(x, dtype):
    if x.dtype.kind in "fc" and dtype in dtypes.INTEGER:
        least, greatest = dtypes.limits(dtype)
        clipped = [0 if v != v else int(min(max(v, least), greatest)) for v in x.real.tolist()]
        return np.array(clipped, dtype)
    return (x.real if dtype in dtypes.REAL else x).astype(dtype)


def conversion(target):
    """A 64-bit target is narrowed again, since a row cannot ask for one outside 64-bit mode."""
    target = np.dtype(target)
    final = {"float64": "float32", "complex128": "complex64"}.get(target.name, target)

    def fn(x):
        y = ops.convert(x, dtype=target, weak=False)
        if target in (dtypes.int64, dtypes.uint64):
            return [ops.converted(word, dtypes.uint32) for word in (y, y >> 32)]
        return ops.converted(y, np.dtype(final))

    def reference(x):
        y = _converted(x, target)
        if target in (dtypes.int64, dtypes.uint64):
            return [word.astype(np.uint32) for word in (y, y >> 32)]
        return y.astype(final)

    def samples(make):
        large = make(5, low=-6e4, high=6e4) if make.dtype in dtypes.FLOATING else make(5)
        return [(np.concatenate([make(6), large, make.extremes()]),)]

    return OpSpec(f"convert to {target}", fn, reference, samples, ANY, differentiable=False)


def _float_of_same_size(x):
    return np.dtype(f"float{8 * x.dtype.itemsize}")


def _bitcast_there_and_back(x):
    floats = ops.bitcast(x, dtype=_float_of_same_size(x))
    return floats < 0, ops.bitcast(floats, dtype=x.dtype)


def power_by(exponent, types):
    return OpSpec(
        f"integer_pow {exponent}",
        lambda x: elementary.integer_pow(x, exponent=exponent),
        lambda x: x**exponent,
        lambda make: [(make(5, low=0.5),), (finite_for_complex(make, make.extremes()),)],
        types,
    )


HALVES = (-2.5, -1.5, -0.5, 0.5, 1.5, 2.5)
TAILS = (1e-4, -1e-4, 9.0, -9.0, 30.0, -30.0, 200.0, -200.0)
POSITIVE = {"low": 0.2, "high": 4.0, "more": TAILS}
WITHIN_ONE = {"low": -0.9, "high": 0.9, "more": (1e-4, 0.999, 1.5)}

POINTWISE = [
    binary(ops.add, np.add, NUMBER),
    binary(ops.sub, np.subtract, NUMBER),
    binary(ops.mul, np.multiply, NUMBER),
    binary(ops.div, _div, NUMBER, low=0.5),
    binary(ops.rem, _rem, REAL, low=0.3),
    binary(ops.maximum, np.maximum, REAL + BOOL),
    binary(ops.minimum, np.minimum, REAL + BOOL),
    binary(ops.eq, np.equal, ANY),
    binary(ops.ne, np.not_equal, ANY),
    binary(ops.lt, np.less, REAL + BOOL),
    binary(ops.le, np.less_equal, REAL + BOOL),
    binary(ops.and_, np.bitwise_and, BITS),
    binary(ops.or_, np.bitwise_or, BITS),
    binary(ops.xor, np.bitwise_xor, BITS),
    binary(ops.shift_left, _shift(operator.lshift), INTEGERS, high=17),
    binary(ops.shift_right, _shift(operator.rshift), INTEGERS, high=17),
    binary(ops.threefry, in_python(_threefry), [np.uint64], high=1e18),
    binary(ops.complex_, np.vectorize(complex), FLOATS[:2]),
    unary(ops.neg, np.negative, NUMBER),
    unary(ops.abs_, np.abs, NUMBER),
    unary(ops.sign, np.sign, REAL),
    unary(ops.floor, np.floor, FLOATS, more=HALVES),
    unary(ops.ceil, np.ceil, FLOATS, more=HALVES),
    unary(ops.round_, np.rint, FLOATS, more=HALVES),
    unary(ops.not_, np.invert, BITS),
    unary(ops.real, np.real, COMPLEX),
    unary(ops.imag, np.imag, COMPLEX),
    unary(ops.cloned, np.copy, [np.uint64]),
    unary(ops.stop_gradient, np.copy, EACH_SIZE, differentiable=False),
    OpSpec(
        "select",
        ops.select,
        np.where,
        lambda make: [
            (make.mask(3, 5), make(5), make(3, 1)),
            (make.mask(7), make.extremes(), make()),
        ],
        ANY,
        bad_inputs=[((ones(2), ones(2), ones(2)), TypeError, "needs a boolean")],
    ),
    *map(conversion, ANY),
    OpSpec(
        "convert there and back",
        lambda x: ops.converted(ops.converted(x, dtypes.complex128) * 1j * x, x.dtype),
        lambda x: 1j * x * x if x.dtype.kind == "c" else 0 * x,
        lambda make: [(make(5),)],
        [np.complex64, np.float32],
    ),
    OpSpec(
        "bitcast",
        _bitcast_there_and_back,
        lambda x: (x.view(_float_of_same_size(x)) < 0, x),
        lambda make: [(make(9, low=-5e3, high=5e3) * (make.dtype.itemsize**7 // 128),)],
        [np.int32, np.int16, np.int64, np.uint32],
        bad_inputs=[((ones(2, dtype=np.complex64),), TypeError, "reinterpret")],
    ),
]

ELEMENTARY = [
    *(power_by(exponent, NUMBER) for exponent in (2, 5)),
    *(power_by(exponent, INEXACT) for exponent in (1, -3)),
    binary(elementary.pow_, np.power, FLOATS, low=0.2),
    OpSpec("complex pow", elementary.pow_, np.power, lambda make: [(make(9), make(9))], COMPLEX),
    binary(elementary.atan2, np.arctan2, FLOATS),
    unary(elementary.sqrt, np.sqrt, INEXACT, **POSITIVE),
    unary(elementary.rsqrt, lambda x: 1 / np.sqrt(x), INEXACT, **POSITIVE),
    unary(elementary.cbrt, np.cbrt, FLOATS, **POSITIVE),
    *(
        unary(getattr(elementary, name), getattr(np, name), INEXACT, **POSITIVE)
        for name in ("log", "log2", "log10", "log1p")
    ),
    *(
        unary(getattr(elementary, name), getattr(np, name), INEXACT, more=TAILS)
        for name in ("exp", "exp2", "expm1", "sin", "cos", "sinh", "cosh")
    ),
    unary(elementary.tan, np.tan, INEXACT, low=-1.2, high=1.2, more=TAILS),
    unary(elementary.tanh, np.tanh, INEXACT, low=-1.2, high=1.2, more=TAILS),
    unary(elementary.asin, np.arcsin, INEXACT, **WITHIN_ONE),
    unary(elementary.acos, np.arccos, INEXACT, **WITHIN_ONE),
    unary(elementary.atanh, np.arctanh, INEXACT, **WITHIN_ONE),
    unary(elementary.atan, np.arctan, INEXACT, more=TAILS),
    unary(elementary.asinh, np.arcsinh, INEXACT, more=TAILS),
    unary(elementary.acosh, np.arccosh, INEXACT, low=1.1, high=4.0, more=TAILS),
    unary(elementary.logistic_slope, lambda x: np.cosh(x / 2) ** -2 / 4, INEXACT, -2, 2, TAILS),
    unary(elementary.sech_squared, lambda x: np.cosh(x) ** -2, INEXACT, -1.2, 1.2, TAILS),
    unary(elementary.logistic, lambda x: 1 / (1 + np.exp(-x)), INEXACT, more=TAILS),
    unary(elementary.erf, scipy.special.erf, FLOATS, more=TAILS),
    unary(elementary.erfc, scipy.special.erfc, FLOATS, more=TAILS),
]


def moving(primitive, reference, shapes, bad_shape=None, **params):
    """A row for a primitive of one operand. `params` suit each of `shapes`."""
    bad = [((ones(*bad_shape),), ShapeError, "array")] if bad_shape else []
    samples = lambda make: [(make(*shape),) for shape in shapes]
    name = " ".join([primitive.name, *(f"{key}={value}" for key, value in params.items())])
    fn = functools.partial(primitive, **params)
    return OpSpec(name, fn, reference, samples, EACH_SIZE, bad_inputs=bad)


def _padded(x):
    result = np.zeros((x.shape[0] + 3, 3 + max(3 * x.shape[1] - 2, 0)), x.dtype)
    result[1:-2, :-3:3] = x
    return result


MOVEMENT = [
    OpSpec(
        "iota",
        lambda x: movement.iota(size=x.size, dtype=x.dtype),
        lambda x: np.arange(x.size).astype(x.dtype),
        lambda make: [(make(5),), (make(0),), (make(37),)],
        NUMBER,
    ),
    moving(
        movement.broadcast,
        lambda x: np.broadcast_to(x, (2, 3, 5)),
        [(3, 1), (), (2, 1, 5)],
        (2,),
        shape=(2, 3, 5),
    ),
    moving(movement.reshape, lambda x: x.reshape(5, 6), [(2, 3, 5), (30,)], (7,), shape=(5, 6)),
    moving(
        movement.transpose,
        lambda x: x.transpose(2, 0, 1),
        [(2, 3, 5), (1, 0, 3), (3, 17, 19)],
        (2,),
        axes=(2, 0, 1),
    ),
    moving(
        movement.flip, lambda x: x[::-1, :, ::-1], [(2, 3, 5), (0, 1, 1), (3, 1, 37)], axes=(0, 2)
    ),
    moving(
        movement.slice_,
        lambda x: x[1:3, 2:9:3],
        [(3, 9), (5, 11)],
        (3, 8),
        starts=(1, 2),
        steps=(1, 3),
        shape=(2, 3),
    ),
    moving(movement.pad, _padded, [(3, 5), (0, 0), (1, 19)], (2,), padding=((1, 2, 0), (0, 3, 2))),
    moving(
        movement.split,
        lambda x: np.split(x, [2, 2], axis=1),
        [(3, 7), (0, 7), (2, 7, 9)],
        (2, 6),
        axis=1,
        sizes=(2, 0, 5),
    ),
    OpSpec(
        "concat",
        lambda *parts: movement.concat(*parts, axis=1),
        lambda *parts: np.concatenate(parts, 1),
        lambda make: [(make(3, 2), make(3, 0), make(3, 5)), (make(1, 19, 3), make(1, 1, 3))],
        EACH_SIZE,
        bad_inputs=[((ones(2, 3), ones(3, 3)), ShapeError, "Cannot concatenate")],
    ),
]

UFUNCS = {
    "add": (np.add, NUMBER),
    "mul": (np.multiply, NUMBER),
    "max": (np.maximum, REAL + BOOL),
    "min": (np.minimum, REAL + BOOL),
    "and": (np.bitwise_and, BITS),
    "or": (np.bitwise_or, BITS),
    "xor": (np.bitwise_xor, BITS),
}


def along_axes(make):
    """Samples of three axes. In the last, each pair of extremes meets along the middle one."""
    pairs = np.array(list(itertools.product(make.extremes(), repeat=2)), make.dtype)
    near_one = (
        make(2, 37, 19, low=0.9, high=1.1) if make.dtype in dtypes.FLOATING else make(2, 9, 5)
    )
    return [(make(2, 5, 3),), (near_one,), (pairs[:, :, None],)]


def _bounds(op, x):
    return {"initial": dtypes.limits(x.dtype)[op == "min"]} if op in ("max", "min") else {}


def reduction(op, axes, types):
    return OpSpec(
        f"reduce {op} {axes}",
        lambda x: reductions.reduce(x, op=op, axes=axes),
        lambda x: UFUNCS[op][0].reduce(x, axes, x.dtype, **_bounds(op, x)),
        lambda make: [*along_axes(make)[:2], (make(2, 0, 3),), along_axes(make)[2]],
        types,
        bad_inputs=[((ones(2, dtype=types[0]),), ShapeError, "Cannot reduce")],
    )


def running(op, reverse, types):
    turn = (lambda x: x[:, ::-1]) if reverse else (lambda x: x)
    return OpSpec(
        f"cumulative {op}{' reversed' * reverse}",
        lambda x: reductions.cumulative(x, op=op, axis=1, reverse=reverse),
        lambda x: turn(UFUNCS[op][0].accumulate(turn(x), 1, x.dtype)),
        along_axes,
        types,
    )


def ranking(name, primitive, reference, **params):
    fn = lambda x: primitive(x, axis=1, dtype=dtypes.int32, **params)
    return OpSpec(name, fn, lambda x: reference(x, axis=1), along_axes, REAL + BOOL)


REDUCTIONS = [
    *(reduction(op, (1,), types) for op, (_, types) in UFUNCS.items()),
    *(reduction(op, (1, 2), types[:1]) for op, (_, types) in UFUNCS.items()),
    reduction("add", (0, 2), FLOATS[:2]),
    reduction("max", (0, 1, 2), FLOATS[:2]),
    *(running(op, False, UFUNCS[op][1]) for op in ("add", "mul", "max", "min")),
    *(running(op, True, FLOATS[:1]) for op in ("add", "mul", "max")),
    ranking("argmax", reductions.arg_reduce, np.argmax, op="max"),
    ranking("argmin", reductions.arg_reduce, np.argmin, op="min"),
    OpSpec(
        "arg_least",
        lambda x: reductions.arg_least(x, axis=1, count=min(2, x.shape[1])),
        lambda x: np.argsort(x, axis=1, kind="stable")[:, :2],
        along_axes,
        REAL + BOOL,
    ),
    ranking("argsort", reductions.argsort, functools.partial(np.argsort, kind="stable")),
]


def _places(x, indices):
    """Each position among the indices, with the place in `x` that it names, if there is one."""
    for position in np.ndindex(indices[0].shape):
        place = tuple(int(index[position]) for index in indices)
        if all(0 <= i < length for i, length in zip(place, x.shape)):
            yield position, place


def _gathered(x, *indices):
    result = np.zeros(indices[0].shape + x.shape[len(indices) :], x.dtype)
    for position, place in _places(x, indices):
        result[position] = x[place]
    return result


def _gather_samples(make):
    loose = lambda *shape, high: make.indices(*shape, low=-1, high=high + 1)
    return [
        (make(4, 3, 2), loose(2, 5, high=4), loose(2, 5, high=3)),
        (make(5, 19), make.indices(high=5)),
        (make(0, 3), loose(4, high=0)),
        (make(300), np.array([0, 255, 7], np.uint8)),
        (make(7), np.array([2**31 - 1, -(2**31), 6, 7, -1, 0, 3, 3, 3], np.int32)),
    ]


def scattering(combine, unique, types):
    def reference(x, updates, *indices):
        result = x.copy()
        for position, place in _places(x, indices):
            new = updates[position]
            result[place] = new if combine == "set" else UFUNCS[combine][0](result[place], new)
        return result

    def samples(make):
        if unique:
            places = make.rng.permutation(7).astype(np.int32) - 1
            return [(make(5, 3), make(7, 3), places), (make(5, 19), make(19), make.indices(high=5))]
        rows, columns = (make.indices(2, 7, low=-1, high=high) for high in (4, 2))
        places = np.array([0, 0, 6, 2**31 - 1, 5, -(2**31), 3], np.int32)
        extremes = (make.extremes(), make.extremes()[::-1], places)
        return [(make(3, 2, 3), make(2, 7, 3), rows, columns), extremes]

    return OpSpec(
        f"scatter {combine}{' unique' * unique}",
        functools.partial(indexed.scatter, combine=combine, unique=unique),
        reference,
        samples,
        types,
        bad_inputs=[((ones(3), ones(2), ones(4, dtype=np.int32)), ShapeError, "needs updates")],
    )


SCATTERS = {"set": EACH_SIZE, "add": NUMBER, "mul": NUMBER, "max": REAL, "min": REAL}
INDEXED = [
    OpSpec(
        "gather",
        indexed.gather,
        _gathered,
        _gather_samples,
        EACH_SIZE,
        bad_inputs=[((ones(3), ones(2)), TypeError, "must be integers")],
    ),
    *(scattering(combine, False, types) for combine, types in SCATTERS.items()),
    *(scattering(combine, True, types[:1]) for combine, types in SCATTERS.items()),
]

MATMULS = [
    OpSpec(
        "matmul",
        lambda a, b: matmul.matmul(a, b, precision="float32"),
        np.matmul,
        lambda make: [
            (make(2, 3, 5), make(2, 5, 4)),
            (make(3, 0), make(0, 2)),
            (make(1, 67), make(67, 1)),
            (make(33, 41), make(41, 35)),
        ],
        NUMBER,
        bad_inputs=[((ones(2, 3), ones(2, 3)), ShapeError, "cannot multiply")],
    ),
    OpSpec(
        "contract",
        lambda a, b: matmul.contract(a, b, ([0, 3], [2, 0]), ([2], [1])),
        lambda a, b: np.einsum("iabj,jbic->bac", a, b),
        lambda make: [(make(2, 3, 2, 3), make(3, 2, 2, 17))],
        [np.float32, np.bool_],
        bad_inputs=[((ones(2, 2, 2, 2), ones(3, 2, 2, 2)), ShapeError, "summed axes")],
    ),
]


def window_rows(size, stride, dilation, length):
    steps = {"axis": 1, "stride": stride, "dilation": dilation}
    starts = np.arange(0, length - (size - 1) * dilation, stride)
    places = starts[:, None] + dilation * np.arange(size)

    def folded(x):
        result = np.zeros((x.shape[0], length, *x.shape[3:]), x.dtype)
        np.add.at(result, (slice(None), places), x)
        return result

    yield moving(windows.unfold, lambda x: x[:, places], [(2, length, 3)], size=size, **steps)
    yield OpSpec(
        f"fold {places.shape} stride={stride} dilation={dilation}",
        functools.partial(windows.fold, length=length, **steps),
        folded,
        lambda make: [(make(2, *places.shape, 3),)],
        [np.float32, np.float16, np.int8, np.complex128],
    )


# Overlapping, dilated, with gaps, long, and too long for the axis.
GEOMETRIES = [(3, 1, 1, 7), (3, 2, 2, 10), (2, 3, 1, 10), (17, 2, 1, 22), (5, 1, 2, 4)]
WINDOWS = [row for geometry in GEOMETRIES for row in window_rows(*geometry)]

ONE_ARRAY = lambda make: [(make(3, 5),)]
MARKS = [
    OpSpec("labelled", functools.partial(labelled, label="kept"), np.asarray, ONE_ARRAY),
    OpSpec(
        "callback",
        lambda x: ft.pure_callback(np.negative, x, x, vmap_method="expand_dims"),
        np.negative,
        ONE_ARRAY,
        differentiable=False,
    ),
]

SPECS = POINTWISE + ELEMENTARY + MOVEMENT + REDUCTIONS + INDEXED + MATMULS + WINDOWS + MARKS

"""lax: elementwise functions, shapes, slices, reductions, sorting and indexing."""

import functools
import operator

import numpy as np
import scipy.special

from functrace import lax, ops
from tests.ops.spec import COMPLEX, FLOATS, INTEGERS, OpSpec

REALS = (*FLOATS, np.int32, np.uint8)
WHOLE = (np.int32, np.int8, np.uint16, np.uint64)


def one(make):
    return [(make(3, 5),)]


def two(make):
    return [(make(3, 5), make(3, 5))]


def cube(make):
    return [(make(3, 4, 5),), (make(3, 4, 0),)]


def with_extremes(make):
    return [(make(3, 5),), (np.stack([make.extremes()] * 3),)]


def together(*functions):
    return lambda *operands: [function(*operands) for function in functions]


def unsigned(x):
    return x.view(f"u{x.itemsize}")


def bit_counts(x):
    counts = [(int(v).bit_count(), 8 * x.itemsize - int(v).bit_length()) for v in unsigned(x).flat]
    return list(np.array(counts, x.dtype).T.reshape(2, *x.shape))


# These only rename primitives, so one row checks that each name has the right one.
UNARY = """abs sign floor ceil square reciprocal sqrt cbrt exp exp2 expm1 log log1p sin cos tan
    asin acos atan sinh cosh tanh asinh atanh"""
BINARY = "add sub mul pow eq ne lt le gt ge"
RENAMED = {name: getattr(np, name) for name in UNARY.split()}
RENAMED |= {"neg": np.negative, "rsqrt": lambda x: x**-0.5, "is_finite": np.isfinite}
RENAMED |= {"erf": scipy.special.erf, "erfc": scipy.special.erfc, "logistic": scipy.special.expit}
PAIRED = {name: getattr(operator, name) for name in BINARY.split()}
PAIRED |= {
    "div": np.divide,
    "rem": np.fmod,
    "max": np.maximum,
    "min": np.minimum,
    "atan2": np.atan2,
}

ELEMENTWISE = [
    OpSpec(
        "unary",
        lambda x: [lax.acosh(x + 1), *(getattr(lax, name)(x) for name in RENAMED)],
        lambda x: [np.acosh(x + 1), *(function(x) for function in RENAMED.values())],
        lambda make: [(make(5, low=0.2, high=0.8),)],
        differentiable=False,  # the primitives' own rows check that
    ),
    OpSpec(
        "binary",
        together(*(getattr(lax, name) for name in PAIRED)),
        together(*PAIRED.values()),
        lambda make: [(make(5, low=0.5), make(5, low=0.5))],
        bad_inputs=[((np.ones(2, "f4"), np.ones(2, "i4")), TypeError, "one element type")],
    ),
    OpSpec(
        "complex",
        lambda x, y: [
            lax.complex(lax.imag(x), lax.real(y)),
            lax.conj(x),
            lax.sign(x),
            lax.max(x, y),
        ],
        lambda x, y: [x.imag + 1j * y.real, x.conj(), np.sign(x), np.maximum(x, y)],
        two,
        COMPLEX,
    ),
    OpSpec(
        "bitwise",
        lambda x, y: [
            lax.bitwise_xor(lax.bitwise_and(x, y), lax.bitwise_or(lax.bitwise_not(x), y)),
            lax.shift_left(x, 3),
            lax.shift_right_logical(x, 2),
            lax.shift_right_arithmetic(x, 2),
        ],
        lambda x, y: [
            (x & y) ^ (~x | y),
            x << 3,
            (unsigned(x) >> 2).view(x.dtype),
            (x.view(f"i{x.itemsize}") >> 2).view(x.dtype),
        ],
        lambda make: [*two(make), (make.extremes(), make(7))],
        WHOLE,
    ),
    OpSpec(
        "bit_counts", together(lax.population_count, lax.clz), bit_counts, with_extremes, INTEGERS
    ),
    OpSpec(
        "round",
        lambda x: [lax.round(x), lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)],
        lambda x: [np.trunc(x + np.copysign(0.5, x)), np.rint(x)],
        lambda make: [*with_extremes(make), (np.arange(-3, 3, 0.5).astype(make.dtype),)],
        FLOATS,
    ),
    OpSpec(
        "clamp",
        lambda low, x: lax.clamp(low, x, 1),
        lambda low, x: np.clip(x, low, 1),
        lambda make: [(make(5), make(5)), (make(7), make.extremes())],
        REALS,
    ),
    OpSpec(
        "select",
        lambda which, x, y: [lax.select(which == 1, x, y), lax.select_n(which, x, y, x + y)],
        lambda which, x, y: [np.where(which == 1, x, y), np.choose(which, [x, y, x + y])],
        lambda make: [(make.indices(5, high=3), make(5), make(5))],
        bad_inputs=[((np.ones(2, "i4"), np.ones(3), np.ones(3)), TypeError, "choice of shape")],
    ),
    OpSpec(
        "bitcast_convert_type",
        lambda x: [lax.bitcast_convert_type(x, np.uint8), lax.bitcast_convert_type(x, np.uint32)],
        lambda x: [x[..., None].view(np.uint8), x.view(np.uint32)[..., 0]],
        lambda make: [(make(3, 2) * 1001,)],
        (np.int16,),
        bad_inputs=[((np.ones(3, "i2"),), TypeError, "last axis of length 2")],
    ),
]


def padded(x, fill):
    out = np.full((6, 5), fill, x.dtype)
    out[1::2] = x
    return out[:-1, 2:]


def strided(x):
    return x.ravel()[7 + np.add.outer(np.arange(3) * -2, np.arange(4))][:, None].repeat(2, 1)


SHAPES = [
    OpSpec(
        "creation",
        lambda x: [
            lax.full((2, 3), x),
            lax.full_like(x, 2),
            x * lax.broadcasted_iota("f", (2, 3), 1),
        ],
        lambda x: [np.full((2, 3), x), np.full_like(x, 2), x * np.indices((2, 3))[1]],
        lambda make: [(make(),)],
    ),
    OpSpec(
        "rearranging",
        lambda x: [
            lax.broadcast_in_dim(x, (3, 2, 4, x.shape[2]), (0, 2, 3)),
            lax.reshape(x, (x.size,), (2, 0, 1)),
            lax.rev(lax.transpose(x, (1, 2, 0)), (0, 2)),
            lax.squeeze(lax.expand_dims(lax.broadcast(x, (1,)), (-1, 2)), (0,)),
            lax.collapse(x, 1),
            lax.tile(x, (2, 1, 3)),
            lax.concatenate(lax.split(x, (1, 3), 1)[::-1], 1),
            lax.stack(lax.unstack(x, 1), 2),
        ],
        lambda x: [
            x[:, None].repeat(2, 1),
            x.transpose(2, 0, 1).ravel(),
            x.transpose(1, 2, 0)[::-1, :, ::-1],
            x[:, None, ..., None],
            x.reshape(3, x.size // 3),
            np.tile(x, (2, 1, 3)),
            np.roll(x, -1, 1),
            x.swapaxes(1, 2),
        ],
        cube,
    ),
    OpSpec(
        "pad",
        lambda x, fill: lax.pad(x, fill, [(1, -1, 1), (-2, 0, 0)]),
        padded,
        lambda make: [(make(3, 5), make())],
        REALS,
        bad_inputs=[((np.ones((3, 1)), np.ones(())), TypeError, "removes more")],
    ),
    OpSpec(
        "as_strided",
        lambda x: lax.as_strided(x, (3, 2, 4), (-2, 0, 1), 7),
        strided,
        one,
        bad_inputs=[((np.ones(10),), IndexError, "elements 3 to 10")],
    ),
    OpSpec(
        "number_of_elements",
        lambda x: [lax.number_of_elements(x), lax.number_of_elements(x, [-1], True, x.dtype)],
        lambda x: [np.int32(15), np.float64(1 / 5)],
        one,
    ),
    OpSpec(
        "slice",
        lambda x: [
            lax.slice(x, (1, 0), (3, 5), (1, 2)),
            lax.slice_in_dim(x, -4, None, 3, axis=1),
            lax.index_in_dim(x, -1, keepdims=False),
        ],
        lambda x: [x[1:3, ::2], x[:, -4::3], x[-1]],
        one,
        bad_inputs=[((np.ones((2, 5)),), TypeError, "does not fit")],
    ),
]


def block(x, starts, sizes):
    wrapped = [int(start) + n * (start < 0) for start, n in zip(starts, x.shape)]
    starts = np.clip(wrapped, 0, np.subtract(x.shape, sizes))
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes))


def updated(x, update, starts):
    x = x.copy()
    x[block(x, starts, update.shape)] = update
    return x


def block_samples(make):
    extreme = [np.array([-1, 2**31 - 1, -(2**31)], "i4"), np.array([2**32 - 1, 1, 2], "u4")]
    starts = [make.indices(3, low=-6, high=7), *extreme, (1, -3, 9), (0, np.int8(-128), 1)]
    return [(make(4, 5, 3), make(2, 3, 3), start) for start in starts] + [
        (make(2, 300, 3), make(2, 1, 2), np.array([1, -2, 1], "i1")),
        (make(2, 3, 3), make(2, 0, 2), make.indices(3, high=3)),
    ]


def masked_scatter(x, mask, source):
    x = x.copy()
    x[mask] = source[: mask.sum()] if source.ndim > x.ndim - mask.ndim else source
    return x


def at(combine):
    def reference(x, starts, updates):
        x = x.copy()
        for (start,), update in zip(starts, updates):
            if 0 <= start <= x.shape[1] - 2:
                x[:, start : start + 2] = combine(x[:, start : start + 2], update)
        return x

    return reference


def segments(combine, empty):
    return lambda x, ids: np.stack([combine.reduce(x[ids == i], initial=empty) for i in range(4)])


WINDOWS = lax.ScatterDimensionNumbers((1, 2), (), (1,))
SCATTERS = {"scatter": lambda old, new: new, "scatter_add": np.add, "scatter_sub": np.subtract}
SCATTERS |= {"scatter_mul": np.multiply, "scatter_min": np.minimum, "scatter_max": np.maximum}
SEGMENTS = {"sum": (np.add, 0), "prod": (np.multiply, 1)}
SEGMENTS |= {"max": (np.maximum, -np.inf), "min": (np.minimum, np.inf)}

INDEXING = [
    OpSpec(
        "dynamic_slice",
        lambda x, update, starts: lax.dynamic_slice(x, starts, update.shape),
        lambda x, update, starts: x[block(x, starts, update.shape)],
        block_samples,
        bad_inputs=[((np.ones(3), np.ones(4), (0,)), TypeError, "does not fit")],
    ),
    OpSpec(
        "dynamic_update_slice",
        lax.dynamic_update_slice,
        updated,
        block_samples,
        (np.float32, np.bool_, np.float16),
        bad_inputs=[((np.ones(3), np.ones(2), (0.5,)), TypeError, "must hold integers")],
    ),
    OpSpec(
        "dynamic_in_dim",
        lambda x, i: [
            lax.dynamic_update_index_in_dim(x, lax.dynamic_index_in_dim(x, i, 1, False), i + 1, 1),
            lax.dynamic_update_slice_in_dim(x, lax.dynamic_slice_in_dim(x, i, 2, -1), i + 1, -1),
        ],
        lambda x, i: [updated(x, x[:, i : i + size], (0, i + 1)) for size in (1, 2)],
        lambda make: [(make(3, 5), make.indices(high=3))],
    ),
    OpSpec(
        "gather",
        lambda x, i: lax.gather(
            x, i, lax.GatherDimensionNumbers(*WINDOWS), (3, 2), mode="fill", fill_value=9
        ),
        lambda x, i: np.stack([x[:, s : s + 2] if 0 <= s <= 3 else 9 + 0 * x[:, :2] for (s,) in i]),
        lambda make: [(make(3, 5), make.indices(7, 1, low=-1, high=6))],
        bad_inputs=[((np.ones((3, 5)), np.ones((7, 2), "i4")), TypeError, "does not suit")],
    ),
    *(
        OpSpec(
            name,
            functools.partial(getattr(lax, name), dimension_numbers=WINDOWS),
            at(combine),
            lambda make: [(make(3, 5), make.indices(5, 1, low=-1, high=5), make(5, 3, 2))],
            (np.float32, np.int32) + (np.bool_,) * (name != "scatter_sub"),
        )
        for name, combine in SCATTERS.items()
    ),
    OpSpec(
        "scatter_apply",
        lambda x, i: lax.scatter_apply(x, i, lax.sin, WINDOWS, update_shape=(5, 3, 2)),
        lambda x, i: at(lambda old, _: np.sin(old))(x, i, i),
        lambda make: [(make(3, 5), make.indices(5, 1, high=5))],
    ),
    OpSpec(
        "index_take",
        lambda x, i, j: lax.index_take(x, (i, j), (2, 0)),
        lambda x, i, j: x[j % 3, :, i % 5],
        lambda make: [(make(3, 2, 5), make.indices(4, low=-9, high=9), make.indices(4, high=9))],
    ),
    OpSpec(
        "masked_scatter",
        lax.masked_scatter,
        masked_scatter,
        lambda make: [
            (make(3, 3, 2), make.mask(3, 3), make(9, 2)),
            (make(5, 2), make.mask(5), make(2)),
            (make(4), np.array([False, True, False, True]), make(2)),
        ],
        bad_inputs=[((np.ones(3), np.ones(3, bool), np.ones(2)), ValueError, "only 2 entries")],
    ),
    *(
        OpSpec(
            f"segment_{name}",
            functools.partial(getattr(ops, f"segment_{name}"), num_segments=4),
            segments(*how),
            lambda make: [
                (make(7, 3), make.indices(7, low=-1, high=5)),
                (make(0), make.indices(0, high=1)),
            ],
            bad_inputs=[((np.ones(3), np.ones(2, "i4")), ValueError, "one label for each row")],
        )
        for name, how in SEGMENTS.items()
    ),
]


def running(name, combine, first):
    def reference(x):
        shifted = np.insert(combine.accumulate(x[:, ::-1], 1), 0, first, 1)[:, :-1]
        return [combine.accumulate(x, 0), shifted[:, ::-1]]

    function = getattr(lax, name)
    both = lambda x: [function(x), function(x, 1, reverse=True, exclusive=True)]
    return OpSpec(name, both, reference, with_extremes, FLOATS)


def compose(f, g):
    """Affine maps under composition, which is associative but does not commute."""
    return f[0] * g[0], f[1] * g[0] + g[1]


def top(x, k, falling):
    codes = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    indices = np.argsort(-codes if falling else codes, -1, kind="stable")[..., :k]
    return np.take_along_axis(x, indices, -1), indices


def selections(make):
    tied = make.indices(2, 50, high=9).astype(make.dtype)
    return [(make(3, 7), 3), (tied, 5), (tied, 20), (make(4), 0), (make.extremes(), 7)]


ALONG_AXES = [
    OpSpec(
        "reduce_builtin",
        lambda x: [
            *(
                f(x, (0, 2))
                for f in (lax.reduce_sum, lax.reduce_prod, lax.reduce_max, lax.reduce_min)
            ),
            *(f(x > 0, (1,)) for f in (lax.reduce_and, lax.reduce_or, lax.reduce_xor)),
            lax.reduce(x, 0.5, lax.add, (1,)),
            lax.argmax(x, 1, np.int32),
            lax.argmin(x, 2, np.int32),
        ],
        lambda x: [
            *(f(x, (0, 2)) for f in (np.sum, np.prod, np.max, np.min)),
            *(f.reduce(x > 0, 1) for f in (np.logical_and, np.logical_or, np.logical_xor)),
            x.sum(1) + 0.5,
            x.argmax(1),
            x.argmin(2),
        ],
        lambda make: [(make(2, 3, 3),)],
    ),
    OpSpec(
        "reduce",
        lambda x, y: lax.reduce((x, y), (1.0, 0.0), compose, (1,)),
        lambda x, y: functools.reduce(compose, zip(x.T, y.T), (np.ones(3), np.zeros(3))),
        lambda make: [(make(3, n), make(3, n)) for n in (5, 6, 1, 0)],
    ),
    running("cumsum", np.add, 0),
    running("cumprod", np.multiply, 1),
    running("cummax", np.maximum, -np.inf),
    running("cummin", np.minimum, np.inf),
    running("cumlogsumexp", np.logaddexp, -np.inf),
    OpSpec("sort", lax.sort, np.sort, with_extremes, (*REALS, np.complex64)),
    OpSpec(
        "sort_by_keys",
        lambda i, j, x: [lax.sort((i, j, x), num_keys=2)[2], lax.sort_key_val(i, x)[1]],
        lambda i, j, x: [x[np.lexsort((j, i))], x[np.argsort(i, kind="stable")]],
        lambda make: [(make.indices(n, high=3), make.indices(n, high=3), make(n)) for n in (9, 70)],
    ),
    OpSpec(
        "top_k",
        lax.top_k,
        lambda x, k: top(x, k, falling=True),
        selections,
        REALS,
        bad_inputs=[((np.ones(3), 4), ValueError, "k=4")],
    ),
    OpSpec(
        "approx_k",
        lambda x, k: [lax.approx_max_k(x, k), lax.approx_min_k(x, k)],
        lambda x, k: [top(x, k, falling=True), top(x, k, falling=False)],
        selections,
    ),
]

SPECS = ELEMENTWISE + SHAPES + INDEXING + ALONG_AXES

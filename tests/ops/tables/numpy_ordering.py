"""Sorting, searching, sets and index arithmetic."""

import ml_dtypes
import numpy as np

import functrace.numpy as jnp
from tests.ops.rows import namesake
from tests.ops.spec import OpSpec

REALS = (np.float32, np.int32, np.uint8, ml_dtypes.bfloat16)
ORDERED = (*REALS, np.complex64, np.bool_)
INDICES = {"dtypes": (np.int32,), "differentiable": False}
ones = lambda *shape: np.ones(shape, np.float32)


def sortable(make):
    return [
        (make(3, 5), 0),
        (make(2, 41), -1),
        (make.extremes(), 0),
        (make(2, 3), None),
        (make(0), 0),
    ]


def descending_order(x, axis):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks, axis, kind="stable")


def tables(make):
    samples = [(np.sort(make(n)), make(2, 9)) for n in (5, 0, 1, 17, 32, 45)]
    extremes = np.repeat(np.sort(make.extremes().astype(np.float64)), 3).astype(make.dtype)
    return [*samples, (extremes, make.extremes()), (extremes[::3], make.extremes())]


def fitted(x, size, fill):
    return np.concatenate([x, np.full((size, *x.shape[1:]), fill, x.dtype)])[:size]


def sized_unique(x):
    values, first, inverse, counts = np.unique(x, True, True, True)
    return fitted(values, 9, values[0]), fitted(first, 9, first[0]), inverse, fitted(counts, 9, 0)


def set_operation(name):
    return namesake(
        name,
        lambda m: [(m(7), m(2, 3)), (m(30), m(20)), (m(0), m(3))],
        keywords={"size": 9, "fill_value": -99},
        reference=lambda a, b: fitted(getattr(np, name)(a, b), 9, -99),
        **INDICES,
    )


def partitioned(x, kth):
    ascending = np.sort(x)
    return np.concatenate([ascending[..., : kth + 1], ascending[..., :kth:-1]], -1)


SPECS = [
    namesake("sort", sortable, dtypes=ORDERED),
    namesake("argsort", sortable, keywords={"stable": True}, dtypes=ORDERED, differentiable=False),
    namesake(
        "sort",
        sortable,
        variant="descending",
        keywords={"descending": True},
        reference=lambda x, axis: np.flip(np.sort(x, axis), axis),
    ),
    namesake(
        "argsort",
        sortable,
        variant="descending",
        keywords={"descending": True},
        reference=descending_order,
        dtypes=REALS,
        differentiable=False,
    ),
    namesake("lexsort", lambda m: [(m(3, 40),), ((m(9, 2), m(9, 2)), 0)], **INDICES),
    namesake("sort_complex", lambda m: [(m(5),)], dtypes=(np.complex64, np.float32)),
    namesake(
        "partition",
        lambda m: [(m(2, 7), 2), (m(4), 3)],
        reference=partitioned,
        bad_inputs=[((ones(3), 3), ValueError, "kth=3")],
    ),
    OpSpec(
        "argpartition",
        lambda x: x[jnp.argpartition(x, 3)[3]],
        lambda x: np.partition(x, 3)[3],
        lambda m: [(m(9),)],
    ),
    namesake(
        "searchsorted",
        tables,
        dtypes=REALS,
        differentiable=False,
        bad_inputs=[((ones(2), 1.0, "middle"), ValueError, "`side`")],
    ),
    namesake(
        "searchsorted",
        tables,
        variant="right",
        keywords={"side": "right"},
        dtypes=REALS,
        differentiable=False,
    ),
    namesake(
        "digitize",
        lambda m: [
            (m(9), np.sort(m(n))[::step].copy(), right)
            for n, step in ((5, 1), (20, -1), (0, 1))
            for right in (False, True)
        ],
        **INDICES,
    ),
    namesake(
        "nonzero",
        lambda m: [(m.mask(3, 2, 3),), (m(9),), (m(0, 2),)],
        keywords={"size": 7, "fill_value": -1},
        reference=lambda x: tuple(fitted(index, 7, -1) for index in np.nonzero(x)),
        **INDICES,
    ),
    namesake(
        "argwhere",
        lambda m: [(m.mask(3, 3),)],
        keywords={"size": 7},
        reference=lambda x: fitted(np.argwhere(x), 7, 0),
        **INDICES,
    ),
    namesake(
        "bincount",
        lambda m: [(m.indices(11, low=-1, high=7), m(11))],
        keywords={"length": 5},
        reference=lambda x, w: np.bincount(np.maximum(x, 0), w, 5)[:5],
        bad_inputs=[((ones(2),), TypeError, "needs integers")],
    ),
    OpSpec(
        "unique",
        lambda x: jnp.unique(x, True, True, True, size=9),
        sized_unique,
        lambda m: [(m(7),), (m(5, 8),), (np.tile(m.extremes(), 2),)],
        dtypes=(np.float32, np.int32, np.bool_),
    ),
    namesake("isin", lambda m: [(m(3, 5), m(4)), (m(20), m(17)), (m(3), m(0))], **INDICES),
    *map(set_operation, ["union1d", "intersect1d", "setdiff1d", "setxor1d"]),
    namesake("unravel_index", lambda m: [(m.indices(2, 3, high=30), (2, 3, 5))], **INDICES),
    namesake(
        "ravel_multi_index",
        lambda m: [((m(5), m(2, 1)), (3, 4), *how) for how in (("wrap", "C"), ("clip", "F"))],
        bad_inputs=[(((3, 0), (3, 4)), ValueError, "outside the dims")],
        **INDICES,
    ),
    namesake("ix_", lambda m: [(m(3), m(2))], **INDICES),
    namesake(
        "packbits",
        lambda m: [(m(3, 11), 1), (m(9, 2), 0), (m(2, 3),)],
        dtypes=(np.bool_, np.int32),
        differentiable=False,
    ),
    namesake(
        "unpackbits",
        lambda m: [(m(2, 3, high=60), 0, count, "little") for count in (None, 5, -3, 20)],
        dtypes=(np.uint8,),
        differentiable=False,
    ),
]

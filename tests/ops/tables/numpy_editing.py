"""Padding, inserting and deleting, and applying functions piece by piece."""

import numpy as np

import functrace.numpy as jnp
from tests.ops.rows import namesake
from tests.ops.spec import OpSpec

DTYPES = (np.float32, np.int32)
ones = lambda *shape: np.ones(shape, np.float32)


def padding(mode, variant="", **keywords):
    return namesake(
        "pad",
        lambda m: [(m(3, 5), ((2, 1), (0, 3))), (m(3, 2), (11, 7)), (m(1, 4), 2), (m(2, 2), 0)],
        variant=mode + variant,
        keywords={"mode": mode, **keywords},
        dtypes=DTYPES,
    )


def in_both(name, function, samples):
    return OpSpec(name, lambda *xs: function(jnp, *xs), lambda *xs: function(np, *xs), samples)


def affine(xp, matrix, x, shift):
    function = lambda a, v, b: (a @ v + b, v.sum())
    return xp.vectorize(function, signature="(m,n),(n),()->(m),()")(matrix, x, shift)


SPECS = [
    namesake(
        "pad",
        lambda m: [(m(3, 2), ((1, 2), (0, 3))), (m(0), 2), (m(), 1)],
        dtypes=(*DTYPES, np.bool_, np.complex64),
        bad_inputs=[
            ((ones(2), -1), ValueError, "cannot be negative"),
            ((ones(2), 1.5), TypeError, "must hold integers"),
            ((ones(2), ((1, 1), (1, 1))), ValueError, "does not suit"),
            ((ones(0), 1, "wrap"), ValueError, "empty axis"),
            ((ones(2), 1, "mirror"), ValueError, "`mode` must be"),
        ],
    ),
    padding("constant", constant_values=((1, 0), (3, 4))),
    *map(padding, ["edge", "wrap", "reflect", "symmetric", "maximum", "median"]),
    padding("reflect", "_odd", reflect_type="odd"),
    padding("symmetric", "_odd", reflect_type="odd"),
    padding("linear_ramp", end_values=(5, -3)),
    padding("minimum", stat_length=2),
    padding("mean", stat_length=((1, 2), (9, 3))),
    namesake("append", lambda m: [(m(2, 3), m(1, 3), 0), (m(2, 3), m())], dtypes=DTYPES),
    namesake(
        "insert",
        lambda m: [
            (m(3, 5), m.indices(4, low=-5, high=6), m(3, 4), 1),
            (m(3, 5), 1, m(3), 1),
            (m(3, 5), 1, m(2, 3), 1),
            (m(3, 2), [1], m(3, 2), 1),
            (m(2, 3), slice(0, 6, 2), m()),
            (m(0), 0, m(2)),
        ],
        dtypes=DTYPES,
    ),
    namesake(
        "delete",
        lambda m: [(m(3, 5), [3, -1, 3], 1), (m(3, 2), -1, 0), (m(2, 3), slice(0, 6, 2))],
        dtypes=DTYPES,
        bad_inputs=[((ones(3), 3), IndexError, "leaves an axis of length 3")],
    ),
    in_both("vectorize", affine, lambda m: [(m(2, 1, 3, 5), m(4, 5), m(1)), (m(2, 3), m(3), m())]),
    in_both(
        "apply_along_axis",
        lambda xp, x: xp.apply_along_axis(lambda row, k: xp.outer(row, row[:k]), 1, x, 2),
        lambda m: [(m(2, 3, 4, 5),)],
    ),
    in_both(
        "apply_over_axes",
        lambda xp, x: xp.apply_over_axes(xp.sum, x, (0, -1)),
        lambda m: [(m(2, 3, 5),)],
    ),
    in_both(
        "piecewise",
        lambda xp, x: xp.piecewise(x, [x > -1, x > 0.5], [2.0, xp.sqrt, lambda v: v * v]),
        lambda m: [(m(3, 5),)],
    ),
]

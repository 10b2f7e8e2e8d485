"""Quantiles, reductions that skip NaN, moments, histograms and calculus on samples."""

import warnings

import ml_dtypes
import numpy as np

import functrace.numpy as jnp
from tests.ops.rows import namesake
from tests.ops.spec import OpSpec

FLOATS = (np.float32, np.float64, ml_dtypes.bfloat16)
ones = lambda *shape: np.ones(shape, np.float32)


def holed(make):
    """Some NaNs in every row but the last, which is all NaN."""
    x = make(3, 7)
    if x.dtype.kind != "i":
        x[0, 0] = x[0, 3] = x[1, 6] = x[2] = np.nan
    return x


def skipping_nan(name, *arguments, **fields):
    def reference(*args):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return getattr(np, name)(*args)

    def samples(m):
        cases = [(holed(m)[:2], 1), (holed(m), 1), (holed(m), None), (m(2, 3), 0)]
        return [(x, *arguments, axis) for x, axis in cases]

    return namesake(name, samples, reference=reference, **fields)


def quantile(method):
    return namesake(
        "quantile",
        lambda m: [
            (m(3, 8), np.array([0.1, 0.62], m.dtype), 1),
            (m(2, 3, 4), np.array([0, 1], m.dtype), (2, 0)),
            (holed(m), 0.3, 0),
            (m(1), 0.3, None),
        ],
        variant=method,
        keywords={"method": method, "keepdims": method == "linear"},
    )


def increasing(make, count):
    return np.cumsum(make(count, low=0.2, high=0.6)).astype(make.dtype) - 1


def histogram(name, samples):
    """NumPy takes `weights` and `density` in the other order, and counts in integers."""

    def reference(*args):
        data = 2 if name == "histogram2d" else 1
        options = dict(zip(["bins", "range", "weights", "density"], args[data:]))
        counts, *edges = getattr(np, name)(*args[:data], **options)
        return counts.astype(np.float64), edges

    return namesake(name, samples, reference=reference)


SPECS = [
    *map(quantile, ["linear", "lower", "higher", "nearest", "midpoint", "inverted_cdf"]),
    OpSpec(
        "quantile_weighted",
        lambda x, w: jnp.quantile(x, np.array([0, 0.4, 1]), 1, method="inverted_cdf", weights=w),
        lambda x, w: np.quantile(x, [0, 0.4, 1], 1, method="inverted_cdf", weights=w),
        lambda m: [(m(3, 7), m(7, low=1)), (m(3, 7), m(3, 7, low=1) * m.mask(3, 7))],
    ),
    namesake(
        "percentile",
        lambda m: [(m(3, 7), 30, 1), (m(40), np.array([5, 95], np.int32))],
        dtypes=(*FLOATS, np.int32),
        bad_inputs=[((ones(3), 5, None, None, False, "hazen"), ValueError, "'hazen' is unknown")],
    ),
    namesake(
        "median",
        lambda m: [(m(3, 6), 1), (m(3, 5), None), (holed(m), 1), (m.extremes()[:5], 0)],
        dtypes=(*FLOATS, np.int32),
    ),
    skipping_nan("nanquantile", 0.3),
    skipping_nan("nanpercentile", 30),
    *(
        skipping_nan(f"nan{name}", dtypes=(*FLOATS, np.int32))
        for name in [
            "median",
            "sum",
            "prod",
            "cumsum",
            "cumprod",
            "max",
            "min",
            "mean",
            "var",
            "std",
        ]
    ),
    *(
        namesake(name, lambda m: [(holed(m)[:2], 1), (holed(m), None)], differentiable=False)
        for name in ["nanargmax", "nanargmin"]
    ),
    namesake(
        "average",
        lambda m: [
            (m(3, 5), 1, m(5, low=1), True),
            (m(2, 3, 4), (2, 0), m(4, 2, low=1), True),
            (m(3, 5), None, m(3, 5, low=1)),
            (m(3, 5), 0, None, True),
        ],
        dtypes=(np.float32, np.int32),
        bad_inputs=[((ones(2, 3), 0, ones(3)), ValueError, "`weights` of shape")],
    ),
    namesake(
        "cov",
        lambda m: [
            (m(2, 7), m(7), True, False, None, m.indices(7, low=1, high=4), abs(m(7))),
            (m(7, 3), None, False, True),
            (m(7), m(7), False),
            (m(5),),
        ],
        dtypes=(np.float32, np.complex64, np.int32),
    ),
    namesake("corrcoef", lambda m: [(m(3, 7),), (m(7), m(7))], dtypes=(np.float32, np.complex64)),
    histogram(
        "histogram",
        lambda m: [
            (m(3, 9), 4, (-1, 1.5), m(3, 9, low=1), True),
            (m(40), 7),
            (m(30), increasing(m, 20)),
            (np.ones(3, m.dtype), 3),
        ],
    ),
    histogram(
        "histogram2d",
        lambda m: [
            (m(19), m(19), (3, 2), ((-1, 1), (-2, 2)), m(19, low=1), True),
            (m(19), m(19), increasing(m, 4), None, m(19)),
        ],
    ),
    histogram("histogramdd", lambda m: [(m(19, 3), 2, None, m(19))]),
    namesake(
        "diff",
        lambda m: [(m(3, 5), 2, 1, m(), m(3, 2)), (m(3, 2), 1, 0), (m(2), 3)],
        dtypes=(np.float32, np.uint8, np.bool_),
    ),
    namesake("ediff1d", lambda m: [(m(2, 3), m(2), m()), (m(4),)], dtypes=(np.float32, np.int32)),
    namesake(
        "gradient",
        lambda m: [(m(3, 5), m(low=1), increasing(m, 5)), (m(2),), (m(3, 4), 0.5)],
        bad_inputs=[((ones(1),), ValueError, "two samples")],
    ),
    namesake(
        "trapezoid",
        lambda m: [(m(5, 3), m(5), 1.0, 0), (m(5, 3), m(5, 3), 1.0, 0), (m(2, 4), None, 0.3)],
    ),
    namesake(
        "interp",
        lambda m: [
            (m(2, 7), increasing(m, 5), m(5)),
            (m(31, high=12), increasing(m, 25), m(25), -7.0, 7.0),
            (m(9, high=9), m(4), m(4), None, None, 2.5),
            (m(3), m(1), m(1)),
        ],
        tolerance=4,
    ),
    namesake("unwrap", lambda m: [(m(2, 9, low=-9, high=9),), (m(5, 2, high=20), 5.0, 0)]),
]

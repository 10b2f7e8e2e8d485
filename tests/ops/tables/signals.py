"""Convolution of whole arrays, and sampling between the points of a grid."""

import numpy as np
import scipy.interpolate
import scipy.ndimage
import scipy.signal

from functrace.scipy import interpolate, ndimage, signal
from tests.ops.spec import OpSpec

TYPES = (np.float32, np.float64, np.complex64)
MODES = ("full", "same", "valid")
PLANES = [((5, 4), (2, 3)), ((2, 2), (4, 3))]
GRID = (np.array([-2.0, -0.5, 0.0, 1.5]), np.array([-1.5, 0.25, 2.0]))


def filtering(name, shapes, dtypes=TYPES, **options):
    ours, theirs = (
        lambda a, b, f=getattr(module, name): [f(a, b, mode, **options) for mode in MODES]  # noqa: B008
        for module in (signal, scipy.signal)
    )
    samples = lambda make: [(make(*a), make(*b)) for a, b in shapes]
    bad = [((np.ones((2, 3)), np.ones(3)), ValueError, "axes")]
    return OpSpec(name, ours, theirs, samples, dtypes, bad_inputs=bad, tolerance=3)


def sampling(mode, scipy_mode):
    return OpSpec(
        f"map_coordinates_{mode}",
        lambda x, at: [ndimage.map_coordinates(x, at, order, mode, 3.0) for order in (0, 1)],
        lambda x, at: [
            scipy.ndimage.map_coordinates(x, at, order=order, mode=scipy_mode, cval=3.0)
            for order in (0, 1)
        ],
        lambda make: [(make(3, n), make(2, 21, low=-7, high=7)) for n in (4, 1)],
    )


def on_grid(module):
    forms = [("linear", 9.0), ("linear", None), ("nearest", 9.0)]
    return lambda values, at: [
        module.RegularGridInterpolator(GRID, values, method, bounds_error=False, fill_value=fill)(
            at
        )
        for method, fill in forms
    ]


SPECS = [
    filtering("convolve", [((7,), (4,)), *PLANES, ((3, 4, 2), (2, 2, 2))]),
    filtering("correlate", [((4,), (7,)), *PLANES], method="fft"),
    filtering("fftconvolve", [((2, 9), (2, 4)), ((3, 7), (1, 5))], axes=[1]),
    filtering("convolve2d", PLANES),
    filtering("correlate2d", PLANES, TYPES[:2]),  # SciPy conjugates the wrong one if it swaps them
    sampling("constant", "grid-constant"),
    sampling("wrap", "grid-wrap"),
    *(sampling(mode, mode) for mode in ("nearest", "mirror", "reflect")),
    OpSpec(
        "RegularGridInterpolator",
        on_grid(interpolate),
        on_grid(scipy.interpolate),
        lambda make: [
            (make(4, 3), make(9, 2)),
            (make(4, 3, 2), make(3, 5, 2)),
            (make(4, 3), make(2)),
        ],
    ),
]

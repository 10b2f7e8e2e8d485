"""Elementwise functions of functrace.numpy."""

import numpy as np

import functrace.numpy as jnp
from tests.ops.spec import COMPLEX, FLOATS, INTEGERS, OpSpec

REAL = (*FLOATS, np.int32)
INEXACT = (*FLOATS, *COMPLEX)


def row(name, samples, dtypes=FLOATS, reference=None, **options):
    reference = reference or getattr(np, name)
    return OpSpec(name, getattr(jnp, name), reference, samples, dtypes, **options)


def one(low=-2.0, high=2.0, extremes=True):
    return lambda make: [(make(3, 5, low=low, high=high),)] + [(make.extremes(),)] * extremes


def two(low=-2.0, high=2.0, extremes=True):
    def samples(make):
        drawn = (make(3, 5, low=low, high=high), make(5, low=low, high=high))
        return [drawn] + [(make.extremes()[:, None], make.extremes())] * extremes

    return samples


def in_own_type(function):
    """The reference for a function whose answer depends on the width of float32."""
    return lambda *xs: function(*(x.astype(np.float32) if x.dtype.kind == "f" else x for x in xs))


ANYWHERE = "sin cos arctan sinh cosh tanh arcsinh exp exp2 expm1 cbrt deg2rad rad2deg fabs"
ROUNDING = "floor ceil trunc rint"
PREDICATES = "isnan isinf isfinite iscomplex isreal logical_not"
COMPARISONS = "equal not_equal less less_equal greater greater_equal"
LOGIC = "logical_and logical_or logical_xor"

SPECS = [
    *(row(name, one()) for name in f"{ANYWHERE} {ROUNDING}".split()),
    *(row(name, one(0.5, 3)) for name in ("sqrt", "log", "log2", "log10", "log1p", "reciprocal")),
    *(row(name, one(-0.8, 0.8)) for name in ("tan", "arcsin", "arccos", "arctanh")),
    row("arccosh", one(1.5, 3)),
    *(row(name, one(), (*REAL, np.complex64)) for name in PREDICATES.split()),
    *(row(name, one(), REAL) for name in ("isposinf", "isneginf", "signbit")),
    *(
        row(name, one(), (*REAL, *COMPLEX))
        for name in ("abs", "negative", "positive", "square", "sign", "real", "imag", "conj")
    ),
    row("angle", one(), (*COMPLEX, np.float32)),
    row("sinc", one(), INEXACT, tolerance=2),
    row("modf", one(), FLOATS),
    row("frexp", one(), FLOATS),
    row(
        "spacing", one(extremes=False), [np.float32], in_own_type(np.spacing), differentiable=False
    ),
    row("nextafter", two(), [np.float32], in_own_type(np.nextafter), differentiable=False),
    row("ldexp", lambda make: [(make(3, 5), make.indices(5, low=-6, high=6))]),
    row("nan_to_num", lambda make: [(make(5),), (make.extremes(), True, 3.0, 4.0, -5.0)], INEXACT),
    row(
        "round",
        lambda make: [(make(7), 1), (make(7),), (make(9, high=25), -1)],
        (*FLOATS[:2], np.int32, np.complex64),
    ),
    *(
        row(name, two(), (*REAL, np.complex64, np.uint8))
        for name in ("add", "subtract", "multiply")
    ),
    row("divide", two(0.5, 3, extremes=False), (*REAL, *COMPLEX)),
    *(
        row(name, two(0.5, 3, extremes=False), (*FLOATS[:2], *INTEGERS))
        for name in ("floor_divide", "remainder", "divmod", "fmod")
    ),
    row("power", two(0.5, 1.5, extremes=False), (*REAL, np.complex64)),
    row("float_power", two(0.5, 1.5, extremes=False), REAL),
    *(
        row(name, two(), (*REAL, np.complex64))
        for name in f"maximum minimum fmax fmin {COMPARISONS} {LOGIC}".split()
    ),
    *(row(name, two()) for name in ("arctan2", "hypot", "logaddexp", "logaddexp2", "copysign")),
    row("heaviside", two()),
    *(
        row(name, two(), (*INTEGERS, np.bool_), differentiable=False)
        for name in ("bitwise_and", "bitwise_or", "bitwise_xor")
    ),
    *(
        row(name, two(0, 1.5, extremes=False), INTEGERS, differentiable=False)
        for name in ("left_shift", "right_shift")
    ),
    *(row(name, one(), INTEGERS, differentiable=False) for name in ("invert", "bitwise_count")),
    row("gcd", two(-25, 25), INTEGERS, differentiable=False),
    row("lcm", two(extremes=False), INTEGERS, differentiable=False),
    row(
        "where",
        lambda make: [(make.mask(3, 1), make(5), make(3, 5))],
        REAL,
        bad_inputs=[((True, 1.0), ValueError, "both `x` and `y`")],
    ),
    row("select", lambda make: [([make.mask(5), make.mask(5)], [make(5), make(3, 1)], make())]),
    row(
        "clip",
        lambda make: [(make(3, 5), make(5, high=-0.5), make(low=0.5)), (make.extremes(), None, 1)],
        REAL,
    ),
    row("isclose", lambda make: [*two()(make), (make.extremes(), make.extremes(), 0.5, 0, True)]),
    row("allclose", lambda make: [(make(5), make(5), 0, 4), (make(5), make(5))]),
    row("array_equal", lambda make: [(make(3), make(3)), (make.extremes(), make.extremes(), True)]),
    row(
        "array_equiv", lambda make: [(make(3), make(4)), (make.extremes()[:2], make.extremes()[:1])]
    ),
]

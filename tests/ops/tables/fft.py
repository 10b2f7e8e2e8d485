"""Fourier and cosine transforms."""

import numpy as np
import scipy.fft

import functrace.numpy as jnp
import functrace.scipy.fft
from functrace import lax
from tests.ops.spec import OpSpec

REAL = (np.float32, np.float64)
ANY = (np.complex64, np.complex128, *REAL)
# The first form of each list is the one with default arguments.
ONE_AXIS = [{}, {"n": 4, "norm": "ortho"}, {"n": 7, "axis": 0, "norm": "forward"}]
TWO_AXES = [{}, {"s": (4, 3), "axes": (2, 0), "norm": "ortho"}]
ANY_AXES = [{}, {"s": (2, 6), "axes": (0, 1), "norm": "forward"}]


def row(name, forms, dtypes, modules=(jnp.fft, np.fft), **options):
    ours, theirs = (
        lambda x, function=getattr(module, name): [function(x, **form) for form in forms]  # noqa: B008
        for module in modules
    )
    samples = lambda make: [(make(3, 2, 5),), (make(2, 3, 8),)]
    return OpSpec(name, ours, theirs, samples, dtypes, tolerance=3, **options)


def cosine_row(name, forms):
    forms = [*forms, *({**form, "type": 3} for form in forms)]
    return row(name, forms, (*REAL, np.complex64), (functrace.scipy.fft, scipy.fft))


COMPLEX_INPUT = [((np.ones((2, 2, 2), np.complex64),), ValueError, "needs a real array")]

SPECS = [
    *(
        row(kind + suffix, forms, ANY)
        for kind in ("fft", "ifft", "irfft")
        for suffix, forms in {"": ONE_AXIS, "2": TWO_AXES, "n": ANY_AXES}.items()
    ),
    row("rfft", ONE_AXIS, REAL, bad_inputs=COMPLEX_INPUT),
    row("rfft2", TWO_AXES, REAL),
    row("rfftn", ANY_AXES, REAL),
    row("hfft", ONE_AXIS, ANY),
    row("ihfft", ONE_AXIS, REAL),
    row("fftshift", [{}, {"axes": -1}], REAL),
    row("ifftshift", [{}, {"axes": (0, 2)}], REAL),
    *(cosine_row(name, ONE_AXIS) for name in ("dct", "idct")),
    *(cosine_row(name, ANY_AXES) for name in ("dctn", "idctn")),
    OpSpec(
        "frequencies",
        lambda d: [f(n, d) for f in (jnp.fft.fftfreq, jnp.fft.rfftfreq) for n in (4, 5)],
        lambda d: [f(n, d) for f in (np.fft.fftfreq, np.fft.rfftfreq) for n in (4, 5)],
        lambda make: [(make(low=1),)],
        REAL,
    ),
    OpSpec(
        "lax.fft",
        lambda x: lax.fft(x, lax.FftType.IRFFT, (2, 5)),
        lambda x: np.fft.irfft2(x, (2, 5)),
        lambda make: [(make(3, 2, 3),), (make(0, 2, 3),)],
        (np.complex64,),
        bad_inputs=[((np.ones((2, 2), np.complex64),), ValueError, "do not suit")],
    ),
]

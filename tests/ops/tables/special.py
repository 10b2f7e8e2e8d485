"""Special functions. The wide samples reach each branch of the compiled expansions."""

import numpy as np
import scipy.special as sp

from functrace import lax
from functrace.scipy import special
from tests.ops.spec import FLOATS, OpSpec

WIDE = (np.float32, np.float64)
INF, NAN = np.inf, np.nan


def row(name, *ranges, edges=(), reference=None, fn=None, dtypes=WIDE, **options):
    """Operand i is drawn from ranges[i]; `edges` has values of each operand, to be crossed."""

    def samples(make):
        drawn = tuple(make(3, 5, low=low, high=high) for low, high in ranges)
        with np.errstate(over="ignore"):  # some values are beyond a narrow type
            crossed = tuple(x.astype(make.dtype) for x in np.meshgrid(*edges))
        return [drawn, crossed] if edges and make.dtype.itemsize >= 4 else [drawn]

    fn = fn or getattr(special, name)
    return OpSpec(name, fn, reference or getattr(sp, name), samples, dtypes, **options)


def relative(name):
    """Compare logarithms, since a small result would pass an absolute tolerance."""
    fn, reference = getattr(special, name), getattr(sp, name)
    return {"fn": lambda *xs: lax.log(fn(*xs)), "reference": lambda *xs: np.log(reference(*xs))}


REALS = [-30.3, -7.5, -2.2, -0.4, 1e-6, 0.3, 1, 1.9, 2.1, 3.9, 4.6, 7.1, 8.9, 9.1, 19, 21, 33, NAN]
POSITIVE = [0, 1e-3, 0.3, 1, 2, 6.5, 30, 400, 420]
UNIT = [0, 1e-30, 1e-6, 0.004, 0.2, 0.5, 0.51, 0.9, 0.999, 1, 1.5, NAN]
ORDERS = np.array([0, 1, 2, 3, 6], np.int32)
LOGITS = lambda make: [(make(3, 5),), (make(2, 4, low=300, high=310),)]
# Second derivatives of a loop take long to check, so test_special.py checks the first.
LOOPING = {"differentiable": False}
MASK = np.arange(5) % 3 > 0


def complex_row(name, tolerance=1.0):
    samples = lambda make: [(make(3, 5),), (make(40, low=-6, high=6),)]
    fn, types = getattr(special, name), (np.complex64, np.complex128)
    return OpSpec(f"{name}_complex", fn, getattr(sp, name), samples, types, tolerance=tolerance)


SPECS = [
    row("gammaln", (0.2, 5), edges=[[*REALS, 0, -2, 1e10, INF]], dtypes=FLOATS),
    row("digamma", (0.2, 5), edges=[[*REALS, 0, -2, 1e10, INF]], dtypes=FLOATS),
    row("digamma_negative", (-2.8, -2.2), fn=special.digamma, reference=sp.digamma),
    row("gamma", (0.2, 5), edges=[[*REALS, 0, -0.0, -2, INF]]),
    row("gammasgn", (0.2, 5), edges=[[*REALS, 0, -0.0, -2]]),
    row("loggamma", (0.2, 5), edges=[REALS]),
    complex_row("gamma"),
    complex_row("loggamma"),
    row("factorial", (0.2, 5), edges=[[-1, 0, 5, 12]]),
    row("betaln", (0.2, 15), (0.2, 15), edges=[[0.1, 3, 11, 500], [0.5, 9, 1e3, 1e12]]),
    row("beta", (0.5, 4), (0.5, 4), edges=[[-3, -1.5, 0.5, 2, 30], [-0.25, 1, 1.5, 40]]),
    row("poch", (0.5, 14), (0.5, 2), edges=[[-3, -1.5, 0.5, 2, 1e9], [0, 1, 2, 3.25]]),
    row("comb", (5, 9), (1, 4), edges=[[0, 3, 20], [-1, 0, 2, 5]]),
    row(
        "multigammaln",
        (2, 5),
        fn=lambda a: special.multigammaln(a, 3),
        reference=lambda a: sp.multigammaln(a, 3),
    ),
    row(
        "polygamma",
        (0.8, 5),
        edges=[REALS[:-1]],
        fn=lambda x: special.polygamma(ORDERS, x[..., None]),
        reference=lambda x: sp.polygamma(ORDERS, x[..., None]),
    ),
    row("zeta", (1.5, 4), (0.5, 3), edges=[[0.5, 1, 1.1, 2, 3, 12], [-4.3, 0, 0.1, 1, 12, 1e4]]),
    row("gammainc", (0.5, 4), (0.2, 7), edges=[POSITIVE, [*POSITIVE, INF, NAN]], **LOOPING),
    row("gammaincc", (0.5, 4), (0.2, 7), edges=[POSITIVE, [*POSITIVE, INF, NAN]], **LOOPING),
    row("gammaincc_tail", (0.5, 4), (20, 60), **relative("gammaincc"), **LOOPING),
    row(
        "betainc",
        (0.1, 0.9),
        fn=lambda x: special.betainc(2.5, 0.75, x),
        reference=lambda x: sp.betainc(2.5, 0.75, x),
    ),
    OpSpec(
        "betainc_parameters",
        special.betainc,
        sp.betainc,
        lambda make: [tuple(x.astype(make.dtype) for x in np.meshgrid(*[POSITIVE[1:]] * 2, UNIT))],
        WIDE,
        differentiable=False,
    ),
    row("erfinv", (-0.9, 0.9), edges=[[*UNIT, -1, -0.9999]], dtypes=FLOATS),
    row("ndtri", (0.05, 0.95), edges=[UNIT], dtypes=FLOATS),
    row("ndtr", (-3, 3), edges=[[*REALS, INF, -INF]], dtypes=FLOATS),
    row("log_ndtr", (-9, 3), edges=[[*REALS, -1e5, INF, -INF]], dtypes=FLOATS),
    row("erfcx", (-1, 9), edges=[[*REALS[2:], 1e20, INF]]),
    *[row(name, (-12, 12), edges=[[*REALS, 0]]) for name in ("i0", "i1")],
    *[row(name, (-25, 25), edges=[[*REALS, 0, INF]], dtypes=FLOATS) for name in ("i0e", "i1e")],
    row("dawsn", (-4, 4), edges=[[*REALS, 0, INF]]),
    complex_row("wofz"),
    row("fresnel", (-2, 2), edges=[[*REALS, 0, INF]]),
    row("owens_t", (-2, 2), (-3, 3), edges=[[0, -0.5, 3, 12], [0, 0.3, -1, 50, INF]]),
    row("exp1", (0.3, 5), edges=[[*REALS, 0, INF]]),
    row("expi", (0.3, 5), edges=[[*REALS, 0, 41, 43, 80, -INF]]),
    row(
        "expn",
        (0.3, 5),
        edges=[[*POSITIVE, 1.9]],
        fn=lambda x: special.expn(ORDERS, x[..., None]),
        reference=lambda x: sp.expn(ORDERS, x[..., None]),
    ),
    row("sici", (0.3, 8), edges=[[*REALS, 0, INF]]),
    row("spence", (0.1, 4), edges=[[*REALS, 0]]),
    row(
        "hyp1f1",
        (0.5, 2),
        (1, 3),
        (-3, 3),
        edges=[[-3, 0.5, 4], [0.7, 5], [-750, -20, 0, 40]],
        **LOOPING,
    ),
    row(
        "hyp2f1",
        *[(0.5, 2)] * 3,
        (-0.5, 0.5),
        edges=[[-2, 0.5], [1.25], [1.5, 4], [-4, 0, 0.9, 1]],
        **LOOPING,
    ),
    row(
        "bessel_jn",
        (0.5, 15),
        edges=[[0, -3, 1e-8]],
        fn=lambda z: special.bessel_jn(z, v=3),
        reference=lambda z: np.stack([sp.jv(v, z) for v in range(4)]),
    ),
    row(
        "sph_harm_y",
        (0.2, 2.9),
        (0, 6),
        fn=lambda theta, phi: special.sph_harm_y(ORDERS, ORDERS[::-1] - 2, theta, phi, n_max=6),
        reference=lambda theta, phi: sp.sph_harm_y(ORDERS, ORDERS[::-1] - 2, theta, phi),
    ),
    row("expit", (-4, 4), edges=[[*REALS, INF, -INF]]),
    row("logit", (0.1, 0.9), edges=[UNIT]),
    row("xlogy", (-2, 2), (0.2, 3), edges=[[0, 2], [0, -1, 3, INF]]),
    row("xlog1py", (-2, 2), (-0.7, 3), edges=[[0, 2], [0, -1, 3, INF]]),
    row("entr", (0.2, 3), edges=[[-1, 0, 1, NAN]]),
    *[row(name, *[(0.2, 3)] * 2, edges=[[-1, 0, 2, NAN]] * 2) for name in ("rel_entr", "kl_div")],
    row("boxcox", (0.2, 3), (-2, 2), edges=[[0, 0.5, 4], [0, 1e-4, -1, 2]]),
    row("boxcox1p", (-0.7, 3), (-2, 2), edges=[[0, 1e-8, 4], [0, 1e-4, -1, 2]]),
    OpSpec("softmax", special.softmax, sp.softmax, LOGITS),
    OpSpec("log_softmax", special.log_softmax, sp.log_softmax, LOGITS),
    OpSpec(
        "logsumexp",
        lambda x: special.logsumexp(x, -1),
        lambda x: sp.logsumexp(x, -1),
        lambda make: [
            *LOGITS(make),
            (np.array([[-INF, -INF], [INF, 1], [-INF, 1], [NAN, 1]]).astype(make.dtype),),
        ],
        FLOATS,
        bad_inputs=[((np.float32(1),), ValueError, "axis")],
    ),
    OpSpec(
        "logsumexp_signed",
        lambda x, b: special.logsumexp(x, 1, b, keepdims=True, return_sign=True, where=MASK),
        lambda x, b: sp.logsumexp(x[..., MASK], 1, b[:, MASK], keepdims=True, return_sign=True),
        lambda make: [(make(3, 5), make(3, 5)), (make(5), make(3, 5))],
    ),
]

"""einsum, the tensor products, convolution and polynomials."""

import ml_dtypes
import numpy as np

import functrace.numpy as jnp
from tests.ops.rows import namesake
from tests.ops.spec import OpSpec

NUMBERS = (np.float32, np.complex64, np.int32)
INEXACT = (np.float32, np.complex64)
ones = lambda *shape: np.ones(shape, np.float32)


def modes(make):
    sizes = [(7, 4), (4, 7), (3, 3), (5, 1)]
    return [(make(n), make(k), mode) for n, k in sizes for mode in ("same", "full", "valid")]


def padded_remainder(u, v):
    quotient = np.polydiv(u, v)[0]
    return quotient, np.polysub(u, np.polymul(quotient, v))[-len(u) :]


SPECS = [
    namesake(
        "einsum",
        lambda m: [
            ("bthk,bshk->bhts", m(2, 3, 2, 5), m(2, 4, 2, 5)),
            ("ij,kj->ki", m(3, 5), m(2, 5)),
            ("ij,jk", m(3, 0), m(0, 2)),
            ("ij,ij->i", m(3, 5), m(3, 5)),
            ("i,j->ji", m(3), m(2)),
            ("ab,cb->", m(3, 2), m(4, 2)),
            (",i", m(), m(3)),
        ],
        dtypes=(*NUMBERS, np.bool_, ml_dtypes.bfloat16),
        bad_inputs=[
            (("ij,jk", ones(2, 3), ones(4, 2)), ValueError, "'j' stands for lengths 3 and 4"),
            (("ijk", ones(2, 3)), ValueError, "operand 0 has shape"),
            (("ii", ones(1, 3)), ValueError, "stands for lengths"),
            (("i->j", ones(2)), ValueError, "subscripts 'i->j'"),
        ],
    ),
    namesake(
        "einsum",
        lambda m: [
            ("iji,...jk,kl->...li", m(3, 2, 3), m(2, 1, 4), m(4, 3)),
            ("ii", m(3, 3)),
            ("iiji->ji", m(2, 2, 3, 2)),
            ("...i,...i->...", m(2, 1, 3), m(4, 3)),
            ("ba", m(2, 3)),
            ("ab,bc,cd,da->", m(2, 3), m(3, 4), m(4, 2), m(2, 2)),
            ("a,a,a->a", m(3), m(1), m(3)),
            (m(2, 3), [0, 1], m(3, 4), [1, 2], [2, 0]),
        ],
        variant="chains_and_diagonals",
        dtypes=NUMBERS,
    ),
    namesake(
        "tensordot",
        lambda m: [
            (m(3, 2, 5), m(5, 4, 3), ((0, -1), (2, 0))),
            (m(3, 2, 5), m(2, 5)),
            (m(2), m(3), 0),
            (m(2, 3), m(2, 4), (0, 0)),
        ],
        dtypes=NUMBERS,
        bad_inputs=[((ones(2), ones(2), 2), TypeError, "cannot sum over 2 axes")],
    ),
    namesake("inner", lambda m: [(m(2, 3), m(5, 3)), (m(), m(3))], dtypes=NUMBERS),
    namesake("outer", lambda m: [(m(2, 3), m(5)), (m(), m(0))], dtypes=(*NUMBERS, np.bool_)),
    namesake("vdot", lambda m: [(m(2, 3), m(3, 2))], dtypes=NUMBERS),
    namesake(
        "vecdot",
        lambda m: [(m(2, 1, 3), m(5, 3)), (m(3), m(2, 3)), (m(2, 3), m(3)), (m(3), m(3))],
        dtypes=NUMBERS,
    ),
    namesake(
        "matvec",
        lambda m: [(m(2, 5, 3), m(4, 1, 3)), (m(5, 3), m(2, 3)), (m(2, 5, 3), m(3))],
        dtypes=NUMBERS,
    ),
    namesake("vecmat", lambda m: [(m(2, 3), m(2, 3, 5)), (m(2, 3), m(3, 5))], dtypes=NUMBERS),
    namesake("kron", lambda m: [(m(2, 3), m(2, 1, 2)), (m(), m(2))], dtypes=NUMBERS),
    namesake(
        "cross",
        lambda m: [(m(2, 1, 3), m(5, 3)), (m(3, 2), m(2, 3), 0, 1, 0)],
        dtypes=NUMBERS,
        bad_inputs=[((ones(4), ones(4)), ValueError, "2 or 3 components")],
    ),
    namesake(
        "convolve",
        modes,
        dtypes=INEXACT,
        bad_inputs=[((ones(2, 2), ones(2)), ValueError, "nonempty vectors")],
    ),
    namesake("correlate", modes, dtypes=INEXACT),
    namesake("polyval", lambda m: [(m(4), m(2, 3)), (m(1), m(3)), (m(0), m(2))], dtypes=NUMBERS),
    namesake("polyadd", lambda m: [(m(4), m(2))], dtypes=NUMBERS),
    namesake("polysub", lambda m: [(m(2), m(4))], dtypes=NUMBERS),
    namesake("polymul", lambda m: [(m(4), m(2))], dtypes=INEXACT),
    namesake(
        "polydiv",
        lambda m: [(m(5), m(3, low=1)), (m(2), m(3, low=1))],
        reference=padded_remainder,
        dtypes=INEXACT,
    ),
    namesake("polyder", lambda m: [(m(5), 2), (m(2), 3)], dtypes=INEXACT),
    namesake("polyint", lambda m: [(m(3), 2, m(2)), (m(3),), (m(3), 0)], dtypes=INEXACT),
    namesake("poly", lambda m: [(m(4),)], dtypes=INEXACT),
    namesake("vander", lambda m: [(m(3), 4), (m(3), None, True), (m(2), 0)], dtypes=NUMBERS),
    OpSpec(
        "polyfit",
        lambda x, y, w: jnp.polyfit(x, y, 2, w=w, cov=True),
        lambda x, y, w: np.polyfit(x, y, 2, w=w, cov=True),
        lambda m: [(m(7), m(7), m(7, low=1)), (m(7), m(7, 2), m(7, low=1))],
        tolerance=10,
    ),
    namesake("i0", lambda m: [(m(5),), (m(9, low=-30, high=30),)], dtypes=(np.float32, np.float64)),
    OpSpec("kaiser", lambda b: jnp.kaiser(6, b), lambda b: np.kaiser(6, b), lambda m: [(m(),)]),
]

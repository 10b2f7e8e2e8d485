"""Linear algebra. Factors that are not unique are compared through quantities that are."""

import numpy as np
import scipy.linalg

import functrace.numpy as jnp
import functrace.scipy.linalg as sla
from functrace import lax
from tests.ops.spec import OpSpec
from tests.support.arrays import adjoint

TYPES = (np.float32, np.float64, np.complex64, np.complex128)
REAL = TYPES[:2]


def general(make, *shape):
    """Well conditioned, with distinct singular values, and in need of row swaps."""
    x = make(*shape, low=-1, high=1)
    size = min(shape[-2:])
    spike = np.eye(*shape[-2:])[::-1] * np.linspace(2, 4, shape[-1]) * np.sqrt(size)
    return (x + spike).astype(x.dtype)


def definite(make, *shape):
    x = general(make, *shape)
    return x @ adjoint(x) / shape[-1]


def triangular(make, *shape):
    x = make(*shape, low=-1, high=1) / shape[-1]
    return x + 2 * np.eye(shape[-1], dtype=x.dtype)


# Under jit these sizes are unrolled, scanned and left to the library, in that order.
SQUARES = [(3, 3), (1, 1), (2, 6, 6), (35, 35)]
OBLONGS = [(5, 3), (3, 3), (2, 2, 4), (7, 6), (40, 33)]


def of(kind, shapes=SQUARES):
    return lambda make: [(kind(make, *shape),) for shape in shapes]


def systems(kind):
    shapes = [((3, 3), (3, 2)), ((6, 6), (6,)), ((9, 2, 2), (9, 2, 1)), ((40, 40), (40, 30))]
    return lambda make: [(kind(make, *a), make(*b)) for a, b in shapes]


def row(name, call, samples, dtypes=TYPES, modules=(jnp.linalg, np.linalg), **options):
    """`call(module, *arrays)` runs on our module and on the reference."""
    ours, theirs = (lambda *xs, module=module: call(module, *xs) for module in modules)
    return OpSpec(name, ours, theirs, samples, dtypes, **{"tolerance": 10, **options})


def scipy_row(name, call, samples, dtypes=TYPES, **options):
    return row(f"scipy.{name}", call, samples, dtypes, (sla, scipy.linalg), **options)


def eigh_invariants(module, a):
    values, vectors = module.eigh(a + adjoint(a))
    return values, vectors[..., -1:] @ adjoint(vectors[..., -1:])


def svd_invariants(module, a):
    u, values, vh = module.svd(a, full_matrices=False)
    return values, u @ vh, (u * values[..., None, :]) @ vh, abs(u[..., 0]) ** 2


def eig_invariants(module, a):
    values, vectors = module.eig(a)
    return (values**3).sum(-1).real, abs(values).max(-1), (vectors**4).sum((-2, -1)).real


def norms(module, x):
    vector = [module.norm(x, order, -1) for order in (None, 1, 3, 0, -2, np.inf, -np.inf)]
    orders = ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)
    matrix = [module.norm(x, order, (2, 0), keepdims=True) for order in orders]
    return module.norm(x), module.vector_norm(x, axis=(0, 1), ord=1), vector, matrix


def triangular_forms(module, a, b):
    forms = [("N", True, False), ("T", True, True), ("C", False, False), ("N", False, True)]
    return [module.solve_triangular(a, b, *form) for form in forms]


def lu_solves(module, a, b):
    return [module.lu_solve(module.lu_factor(a), b, trans) for trans in range(3)]


def banded(dl, d, du, b):
    return np.linalg.solve(np.diag(dl[1:], -1) + np.diag(d) + np.diag(du[:-1], 1), b)


def householder(a, taus):
    q = np.eye(len(a), dtype=a.dtype)
    for j, tau in enumerate(taus):
        v = np.concatenate([np.zeros(j), [1], a[j + 1 :, j]])
        q = q - tau * np.outer(q @ v, v.conj())
    return q[:, : a.shape[1]]


def reduce_to_bands(a, lower):
    routine = scipy.linalg.lapack.zhetrd if a.dtype.kind == "c" else scipy.linalg.lapack.dsytrd
    return routine(a, lower=lower)[:4]


def least_squares(module, a, b):
    x, _, rank, values = module.lstsq(a, b)
    return x, rank.astype(np.int64) if module is np.linalg else rank, values


NOT_SQUARE = [((np.ones((2, 3), np.float32),), ValueError, r"\(\.\.\., n, n\)")]
WIDE = [(2, 4), (6, 9)]

SPECS = [
    row("cholesky", lambda m, a: m.cholesky(a), of(definite), bad_inputs=NOT_SQUARE),
    row("solve", lambda m, a, b: m.solve(a, b), systems(general)),
    row(
        "solve_broadcast",
        lambda m, a, b: m.solve(a, b),
        lambda make: [
            (general(make, 3, 3), make(2, 4, 3, 2)),
            (general(make, 2, 1, 3, 3), make(4, 3, 1)),
            (general(make, 2, 3, 3), make(3)),
            (general(make, 3, 3), make(3, 0)),
        ],
        REAL,
        bad_inputs=[((np.eye(3), np.ones(2)), ValueError, "does not suit")],
    ),
    row("inv", lambda m, a: m.inv(a), of(general, [*SQUARES, (0, 0)]), bad_inputs=NOT_SQUARE),
    row("det_small", lambda m, a: m.det(a), of(general, [(3, 3), (4, 2, 2), (1, 1), (0, 0)])),
    row("det", lambda m, a: m.det(a / 6), of(general, [(5, 5), (2, 4, 4), (9, 9)])),
    row("slogdet", lambda m, a: tuple(m.slogdet(a)), of(general)),
    row("qr", lambda m, a: tuple(m.qr(a)), of(general, OBLONGS)),
    row("qr_wide", lambda m, a: tuple(m.qr(a[..., ::-1, :])), of(general, WIDE)),
    row("qr_complete", lambda m, a: tuple(m.qr(a, "complete")), of(general, [(5, 2), (3, 0)])),
    row("eigh", eigh_invariants, of(definite, SQUARES[:3]), tolerance=30),
    row("eigvalsh", lambda m, a: m.eigvalsh(a), of(definite)),
    row("eig", eig_invariants, of(general, SQUARES[:3]), tolerance=100),
    row("eigvals", lambda m, a: abs(m.eigvals(a)).sum(-1), of(general)),
    row("svd", svd_invariants, of(general, OBLONGS[:4])),
    row("svd_wide", svd_invariants, of(general, WIDE)),
    row("svdvals", lambda m, a: m.svdvals(a), of(general, OBLONGS)),
    row("pinv", lambda m, a: m.pinv(a), of(general, OBLONGS)),
    row(
        "pinv_hermitian",
        lambda m, a: m.pinv(a + adjoint(a), hermitian=True),
        of(general, [(3, 3)]),
        tolerance=100,
    ),
    row(
        "lstsq",
        least_squares,
        lambda make: [(general(make, 5, 3), make(5)), (general(make, 2, 4), make(2, 3))],
    ),
    row("norm", norms, lambda make: [(make(3, 2, 5),)]),
    row(
        "cond",
        lambda m, a: [m.cond(a, p).real for p in (None, -2, 1, "fro")],
        of(general, [(2, 3, 3)]),
    ),
    row(
        "matrix_rank",
        lambda m, a: [
            m.matrix_rank(a @ adjoint(a)),
            m.matrix_rank(a, rtol=0.9),
            m.matrix_rank(a, tol=5),
        ],
        lambda make: [(np.round(general(make, 2, 5, 3)),)],
        differentiable=False,
    ),
    row(
        "matrix_power",
        lambda m, a: [m.matrix_power(a / 5, n) for n in (0, 5, -2)],
        of(general, [(2, 3, 3)]),
    ),
    row(
        "multi_dot",
        lambda m, *chain: m.multi_dot(chain),
        lambda make: [(make(3), make(3, 7), make(7, 2), make(2, 5)), (make(2, 3), make(3))],
        REAL,
    ),
    row(
        "tensor_systems",
        lambda m, a, b: (
            m.tensorinv(a.reshape(2, 3, 6)),
            m.tensorsolve(a.reshape(6, 2, 3), b, (0,)),
        ),
        lambda make: [(general(make, 6, 6), make(2, 3))],
        REAL,
    ),
    row(
        "array_api_products",
        lambda m, a, b: (m.cross(a, b), m.outer(b, b), m.diagonal(a, offset=1), m.trace(a)),
        lambda make: [(make(2, 5, 3), make(3))],
        REAL,
    ),
    scipy_row("solve_triangular", triangular_forms, systems(triangular)),
    scipy_row("cholesky", lambda m, a: m.cholesky(a + adjoint(a)), of(definite, [(3, 3)])),
    scipy_row(
        "cho_solve",
        lambda m, a, b: m.cho_solve((m.cholesky(a + adjoint(a)), False), b),
        systems(definite),
    ),
    scipy_row(
        "solve_definite",
        lambda m, a, b: m.solve(a + adjoint(a), b, assume_a="pos"),
        lambda make: [(definite(make, 3, 3), make(3))],
    ),
    scipy_row("lu", lambda m, a: m.lu(a), of(general, OBLONGS)),
    scipy_row("lu_wide", lambda m, a: m.lu(a, permute_l=True), of(general, WIDE)),
    scipy_row("lu_factor", lambda m, a: m.lu_factor(a), of(general)),
    scipy_row("lu_solve", lu_solves, lambda make: [(general(make, 4, 4), make(4, 2))]),
    scipy_row(
        "qr_pivoted", lambda m, a: m.qr(a, mode="economic", pivoting=True), of(general, [(5, 3)])
    ),
    scipy_row(
        "qr_multiply",
        lambda m, a, c: m.qr_multiply(a, c),
        lambda make: [(general(make, 5, 3), make(2, 5))],
    ),
    scipy_row(
        "eigh_generalized",
        lambda m, a, b: [abs(x) for x in m.eigh(a + adjoint(a), b + adjoint(b))],
        lambda make: [(make(3, 3), definite(make, 3, 3))],
    ),
    scipy_row(
        "eigh_tridiagonal",
        lambda m, d, e: m.eigh_tridiagonal(
            d, e, eigvals_only=True, select="i", select_range=(1, 3)
        ),
        lambda make: [(make(5), make(4))],
        REAL,
    ),
    scipy_row("hessenberg", lambda m, a: m.hessenberg(a, calc_q=True), of(general, [(5, 5)])),
    scipy_row("polar", lambda m, a: (m.polar(a), m.polar(a, "left")), of(general, [(5, 3)])),
    scipy_row(
        "expm",
        lambda m, a: m.expm(a - adjoint(a) + a / 10),
        lambda make: [(3 * make(3, 3),), (make(2, 5, 5) / 100,), (0 * make(2, 2),)],
    ),
    scipy_row(
        "expm_frechet",
        lambda m, a, e: m.expm_frechet(a, e),
        lambda make: [(make(3, 3), make(3, 3))],
        REAL,
        differentiable=False,
    ),
    scipy_row("sqrtm", lambda m, a: m.sqrtm(a) + 0j, of(triangular, [(3, 3)])),
    scipy_row(
        "solve_sylvester",
        lambda m, a, b, c: m.solve_sylvester(a, b, c),
        lambda make: [(triangular(make, 3, 3), triangular(make, 2, 2), make(3, 2))],
    ),
    scipy_row(
        "patterns",
        lambda m, c, r: [
            *(f(c) for f in (m.toeplitz, m.hankel, m.circulant, m.companion, m.fiedler)),
            *(f(c, r) for f in (m.toeplitz, m.hankel, m.leslie)),
            *(m.convolution_matrix(r, n, k) for n in (2, 7) for k in ("full", "same", "valid")),
            m.block_diag(c[:, None], r, c[0]),
        ],
        lambda make: [(make(5, low=1), make(4))],
        (np.float32, np.complex64),
    ),
    OpSpec(
        "lax.triangular_solve",
        lambda a, b: lax.linalg.triangular_solve(a, b, transpose_a=True, conjugate_a=True),
        lambda a, b: b @ np.linalg.inv(adjoint(np.triu(a))),
        lambda make: [(triangular(make, 2, 3, 3), make(2, 5, 3))],
        TYPES,
    ),
    OpSpec(
        "lax.tridiagonal_solve",
        lax.linalg.tridiagonal_solve,
        banded,
        lambda make: [(make(n, low=1), make(n), make(n, low=1), make(n, 2)) for n in (4, 1)],
        TYPES,
        tolerance=30,
    ),
    OpSpec(
        "lax.householder_product",
        lax.linalg.householder_product,
        householder,
        lambda make: [(make(5, 3) / 2, make(2))],
        TYPES,
    ),
    OpSpec(
        "lax.tridiagonal",
        lambda a: [lax.linalg.tridiagonal(a, lower=lower) for lower in (True, False)],
        lambda a: [reduce_to_bands(a, lower) for lower in (True, False)],
        of(definite, [(3, 3), (5, 5)]),
        TYPES,
        tolerance=30,
    ),
    OpSpec(
        "lax.cholesky_update",
        lax.linalg.cholesky_update,
        lambda r, w: np.linalg.cholesky(np.triu(r).T @ np.triu(r) + np.outer(w, w)).T,
        lambda make: [(triangular(make, 3, 3), make(3))],
        REAL,
    ),
    OpSpec(
        "lax.symmetric_product",
        lambda a, c: lax.linalg.symmetric_product(a, c, alpha=2.0, beta=3.0),
        lambda a, c: 2 * a @ a.T + 3 * c,
        lambda make: [(make(3, 5), make(3, 3))],
    ),
]

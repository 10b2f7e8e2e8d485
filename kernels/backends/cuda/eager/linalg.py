"""Eager factorizations by cuSOLVER, through CuPy. As with LAPACK's, failure gives NaN."""

import importlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from functrace.core.eager import Function
from functrace.core.primitive import Primitive
from functrace.primitives import lapack, linalg, spectral
from functrace.primitives.phases import settled_eigh, settled_svd


def on_host(primitive: Primitive) -> Function:
    """For what CuPy lacks. Callers convert each result to a buffer, which uploads it."""
    return lambda xp, *buffers, **params: primitive.impl(np, *(x.get() for x in buffers), **params)


def _cholesky(xp: Any, a: Any) -> Any:
    factor = xp.linalg.cholesky(a)
    # CuPy does not report failure. A factor that stopped early does not give the diagonal back.
    pivots, wanted = (xp.diagonal(x, 0, -2, -1).real for x in (factor, a))
    valid = (pivots > 0) & (abs((abs(factor) ** 2).sum(-1) - wanted) <= 0.01 * wanted)
    return xp.tril(lapack.nan_unless(xp, valid.all(-1), [factor])[0])


def _triangular_solve(xp: Any, a: Any, b: Any, **options: bool) -> Any:
    if lapack.is_long_stack(a):
        return lapack.substitute(xp, a, b, **options)
    solve = importlib.import_module("cupyx.scipy.linalg").solve_triangular
    flags = int(options["transposed"]), options["lower"], options["unit_diagonal"]
    one = lambda a, b: [solve(a, b, *flags, check_finite=False)]
    return lapack.each_matrix(one, a, b, join=xp.stack)[0]


def _lu(xp: Any, a: Any) -> Sequence[Any]:
    # CuPy factors one matrix a call and waits for each, so small ones are quicker on the host.
    if a.ndim > 2 and min(a.shape[-2:]) <= 128:
        return on_host(linalg.lu)(xp, a)
    factor = importlib.import_module("cupyx.scipy.linalg").lu_factor

    def one(a: Any) -> list[Any]:
        with warnings.catch_warnings(action="ignore"):  # of a zero pivot, which is a valid result
            factors, pivots = factor(a, check_finite=False)
        return [factors, pivots, xp.asarray(lapack.permutation(pivots.get(), len(a)))]

    return lapack.each_matrix(one, a, join=xp.stack)


def _eigh(xp: Any, a: Any, *, vectors: bool) -> Sequence[Any]:
    def solve(a: Any) -> Sequence[Any]:
        results = xp.linalg.eigh(a, "L") if vectors else [xp.linalg.eigvalsh(a, "L")]
        return settled_eigh(results, xp.asarray)

    return lapack.on_finite(xp, solve, xp.tril(a))


def _svd(xp: Any, a: Any, *, vectors: bool, full: bool) -> Sequence[Any]:
    def solve(a: Any) -> Sequence[Any]:
        if not vectors:
            return [xp.linalg.svd(a, False, False)]
        u, s, vh = xp.linalg.svd(a, full)
        return settled_svd([s, u, vh], xp.asarray)

    return lapack.on_finite(xp, solve, a)


_LACKING = linalg.column_pivots, spectral.eig, spectral.schur, spectral.matrix_root
IMPLS: dict[Primitive, Function] = {
    linalg.cholesky: _cholesky,
    linalg.triangular_solve: _triangular_solve,
    linalg.lu: _lu,
    linalg.qr: lambda xp, a, *, full: xp.linalg.qr(a, "complete" if full else "reduced"),
    spectral.eigh: _eigh,
    spectral.svd: _svd,
    **{primitive: on_host(primitive) for primitive in _LACKING},
}

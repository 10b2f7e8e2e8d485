"""The eager forms of the matrix primitives: LAPACK on the CPU, and cuSOLVER through CuPy.

Each takes stacks that are not empty. Failure gives NaN and never an exception, so that a result
does not depend on whether it was mapped or compiled. What CuPy lacks goes through the host.
"""

import functools
import importlib
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.locks import native
from functrace.primitives.phases import settled_eigh, settled_svd

PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
# NumPy loops over a stack in C, but always in double precision: it wins for many small matrices.
_MAX_IN_NUMPY = 16


@functools.cache
def _module(name: str) -> Any:
    return importlib.import_module(name)


@functools.cache
def _routine(name: str, dtype: np.dtype, library: str = "lapack") -> Any:
    return getattr(_module(f"scipy.linalg.{library}"), PREFIXES[dtype.char] + name)


def _host(x: Any) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else x.get()


@native
def _each(function: Callable[..., Sequence[Any]], *stacks: Any, xp: Any = np) -> Sequence[Any]:
    """Apply a function from matrices to a tuple of arrays, throughout the stacks."""
    leading = stacks[0].shape[:-2]
    if not leading:
        return function(*stacks)
    results = map(function, *(x.reshape(-1, *x.shape[-2:]) for x in stacks))
    join = np.array if xp is np else xp.stack
    return [join(parts).reshape(leading + parts[0].shape) for parts in zip(*results)]


def _as_one_stack(xp: Any, a: Any) -> bool:
    return xp is not np or a.ndim > 2 and max(a.shape[-2:]) <= _MAX_IN_NUMPY


def _nan_unless(xp: Any, valid: Any, results: Sequence[Any]) -> list[Any]:
    widened = lambda x: valid.reshape(valid.shape + (1,) * (x.ndim - valid.ndim))
    return [xp.where(widened(x), x, x.dtype.type(np.nan)) for x in results]


def _where_finite(xp: Any, function: Callable[[Any], Sequence[Any]], a: Any) -> Sequence[Any]:
    """Iterative routines raise or spin on a matrix that is not finite, so they never see one."""
    finite = xp.isfinite(a)
    if xp is np and finite.all():
        return function(a)
    return _nan_unless(xp, finite.all((-2, -1)), function(xp.where(finite, a, a.dtype.type(0))))


def _checked(results: Sequence[Any], status: int) -> Sequence[Any]:
    return [np.full_like(x, np.nan) for x in results] if status else results


def cholesky(xp: Any, a: Any) -> Any:
    if xp is np:
        return _each(_one_cholesky, a)[0]
    factor = xp.linalg.cholesky(a)
    # CuPy does not report failure. A factor that stopped early does not give the diagonal back.
    pivots, wanted = (xp.diagonal(x, 0, -2, -1).real for x in (factor, a))
    valid = (pivots > 0) & (abs((abs(factor) ** 2).sum(-1) - wanted) <= 0.01 * wanted)
    return xp.tril(_nan_unless(xp, valid.all(-1), [factor])[0])


def _one_cholesky(a: np.ndarray) -> list[np.ndarray]:
    # LAPACK reads columns, so the transpose of a row-major matrix costs it no reordering.
    factor, status = _routine("potrf", a.dtype)(a.T)
    return [np.tril(np.full_like(a, np.nan)) if status else factor.T]


def triangular_solve(
    xp: Any, a: Any, b: Any, *, lower: bool, transposed: bool, unit_diagonal: bool
) -> Any:
    if math.prod(a.shape[:-2]) > 4 * a.shape[-1]:
        a = a.swapaxes(-1, -2) if transposed else a
        return _substitute(xp, a, b, lower != transposed, unit_diagonal)

    def on_gpu(a: Any, b: Any) -> list[Any]:
        solve = _module("cupyx.scipy.linalg").solve_triangular
        return [solve(a, b, int(transposed), lower, unit_diagonal, check_finite=False)]

    def on_cpu(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
        shared = {"lower": not lower, "diag": unit_diagonal}
        if b.shape[1] == 1:
            solve = _routine("trsv", a.dtype, "blas")
            return [solve(a.T, b[:, 0], trans=not transposed, **shared)[:, None]]
        solve = _routine("trsm", a.dtype, "blas")
        return [solve(1, a.T, b.T, side=1, trans_a=transposed, **shared).T]

    return _each(on_cpu if xp is np else on_gpu, a, b, xp=xp)[0]


def _substitute(xp: Any, a: Any, b: Any, lower: bool, unit_diagonal: bool) -> Any:
    """One row of every solution at a time, for a stack with more matrices than rows."""
    x, size = b.copy(), a.shape[-1]
    for step, i in enumerate(range(size)[:: 1 if lower else -1]):
        row, known = slice(i, i + 1), slice(0, i) if lower else slice(i + 1, size)
        if step:
            x[..., row, :] -= xp.matmul(a[..., row, known], x[..., known, :])
        if not unit_diagonal:
            x[..., row, :] /= a[..., row, row]
    return x


def _permutation(pivots: np.ndarray, size: int) -> np.ndarray:
    """The order of the rows once row i has been swapped with row pivots[i], for each i in turn."""
    order = list(range(size))
    for i, j in enumerate(pivots.tolist()):
        order[i], order[j] = order[j], order[i]
    return np.array(order, np.int32)


def lu(xp: Any, a: Any) -> Sequence[Any]:
    def on_gpu(a: Any) -> list[Any]:
        with warnings.catch_warnings(action="ignore"):  # of a zero pivot, which is a valid result
            factors, pivots = _module("cupyx.scipy.linalg").lu_factor(a, check_finite=False)
        return [factors, pivots, xp.asarray(_permutation(pivots.get(), len(a)))]

    def on_cpu(a: np.ndarray) -> list[np.ndarray]:
        factors, pivots, _ = _routine("getrf", a.dtype)(a)
        return [factors, pivots, _permutation(pivots, len(a))]

    # CuPy factors one matrix a call and waits for each, so small ones are quicker on the host.
    if xp is not np and (a.ndim == 2 or min(a.shape[-2:]) > 128):
        return _each(on_gpu, a, xp=xp)
    return [xp.asarray(x) for x in _each(on_cpu, _host(a))]


def qr(xp: Any, a: Any, *, full: bool) -> Sequence[Any]:
    if _as_one_stack(xp, a):
        return xp.linalg.qr(a, "complete" if full else "reduced")
    factor, mode = _module("scipy.linalg").qr, "full" if full else "economic"
    return _each(lambda a: factor(a, mode=mode, check_finite=False), a)


def eigh(xp: Any, a: Any, *, vectors: bool) -> Sequence[Any]:
    def one(a: np.ndarray) -> Sequence[np.ndarray]:
        solve = _routine("heevd" if a.dtype.kind == "c" else "syevd", a.dtype)
        *results, status = solve(a, compute_v=vectors, lower=True)
        return _checked(results[: 1 + vectors], status)

    def whole(a: Any) -> Sequence[Any]:
        if not _as_one_stack(xp, a):
            return _each(one, a)
        results = xp.linalg.eigh(a, "L") if vectors else [xp.linalg.eigvalsh(a, "L")]
        return results if xp is np else settled_eigh(results, xp.asarray)

    if xp is np and np.isfinite(a).all():  # for a small matrix, `tril` takes longer than LAPACK
        return whole(a)
    return _where_finite(xp, whole, xp.tril(a))


def svd(xp: Any, a: Any, *, vectors: bool, full: bool) -> Sequence[Any]:
    def one(a: np.ndarray) -> Sequence[np.ndarray]:
        options = {"compute_uv": vectors, "full_matrices": full}
        work, _ = _routine("gesdd_lwork", a.dtype)(*a.shape, **options)
        length = int(work.real * (1 + 2**-20)) + 1  # it is reported as a rounded float
        u, s, vh, status = _routine("gesdd", a.dtype)(a, lwork=length, **options)
        return _checked([s, u, vh] if vectors else [s], status)

    def whole(a: Any) -> Sequence[Any]:
        if not _as_one_stack(xp, a):
            return _each(one, a)
        if not vectors:
            return [xp.linalg.svd(a, False, False)]
        u, s, vh = xp.linalg.svd(a, full)
        return [s, u, vh] if xp is np else settled_svd([s, u, vh], xp.asarray)

    return _where_finite(xp, whole, a)


def _on_host(function: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """An eager form from `function(scipy.linalg, matrix, **params)`, whose results are inexact."""

    def impl(xp: Any, a: Any, **params: Any) -> Sequence[Any]:
        one = functools.partial(function, _module("scipy.linalg"), **params)
        return [xp.asarray(x) for x in _where_finite(np, lambda a: _each(one, a), _host(a))]

    return impl


@_on_host
def eig(scipy: Any, a: np.ndarray, *, left: bool, right: bool) -> Sequence[np.ndarray]:
    dtype = dtypes.to_complex(a.dtype)
    try:
        results = scipy.eig(a, left=left, right=right, check_finite=False)
    except np.linalg.LinAlgError:
        return _checked([a[0].astype(dtype), *[a.astype(dtype)] * (left + right)], 1)
    return [x.astype(dtype) for x in (results if left or right else [results])]


@_on_host
def schur(scipy: Any, a: np.ndarray) -> Sequence[np.ndarray]:
    try:
        return scipy.schur(a, check_finite=False)
    except np.linalg.LinAlgError:
        return _checked([a, a], 1)


@_on_host
def matrix_root(scipy: Any, a: np.ndarray) -> Sequence[np.ndarray]:
    with warnings.catch_warnings(action="ignore"):  # where there is no root, it is not finite
        return [scipy.sqrtm(a).astype(a.dtype)]


def column_pivots(xp: Any, a: Any) -> Any:
    one = lambda a: [_routine("geqp3", a.dtype)(a)[1] - 1]
    return xp.asarray(_each(one, _host(a))[0])

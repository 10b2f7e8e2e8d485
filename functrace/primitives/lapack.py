"""The eager implementations of the matrix primitives, by LAPACK.

Each takes stacks that are not empty. Failure gives NaN and never an exception, so that a result
does not depend on whether it was mapped or compiled.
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

PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
# NumPy loops over a stack in C, but always in double precision: it wins for many small matrices.
_MAX_IN_NUMPY = 16


@functools.cache
def _module(name: str) -> Any:
    return importlib.import_module(name)


@functools.cache
def _routine(name: str, dtype: np.dtype, library: str = "lapack") -> Any:
    return getattr(_module(f"scipy.linalg.{library}"), PREFIXES[dtype.char] + name)


@native
def each_matrix(
    function: Callable[..., Sequence[Any]], *stacks: Any, join: Any = np.array
) -> Sequence[Any]:
    """Apply a function from matrices to a tuple of arrays, throughout the stacks."""
    leading = stacks[0].shape[:-2]
    if not leading:
        return function(*stacks)
    results = map(function, *(x.reshape(-1, *x.shape[-2:]) for x in stacks))
    return [join(parts).reshape(leading + parts[0].shape) for parts in zip(*results)]


def as_one_stack(a: Any) -> bool:
    return a.ndim > 2 and max(a.shape[-2:]) <= _MAX_IN_NUMPY


def nan_unless(xp: Any, valid: Any, results: Sequence[Any]) -> list[Any]:
    widened = lambda x: valid.reshape(valid.shape + (1,) * (x.ndim - valid.ndim))
    return [xp.where(widened(x), x, x.dtype.type(np.nan)) for x in results]


def on_finite(xp: Any, function: Callable[[Any], Sequence[Any]], a: Any) -> Sequence[Any]:
    """Iterative routines raise or spin on a matrix that is not finite, so they never see one."""
    finite = xp.isfinite(a)
    if xp is np and finite.all():
        return function(a)
    return nan_unless(xp, finite.all((-2, -1)), function(xp.where(finite, a, a.dtype.type(0))))


def _checked(results: Sequence[Any], status: int) -> Sequence[Any]:
    return [np.full_like(x, np.nan) for x in results] if status else results


def cholesky(xp: Any, a: Any) -> Any:
    return each_matrix(_one_cholesky, a)[0]


def _one_cholesky(a: np.ndarray) -> list[np.ndarray]:
    # LAPACK reads columns, so the transpose of a row-major matrix costs it no reordering.
    factor, status = _routine("potrf", a.dtype)(a.T)
    return [np.tril(np.full_like(a, np.nan)) if status else factor.T]


def triangular_solve(
    xp: Any, a: Any, b: Any, *, lower: bool, transposed: bool, unit_diagonal: bool
) -> Any:
    if is_long_stack(a):
        return substitute(xp, a, b, lower, transposed, unit_diagonal)

    def one(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
        shared = {"lower": not lower, "diag": unit_diagonal}
        if b.shape[1] == 1:
            solve = _routine("trsv", a.dtype, "blas")
            return [solve(a.T, b[:, 0], trans=not transposed, **shared)[:, None]]
        solve = _routine("trsm", a.dtype, "blas")
        return [solve(1, a.T, b.T, side=1, trans_a=transposed, **shared).T]

    return each_matrix(one, a, b)[0]


def is_long_stack(a: Any) -> bool:
    return math.prod(a.shape[:-2]) > 4 * a.shape[-1]


def substitute(xp: Any, a: Any, b: Any, lower: bool, transposed: bool, unit_diagonal: bool) -> Any:
    """One row of every solution at a time, for a stack with many more matrices than rows."""
    a, lower = a.swapaxes(-1, -2) if transposed else a, lower != transposed
    x, size = b.copy(), a.shape[-1]
    for step, i in enumerate(range(size)[:: 1 if lower else -1]):
        row, known = slice(i, i + 1), slice(0, i) if lower else slice(i + 1, size)
        if step:
            x[..., row, :] -= xp.matmul(a[..., row, known], x[..., known, :])
        if not unit_diagonal:
            x[..., row, :] /= a[..., row, row]
    return x


def permutation(pivots: np.ndarray, size: int) -> np.ndarray:
    """The order of the rows once row i has been swapped with row pivots[i], for each i in turn."""
    order = list(range(size))
    for i, j in enumerate(pivots.tolist()):
        order[i], order[j] = order[j], order[i]
    return np.array(order, np.int32)


def lu(xp: Any, a: Any) -> Sequence[Any]:
    def one(a: np.ndarray) -> list[np.ndarray]:
        factors, pivots, _ = _routine("getrf", a.dtype)(a)
        return [factors, pivots, permutation(pivots, len(a))]

    return each_matrix(one, a)


def qr(xp: Any, a: Any, *, full: bool) -> Sequence[Any]:
    if as_one_stack(a):
        return xp.linalg.qr(a, "complete" if full else "reduced")
    factor, mode = _module("scipy.linalg").qr, "full" if full else "economic"
    return each_matrix(lambda a: factor(a, mode=mode, check_finite=False), a)


def eigh(xp: Any, a: Any, *, vectors: bool) -> Sequence[Any]:
    def one(a: np.ndarray) -> Sequence[np.ndarray]:
        solve = _routine("heevd" if a.dtype.kind == "c" else "syevd", a.dtype)
        *results, status = solve(a, compute_v=vectors, lower=True)
        return _checked(results[: 1 + vectors], status)

    def whole(a: Any) -> Sequence[Any]:
        if not as_one_stack(a):
            return each_matrix(one, a)
        return xp.linalg.eigh(a, "L") if vectors else [xp.linalg.eigvalsh(a, "L")]

    if np.isfinite(a).all():  # for a small matrix, `tril` takes longer than LAPACK
        return whole(a)
    return on_finite(xp, whole, xp.tril(a))


def _best_work(name: str, dtype: np.dtype, *arguments: int) -> int:
    work, _ = _routine(f"{name}_lwork", dtype)(*arguments)
    return int(work.real * (1 + 2**-20)) + 1  # it is reported as a rounded float


def svd_work(dtype: np.dtype, shape: Sequence[int], *, vectors: bool, full: bool) -> int:
    return _best_work("gesdd", dtype, *shape, vectors, full)


def eig_work(dtype: np.dtype, size: int, left: bool, right: bool) -> int:
    return _best_work("geev", dtype, size, left, right)


def svd(xp: Any, a: Any, *, vectors: bool, full: bool) -> Sequence[Any]:
    def one(a: np.ndarray) -> Sequence[np.ndarray]:
        options = {"compute_uv": vectors, "full_matrices": full}
        length = svd_work(a.dtype, a.shape, vectors=vectors, full=full)
        u, s, vh, status = _routine("gesdd", a.dtype)(a, lwork=length, **options)
        return _checked([s, u, vh] if vectors else [s], status)

    def whole(a: Any) -> Sequence[Any]:
        if not as_one_stack(a):
            return each_matrix(one, a)
        if not vectors:
            return [xp.linalg.svd(a, False, False)]
        u, s, vh = xp.linalg.svd(a, full)
        return [s, u, vh]

    return on_finite(xp, whole, a)


def _by_scipy(function: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """An `impl` from `function(scipy.linalg, matrix, **params)`, whose results are inexact."""

    def impl(xp: Any, a: Any, **params: Any) -> Sequence[Any]:
        one = functools.partial(function, _module("scipy.linalg"), **params)
        return on_finite(np, lambda a: each_matrix(one, a), a)

    return impl


@_by_scipy
def eig(scipy: Any, a: np.ndarray, *, left: bool, right: bool) -> Sequence[np.ndarray]:
    dtype = dtypes.to_complex(a.dtype)
    try:
        results = scipy.eig(a, left=left, right=right, check_finite=False)
    except np.linalg.LinAlgError:
        return _checked([a[0].astype(dtype), *[a.astype(dtype)] * (left + right)], 1)
    return [x.astype(dtype) for x in (results if left or right else [results])]


@_by_scipy
def schur(scipy: Any, a: np.ndarray) -> Sequence[np.ndarray]:
    try:
        return scipy.schur(a, check_finite=False)
    except np.linalg.LinAlgError:
        return _checked([a, a], 1)


@_by_scipy
def matrix_root(scipy: Any, a: np.ndarray) -> Sequence[np.ndarray]:
    with warnings.catch_warnings(action="ignore"):  # where there is no root, it is not finite
        return [scipy.sqrtm(a).astype(a.dtype)]


def column_pivots(xp: Any, a: Any) -> Any:
    one = lambda a: [_routine("geqp3", a.dtype)(a)[1] - 1]
    return each_matrix(one, a)[0]

"""Linear systems and eigenvalues of sparse matrices."""

from collections.abc import Callable
from typing import Any

import numpy as np

import functrace.numpy as jnp
from functrace import lax
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.core.errors import located
from functrace.experimental.sparse._arrays import BCSR
from functrace.primitives.movement import require_shapes
from functrace.transforms.abstract import ShapeDtypeStruct
from functrace.transforms.control_flow.callbacks import pure_callback

__all__ = ["lobpcg_standard", "spsolve"]


def spsolve(
    data: ArrayLike,
    indices: ArrayLike,
    indptr: ArrayLike,
    b: ArrayLike,
    tol: float = 1e-6,
    reorder: int = 1,
) -> Array:
    """The vector x with A @ x == b, for a square A in compressed-row form.

    SciPy's sparse LU factorization solves it on the host. That has its own pivoting and ordering,
    so it has no use for the hints `tol` and `reorder`. `data`, `indices` and `indptr` are those of
    A as a `BCSR` array.
    """
    rhs = jnp.asarray(b)
    require_shapes(rhs.ndim == 1, f"spsolve needs a vector as `b`, not {rhs.type}.")
    dtype = jnp.result_type(data, rhs, float)
    mat: Any = BCSR((jnp.asarray(data, dtype), indices, indptr), shape=rhs.shape * 2)

    def solver(transposed: bool) -> Callable[[Any, Array], Array]:
        def on_host(*arrays: Any) -> np.ndarray:
            import scipy.sparse.linalg

            *parts, vector = map(np.array, arrays)
            matrix = scipy.sparse.csr_array(tuple(parts), shape=vector.shape * 2)
            solution = scipy.sparse.linalg.spsolve(matrix.T if transposed else matrix, vector)
            return solution.astype(vector.dtype)

        result, parts = ShapeDtypeStruct(rhs.shape, dtype), mat.tree_flatten()[0]
        return lambda _, v: pure_callback(on_host, result, *parts, v, vmap_method="sequential")

    return lax.custom_linear_solve(mat.__matmul__, rhs.astype(dtype), solver(False), solver(True))


def lobpcg_standard(
    A: Any,
    X: ArrayLike,
    m: int = 100,
    tol: ArrayLike | None = None,
) -> tuple[Array, Array, Array]:
    """The k greatest eigenvalues of a Hermitian matrix, their vectors, and the steps taken.

    `A` is the matrix, or a function that multiplies it by columns. The k columns of `X` are the
    first guess. It stops after `m` steps, or once each residual has a norm below
    10 * n * `tol` * (|eigenvalue| + |A @ vector|). By default `tol` is the type's epsilon.
    """
    guess, times = jnp.asarray(X), A if callable(A) else lambda x: A @ x
    if guess.ndim != 2 or not 0 < 5 * guess.shape[1] < guess.shape[0]:
        problem = f"lobpcg_standard needs `X` of shape (n, k) with 0 < 5 k < n, not {guess.shape}."
        raise ValueError(located(problem, "For so many eigenvalues, use numpy.linalg.eigh."))
    n, k = guess.shape
    threshold = 10 * n * (jnp.finfo(guess.dtype).eps if tol is None else tol)

    def best_within(columns: Array) -> tuple[Array, Array, Array, Array]:
        """The Rayleigh-Ritz step. Householder's QR is orthonormal even for dependent columns."""
        basis = jnp.linalg.qr(columns)[0]
        image = times(basis)
        values, weights = jnp.linalg.eigh(basis.conj().T @ image)
        values, weights = values[::-1][:k], weights[:, ::-1][:, :k]
        return values, basis @ weights, image @ weights, basis[:, k:] @ weights[k:]

    def unfinished(state: Any) -> Array:
        steps, (values, vectors, image, _) = state
        error, scale = (jnp.linalg.norm(x, axis=0) for x in (image - vectors * values, image))
        return (steps < m) & ((steps == 0) | jnp.any(error >= threshold * (abs(values) + scale)))

    def step(state: Any) -> Any:
        steps, (values, vectors, image, direction) = state
        return steps + 1, best_within(jnp.hstack([vectors, image - vectors * values, direction]))

    steps, (values, vectors, _, _) = lax.while_loop(unfinished, step, (0, best_within(guess)))
    return values, vectors, steps

"""Iterative solvers for A x = b, where A is a matrix or a linear function of a pytree.

Each stops once |b - A x| <= max(tol |b|, atol), or after `maxiter` steps. `M` approximates the
inverse of A. A derivative is another solve, from zero, and is as accurate as that converges.
A `b` that is not finite gives NaN. So does a solve that fails, unless `maxiter` may have cut it.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

from functrace import numpy as jnp
from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.lax._control_flow import while_loop
from functrace.numpy._arguments import require_choice
from functrace.primitives import linalg
from functrace.primitives.matrices import adjoint, as_column, as_vector, product, real_part
from functrace.primitives.movement import require_shapes
from functrace.primitives.pointwise import conj, converted
from functrace.transforms.autodiff.implicit import custom_linear_solve, custom_root

Map = Callable[[Any], Any]
_FAILURE = 0.01  # a residual, relative to b, that is no solution


def _inner(x: Any, y: Any) -> Array:
    terms = (jnp.sum(conj(a) * b) for a, b in zip(trees.leaves(x), trees.leaves(y), strict=True))
    return functools.reduce(operator.add, terms)


def _squared_norm(x: Any) -> Array:
    return real_part(_inner(x, x))


def _plus(x: Any, weight: Any, y: Any) -> Any:
    return trees.map_leaves(lambda a, b: converted(a + weight * b, a.dtype), x, y)


def _times(weight: Array, x: Any) -> Any:
    return trees.map_leaves(lambda a: converted(weight * a, a.dtype), x)


def _zeros_like(x: Any) -> Any:
    return trees.map_leaves(jnp.zeros_like, x)


def _magnitude(x: Any) -> Array:
    """The binary exponent of the largest element, or NaN if an element is not finite."""
    largest = functools.reduce(jnp.maximum, (abs(a).max(initial=0) for a in trees.leaves(x)))
    least = jnp.finfo(largest.dtype).minexp
    return jnp.where(largest < jnp.inf, jnp.floor(jnp.log2(largest)).clip(least, -least), jnp.nan)


def _ratio(x: Array, y: Array) -> Array:
    return jnp.where(y == 0, 0, x / y)


def _as_map(matrix: Any, name: str) -> Map:
    if callable(matrix):
        return matrix
    shape = getattr(matrix, "shape", None)
    if shape is None:
        problem = f"`{name}` must be a function or a matrix, not {type(matrix).__name__}."
        raise TypeError(located(problem))
    square = len(shape) == 2 and shape[0] == shape[1]
    require_shapes(square, f"`{name}` must be a square matrix, not of shape {shape}.")
    return lambda x: jnp.matmul(matrix, x, precision="float32")


def _solve(
    method: Callable[..., Any], A: Any, b: Any, x0: Any, tol: Any, atol: Any, maxiter: Any, M: Any
) -> Any:
    strong = lambda x: converted(x, dtypes.to_inexact(x.dtype))
    b = trees.map_leaves(lambda x: strong(jnp.asarray(x)), b)
    steps = 10 * sum(x.size for x in trees.leaves(b)) if maxiter is None else maxiter
    given, precondition = _as_map(A, "A"), (lambda x: x) if M is None else _as_map(M, "M")
    real = all(x.dtype in dtypes.FLOATING for x in trees.leaves(b))
    symmetric = real and method is _conjugate_gradients

    def apply(x: Any) -> Any:
        image = given(x)
        for before, after in zip(trees.leaves(x), trees.leaves(image)):
            if jnp.iscomplexobj(after) and not jnp.iscomplexobj(before):
                raise TypeError(located("`A` is complex, but `b` is real.", "Make `b` complex."))
        return image

    def correction(apply: Map, b: Any, residual: Any) -> tuple[Any, Array]:
        """The method runs from zero, in units where squared norms stay in range."""
        exponent = _magnitude((b, residual))
        unit = jnp.exp2(-exponent)
        goal = jnp.maximum(tol**2 * _squared_norm(_times(unit, b)), (unit * atol) ** 2)
        found, error, taken = method(apply, precondition, _times(unit, residual), goal, steps)
        if maxiter is None:
            size = jnp.maximum(*(_squared_norm(_times(unit, x)) for x in (b, residual)))
            exponent = jnp.where(error > jnp.maximum(goal, _FAILURE**2 * size), jnp.nan, exponent)
        found = _times(jnp.exp2(exponent), found)
        info = jnp.where(error <= goal, 0, jnp.where(taken < steps, -1, jnp.maximum(taken, 1)))
        return found, converted(jnp.where(jnp.isnan(_magnitude(found)), -1, info), dtypes.int32)

    def from_zero(b: Any) -> Any:
        solve = lambda apply, b: correction(apply, b, b)
        return custom_linear_solve(apply, b, solve, None if symmetric else solve, symmetric, True)

    if x0 is None:
        return from_zero(b)
    outline = lambda x: (trees.flatten(x)[1], [jnp.shape(leaf) for leaf in trees.leaves(x)])
    require_shapes(outline(x0) == outline(b), f"`x0` is {outline(x0)}, but `b` is {outline(b)}.")
    x0 = trees.map_leaves(lambda x, y: converted(jnp.asarray(x, y.dtype), y.dtype), x0, b)
    residual = lambda x: _plus(b, -1, apply(x))

    def from_guess(_: Map, x: Any) -> tuple[Any, Array]:
        change, info = correction(apply, b, residual(x))
        return _plus(x, 1, change), info

    # A guess at x is no guess at its derivative, which may be far smaller.
    return custom_root(
        residual,
        x0,
        from_guess,
        lambda _, change: from_zero(trees.map_leaves(jnp.negative, change))[0],
        has_aux=True,
    )


def _conjugate_gradients(apply: Map, precondition: Map, b: Any, goal: Any, steps: Any) -> Any:
    def measure(residual: Any) -> tuple[Any, Array, Array]:
        smoothed = precondition(residual)
        weight = real_part(_inner(residual, smoothed))
        return smoothed, weight, weight if smoothed is residual else _squared_norm(residual)

    def advance(state: Any) -> Any:
        step, x, residual, direction, weight, _ = state
        image = apply(direction)
        length = weight / real_part(_inner(direction, image))
        residual = _plus(residual, -length, image)
        smoothed, new_weight, error = measure(residual)
        turned = _plus(smoothed, new_weight / weight, direction)
        return step + 1, _plus(x, length, direction), residual, turned, new_weight, error

    going = lambda state: (state[0] < steps) & (state[-1] > goal)
    step, x, *_, error = while_loop(going, advance, (0, _zeros_like(b), b, *measure(b)))
    return x, error, step


def cg(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    tol: Any = 1e-5,
    atol: Any = 0.0,
    maxiter: Any = None,
    M: Any = None,
) -> tuple[Any, Array]:
    """(x, info) with A x = b, by conjugate gradients. A must be Hermitian and positive definite.

    `A` is a matrix or a linear function, and `b` may be a pytree if it is a function. `M`, in
    either form, approximates the inverse of `A`. The iteration starts from `x0`, or zero, and stops
    when the residual's norm is at most `max(tol * norm(b), atol)`, or after `maxiter` steps (by
    default 10 times the size of `b`). Without `maxiter`, a solve that stalls or breaks down with a
    residual over 1% of `b` gives NaN. Derivatives come from another solve, not from the steps, so
    they hold only if it converged.

    As in SciPy, `info` is 0 if the residual that the iteration keeps met the tolerance, and the
    number of steps if they ran out first. It is -1 after a breakdown, or if x is not finite.
    """
    return _solve(_conjugate_gradients, A, b, x0, tol, atol, maxiter, M)


def _stabilized(apply: Map, precondition: Map, b: Any, goal: Any, steps: Any) -> Any:
    def advance(state: Any) -> Any:
        step, x, residual, direction, overlap = state
        first = precondition(direction)
        image = apply(first)
        length = _ratio(overlap, _inner(b, image))
        halfway = _plus(residual, -length, image)
        second = precondition(halfway)
        correction = apply(second)
        weight = _ratio(_inner(correction, halfway), _inner(correction, correction))
        weight = jnp.where(_squared_norm(halfway) < goal, 0, weight)
        x, residual = (
            _plus(_plus(x, length, first), weight, second),
            _plus(halfway, -weight, correction),
        )
        new_overlap = jnp.where(weight == 0, 0, _inner(b, residual))  # zero ends the loop
        memory = new_overlap / overlap * _ratio(length, weight)
        direction = _plus(residual, memory, _plus(direction, -weight, image))
        return step + 1, x, residual, direction, new_overlap

    going = lambda state: (state[0] < steps) & (_squared_norm(state[2]) > goal) & (state[4] != 0)
    step, x, residual, *_ = while_loop(going, advance, (0, _zeros_like(b), b, b, _inner(b, b)))
    return x, _squared_norm(residual), step


def bicgstab(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    tol: Any = 1e-5,
    atol: Any = 0.0,
    maxiter: Any = None,
    M: Any = None,
) -> tuple[Any, Array]:
    """(x, info) with A x = b, by stabilized biconjugate gradients. A need not be symmetric.

    The arguments and `info` are those of `cg`.
    """
    return _solve(_stabilized, A, b, x0, tol, atol, maxiter, M)


def _minimize_residual(apply: Map, residual: Array, size: int) -> Array:
    """The best correction among `size` Krylov vectors, found by Arnoldi's method."""
    length, dtype = jnp.linalg.norm(residual), residual.dtype

    def extend(state: Any) -> Any:
        k, basis, columns, _ = state
        new = as_column(apply(basis[k]))
        noise = jnp.finfo(dtype).eps * jnp.linalg.norm(new)
        overlaps = jnp.zeros((size + 1, 1), dtype)
        for _ in range(2):  # one pass of Gram-Schmidt loses orthogonality
            found = product(conj(basis), new)
            new, overlaps = new - product(basis.T, found), overlaps + found
        rest = jnp.linalg.norm(new)
        rest = jnp.where(rest > noise, rest, 0)
        column = as_vector(overlaps).at[k + 1].set(rest)
        basis = basis.at[k + 1].set(_ratio(as_vector(new), rest))
        return k + 1, basis, columns.at[k].set(column), rest > 0

    basis = jnp.zeros((size + 1, residual.size), dtype).at[0].set(residual / length)
    # If the space ends early, the columns left over are orthogonal to the ones in use.
    start = 0, basis, jnp.eye(size, size + 1, 1, dtype), True
    _, basis, columns, _ = while_loop(lambda state: (state[0] < size) & state[3], extend, start)
    q, r = linalg.qr(columns.T, full=False)
    weights = linalg.divide_left(r, length * adjoint(q[:1]), lower=False)
    return as_vector(product(basis[:-1].T, weights))


def _restarted(restart: int, apply: Map, precondition: Map, b: Any, goal: Any, steps: Any) -> Any:
    leaves, tree = trees.flatten(b)
    cuts = list(itertools.accumulate(leaf.size for leaf in leaves))
    join = lambda x: jnp.concatenate([leaf.ravel() for leaf in trees.leaves(x)])

    def divide(line: Array) -> Any:
        parts = zip(jnp.split(line, cuts[:-1]), leaves)
        return tree.unflatten([converted(x.reshape(y.shape), y.dtype) for x, y in parts])

    def advance(state: Any) -> Any:
        step, x, residual = state
        mapped = lambda line: join(precondition(apply(divide(line))))
        change = _minimize_residual(mapped, join(precondition(residual)), min(restart, cuts[-1]))
        x = _plus(x, 1, divide(change))
        return step + 1, x, _plus(b, -1, apply(x))

    going = lambda state: (state[0] < steps) & (_squared_norm(state[2]) > goal)
    step, x, residual = while_loop(going, advance, (0, _zeros_like(b), b))
    return x, _squared_norm(residual), step


def gmres(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    tol: Any = 1e-5,
    atol: Any = 0.0,
    restart: int = 20,
    maxiter: Any = None,
    M: Any = None,
    solve_method: str = "batched",
) -> tuple[Any, Array]:
    """(x, info) with A x = b, by restarted GMRES.

    A step builds `restart` vectors. Both values of `solve_method` test convergence between steps.

    The other arguments and `info` are those of `cg`.
    """
    require_choice(solve_method, "solve_method", "batched", "incremental")
    if restart < 1:
        raise ValueError(located(f"`restart` must be at least 1, not {restart}."))
    return _solve(functools.partial(_restarted, restart), A, b, x0, tol, atol, maxiter, M)

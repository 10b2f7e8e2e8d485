"""Matrices with a pattern. Leading axes of the arguments give a stack of them."""

import importlib
from typing import Any

import numpy as np

from functrace import numpy as jnp
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.numpy._arguments import require_choice, static_int
from functrace.numpy._factorizations import strongly_inexact
from functrace.primitives.matrices import as_column, as_row, common_stack, grid, masked
from functrace.primitives.movement import require_shapes
from functrace.primitives.operators import promote

__all__ = [
    "block_diag",
    "circulant",
    "companion",
    "convolution_matrix",
    "dft",
    "fiedler",
    "fiedler_companion",
    "hadamard",
    "hankel",
    "helmert",
    "hilbert",
    "invhilbert",
    "invpascal",
    "leslie",
    "pascal",
    "toeplitz",
]


def block_diag(*arrs: Any) -> Array:
    """A matrix with these blocks along its diagonal. A vector counts as one row."""
    blocks = promote(*(jnp.atleast_2d(jnp.asarray(x)) for x in arrs or [jnp.zeros(0)]))
    shapes = [x.shape for x in blocks]
    require_shapes(max(map(len, shapes)) == 2, f"block_diag needs matrices, not shapes {shapes}.")
    ends = np.cumsum([shape[1] for shape in shapes]).tolist()
    widths = [((0, 0), (end - shape[1], ends[-1] - end)) for shape, end in zip(shapes, ends)]
    return jnp.concatenate(list(map(jnp.pad, blocks, widths)))


def _lines(*arguments: Any) -> list[Array]:
    rows = promote(*(as_row(jnp.atleast_1d(jnp.asarray(x))) for x in arguments))
    return [row[..., 0, :] for row in common_stack(*rows)]


def _along_antidiagonals(line: Array, height: int, width: int) -> Array:
    row, column = grid((height, width))
    return line[..., row + column]


def toeplitz(c: Any, r: Any = None) -> Array:
    """The matrix with constant diagonals, first column `c` and first row `r`, or conj(c)."""
    c, r = _lines(c, jnp.conj(jnp.asarray(c)) if r is None else r)
    line = jnp.concatenate([c[..., ::-1], r[..., 1:]], -1)
    return _along_antidiagonals(line, c.shape[-1], r.shape[-1])[..., ::-1, :]


def hankel(c: Any, r: Any = None) -> Array:
    """The matrix with constant antidiagonals, first column `c` and last row `r`, or zeros."""
    c, r = _lines(c, jnp.zeros_like(jnp.asarray(c)) if r is None else r)
    return _along_antidiagonals(jnp.concatenate([c, r[..., 1:]], -1), c.shape[-1], r.shape[-1])


def circulant(c: Any) -> Array:
    """The matrix whose columns are the rotations of `c`."""
    (c,) = _lines(c)
    return toeplitz(c, jnp.roll(c[..., ::-1], 1, -1))


def convolution_matrix(a: Any, n: int, mode: str = "full") -> Array:
    """The matrix that convolves a vector of length `n` with `a`.

    `mode` is "full", "same" or "valid", as in `numpy.convolve`.
    """
    require_choice(mode, "mode", "full", "same", "valid")
    require_shapes(jnp.ndim(a) > 0, "convolution_matrix needs an array `a`, not a scalar.")
    (a,), n = _lines(a), static_int(n, "n")
    shorter, longer = sorted((a.shape[-1], n))
    require_shapes(shorter > 0, "convolution_matrix needs `a` and `n` of length 1 or more.")
    column = jnp.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, n - 1)])
    whole = toeplitz(column, jnp.zeros(n, a.dtype))
    start = {"full": 0, "same": (shorter - 1) // 2, "valid": shorter - 1}[mode]
    return whole if mode == "full" else whole[..., start : longer + start * (mode == "same"), :]


def leslie(f: Any, s: Any) -> Array:
    """The matrix with fecundities `f` in its first row and survivals `s` below its diagonal."""
    f, s = _lines(f, s)
    size = f.shape[-1]
    require_shapes(s.shape[-1] == size - 1, f"`s` must be one shorter than `f`, which has {size}.")
    row, column = grid((size - 1, size))
    return jnp.concatenate([as_row(f), masked(row == column, as_column(s))], -2)


def companion(a: Any) -> Array:
    """The matrix whose eigenvalues are the roots of the polynomial with coefficients `a`."""
    (a,) = strongly_inexact(*_lines(a))
    require_shapes(a.shape[-1] >= 2, "companion needs two or more coefficients.")
    return leslie(-a[..., 1:] / a[..., :1], jnp.ones(a.shape[-1] - 2, a.dtype))


def fiedler(a: Any) -> Array:
    """The matrix of distances |a[i] - a[j]|."""
    (a,) = _lines(a)
    return abs(as_column(a) - as_row(a))


def fiedler_companion(a: Any) -> Array:
    """A pentadiagonal matrix whose eigenvalues are the roots of the polynomial `a`."""
    (a,) = strongly_inexact(*_lines(a))
    require_shapes(a.shape[-1] >= 1, "fiedler_companion needs a coefficient.")
    size, negated = a.shape[-1] - 1, -a[..., 1:] / a[..., :1]
    ones, (even, odd) = np.zeros((size, size), bool), (np.arange(k, size, 2) for k in (0, 1))
    ones[even[:-1], even[1:]] = ones[odd[1:], odd[:-1]] = ones[1:2, :1] = True
    place = np.full((size, size), -1)  # which coefficient each element holds
    place[:1, :1] = 0
    place[odd - 1, odd], place[even[1:], even[1:] - 1] = odd, even[1:]
    chosen = negated[..., place.clip(0)]
    return jnp.where(
        jnp.broadcast_to(place >= 0, chosen.shape),
        chosen,
        jnp.broadcast_to(ones, chosen.shape).astype(a.dtype),
    )


def _from_scipy(name: str, n: int, *arguments: Any, dtype: Any = float) -> Array:
    """These depend on no array, so SciPy's exact values are rounded once."""
    table = getattr(importlib.import_module("scipy.linalg"), name)(static_int(n, "n"), *arguments)
    return jnp.asarray(table.astype(np.float64) if table.dtype == object else table, dtype)


def dft(n: int, scale: str | None = None, *, dtype: Any = None) -> Array:
    """The matrix of the discrete Fourier transform, divided by "n" or "sqrtn" if asked.

    `scale` is one of those two names, or None.
    """
    if dtype is not None and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise ValueError(located(f"The dtype of dft must be complex, not {jnp.dtype(dtype)}."))
    return _from_scipy("dft", n, scale, dtype=complex if dtype is None else dtype)


def hadamard(n: int, dtype: Any = int) -> Array:
    """Sylvester's Hadamard matrix, for a power of two."""
    return _from_scipy("hadamard", n, dtype=dtype)


def helmert(n: int, full: bool = False) -> Array:
    """The orthogonal Helmert matrix, without its constant first row unless it is `full`."""
    require_shapes(static_int(n, "n") > 0, f"helmert needs a positive `n`, not {n}.")
    return _from_scipy("helmert", n, full)


def hilbert(n: int) -> Array:
    """The matrix of 1 / (i + j + 1)."""
    return _from_scipy("hilbert", n)


def invhilbert(n: int) -> Array:
    """The inverse of `hilbert(n)`."""
    return _from_scipy("invhilbert", n)


def pascal(n: int, kind: str | None = None) -> Array:
    """The `n` by `n` matrix of binomial coefficients. `kind` is "symmetric", "lower" or "upper"."""
    return _from_scipy("pascal", n, kind or "symmetric")


def invpascal(n: int, kind: str | None = None) -> Array:
    """The inverse of `pascal(n, kind)`."""
    return _from_scipy("invpascal", n, kind or "symmetric")

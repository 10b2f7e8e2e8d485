"""Norms and roots that stay in range, and whose slope at zero is zero."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from functrace import numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.optim._precision import widened
from functrace.primitives.elementary import sqrt
from functrace.primitives.moments import euclidean_norm
from functrace.primitives.pointwise import pointwise, ufunc
from functrace.transforms.autodiff.custom_rules import custom_jvp
from functrace.tree_util import tree_leaves


def _reciprocal(x: Array) -> Array:
    return jnp.where(x == 0, 0, 1 / jnp.where(x == 0, 1, x))


# The root of a mean square. Where that is zero so is its slope, which an infinite one would spoil.
root = pointwise(
    "root",
    dtypes.INEXACT,
    ufunc("sqrt"),
    [lambda t, out, x: t * (0.5 * _reciprocal(out))],
    decompose=sqrt,
)


def weighted_square(weight: Any, x: Any) -> Array:
    """weight * |x|², which may be in range when the square is not."""
    x = jnp.asarray(x)
    if x.dtype in dtypes.COMPLEX:
        return weighted_square(weight, x.real) + weighted_square(weight, x.imag)
    return weight * x * x


@functools.partial(custom_jvp, nondiff_argnums=(1, 2))
def length(arrays: Sequence[Array], axes: tuple[int, ...], divisor: float) -> Array:
    """sqrt(Σ|x|² / divisor), over `axes` of all the arrays."""
    return euclidean_norm(arrays, axes, divisor)


@length.defjvp
def _length_jvp(axes: tuple[int, ...], divisor: float, primals: Any, tangents: Any) -> Any:
    size = length(*primals, axes, divisor)
    unit = jnp.expand_dims(jnp.where(size == 0, 1, size), axes)
    along = lambda x, t: (t * (x.conj() / unit.astype(x.dtype))).real.sum(axes).astype(size.dtype)
    return size, sum(map(along, *primals, *tangents)) / divisor


def flat_leaves(tree: Any) -> list[Array]:
    """The leaves as inexact vectors of at least 32 bits. There is at least one."""
    vectors = [jnp.ravel(x) for x in tree_leaves(widened(tree))] or [jnp.zeros(0)]
    return [x.astype(dtypes.to_inexact(x.dtype)) for x in vectors]


def root_mean_square(tree: Any) -> tuple[Array, float]:
    """Of all the leaves together, and the factor that makes it their norm, which may overflow."""
    vectors = flat_leaves(tree)
    count = float(max(sum(x.size for x in vectors), 1))
    return length(vectors, (0,), count), math.sqrt(count)

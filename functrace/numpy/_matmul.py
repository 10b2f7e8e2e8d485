"""The matrix product, and `dot`."""

from collections.abc import Callable
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.errors import ShapeError, located
from functrace.core.types import broadcast_shapes
from functrace.primitives.matmul import contract
from functrace.primitives.movement import inverse_permutation, permuted, reshaped
from functrace.primitives.operators import multiply, promote
from functrace.primitives.pointwise import converted, unnarrowed

__all__ = ["dot", "matmul"]


def _promotable(x: Any) -> Any:
    """A narrow type has no common type with any other, so a wider one stands in for it."""
    return unnarrowed(as_array(x)) if getattr(x, "dtype", None) in dtypes.NARROW else x


def in_preferred_type(
    product: Callable[[Array, Array], Array], a: Any, b: Any, dtype: Any
) -> Array:
    """`product(a, b)` as `dtype`, accumulated in that type or the operands', whichever is wider."""
    if dtype is None:
        return product(*promote(a, b))
    dtype = dtypes.resolve(dtype)
    a, b = (_promotable(x) for x in (a, b))
    widen = lambda own: (
        own if dtype in dtypes.NARROW else dtypes.promote((own, False), (dtype, False))[0]
    )
    return converted(product(*promote(a, b, to=widen)), dtype)


def _dot(a: Array, b: Array, precision: Any) -> Array:
    if not a.ndim or not b.ndim:
        return multiply(a, b)
    return contract(a, b, ([a.ndim - 1], [max(b.ndim - 2, 0)]), precision=precision)


def _matmul(a: Array, b: Array, precision: Any) -> Array:
    if not a.ndim or not b.ndim:
        problem = f"matmul needs at least one axis on each side, but got {a.type} and {b.type}."
        raise ShapeError(located(problem, "Multiply by a scalar with *."))
    if b.ndim <= 2 or a.ndim == 1:
        return _dot(a, b, precision)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2], name="matmul, in its leading axes,")
    rank = len(batch)
    # An axis that only one side has joins that side's rows or columns: nothing is copied for it.
    lengths = [(1,) * (rank + 2 - x.ndim) + x.shape[:-2] for x in (a, b)]
    shared = [i for i in range(rank) if lengths[0][i] == lengths[1][i]]
    a_only, b_only = ([i for i in range(rank) if i not in shared and n[i] != 1] for n in lengths)
    a_axes, b_axes = sorted(shared + a_only), sorted(shared + b_only)
    product = contract(
        reshaped(a, [batch[i] for i in a_axes] + list(a.shape[-2:])),
        reshaped(b, [batch[i] for i in b_axes] + list(b.shape[-2:])),
        ([len(a_axes) + 1], [len(b_axes)]),
        ([a_axes.index(i) for i in shared], [b_axes.index(i) for i in shared]),
        precision,
    )
    return permuted(product, inverse_permutation([*shared, *a_only, rank, *b_only, rank + 1]))


def matmul(a: Any, b: Any, *, precision: Any = None, preferred_element_type: Any = None) -> Array:
    """`a @ b`: the products of the matrices in the last two axes. Leading axes broadcast.

    A vector acts as a row on the left and as a column on the right, and the result lacks that axis.
    `preferred_element_type` is the type of the result, and the sums are at least that wide. On a
    GPU, float32 products are full float32 unless `precision` or the setting
    `default_matmul_precision` asks for TF32, which is JAX's default.

    >>> jnp.matmul(jnp.array([[1, 2], [3, 4]]), jnp.array([1, 10]))
    Array([21, 43], dtype=int32)
    """
    return in_preferred_type(lambda a, b: _matmul(a, b, precision), a, b, preferred_element_type)


def dot(a: Any, b: Any, *, precision: Any = None, preferred_element_type: Any = None) -> Array:
    """Sums of products over the last axis of `a` and the last but one (or only) axis of `b`.

    That is the inner product of vectors, without conjugation, and the product of matrices. A scalar
    just multiplies. With more axes, the result has all the other axes of `a` and then those of `b`;
    for a batch of products use `matmul`, which also explains the keywords.

    >>> jnp.dot(jnp.array([1, 2, 3]), jnp.array([4, 5, 6]))
    Array(32, dtype=int32)
    """
    return in_preferred_type(lambda a, b: _dot(a, b, precision), a, b, preferred_element_type)

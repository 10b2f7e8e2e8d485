"""How pointwise primitives act on sparse operands."""

from collections.abc import Sequence
from typing import Any, NoReturn

import functrace.numpy as jnp
from functrace.core import dtypes
from functrace.core.array import is_on_host
from functrace.core.errors import located
from functrace.core.primitive import Primitive
from functrace.core.tracing import suspended
from functrace.core.types import broadcast_shapes
from functrace.experimental.sparse._arrays import BCOO
from functrace.experimental.sparse._conversion import bcoo_todense, values_at
from functrace.experimental.sparse._entries import assembled, coordinates, masked
from functrace.experimental.sparse._layouts import with_common_layout, without_duplicates
from functrace.experimental.sparse._products import (
    as_type,
    bcoo_multiply_sparse,
    broadcast_sparse,
)
from functrace.primitives import pointwise as ops
from functrace.primitives.pointwise import like

_LINEAR = {ops.neg, ops.real, ops.imag, ops.stop_gradient, ops.add, ops.sub, ops.or_}


def refuse(name: str, reason: str) -> NoReturn:
    problem = f"`{name}` is not supported for these sparse operands: {reason}."
    raise NotImplementedError(located(problem, "To make one dense, call sparse.todense on it."))


def _on_common_positions(arrays: Sequence[BCOO]) -> list[BCOO]:
    """Arrays of one shape, each with the entries of them all: its own, and zeros."""
    if all(x.indices is arrays[0].indices for x in arrays):
        return list(arrays)
    arrays = with_common_layout(*arrays)
    first, parts = arrays[0], [coordinates(x) for x in arrays]
    valid, *places = (
        jnp.concatenate(same, -1) for same in zip(*((valid, *own) for own, valid in parts))
    )
    blocks = [
        [y.data if i == j else jnp.zeros(y.data.shape, x.dtype) for j, y in enumerate(arrays)]
        for i, x in enumerate(arrays)
    ]
    layout = first.sparse_shape, first.indices.dtype
    return [assembled(jnp.concatenate(x, first.n_batch), places, valid, *layout) for x in blocks]


def _keeps_zeros(primitive: Primitive, operands: Sequence[Any], params: Any) -> bool:
    """Whether the result is sure to be zero where all the sparse operands are."""
    if not all(isinstance(x, BCOO) or is_on_host(x) and not x.ndim for x in operands):
        return False
    with suspended():
        zeros = [like(x.data, 0) if isinstance(x, BCOO) else x for x in operands]
        return not primitive(*zeros, **params)


def _scaled(primitive: Primitive, mat: BCOO, x: Any) -> BCOO:
    """A product or quotient at the stored positions. The other elements stay zero."""
    if primitive is ops.div and mat.dtype in dtypes.INTEGER:
        mat = without_duplicates(mat)
    if not x.ndim:
        return mat.with_data(primitive(mat.data, x))
    valid = coordinates(mat)[1]
    factors = values_at(mat, x)
    if primitive is ops.div:  # padding reads zeros
        factors += masked(jnp.ones_like(factors), ~valid)
    return mat.with_data(primitive(mat.data, factors))


def apply_pointwise(primitive: Primitive, *operands: Any, **params: Any) -> Any:
    """A pointwise primitive of BCOO and dense arrays. It never makes a dense array from nothing."""
    shape = broadcast_shapes(*(x.shape for x in operands))
    sparse = [x for x in operands if isinstance(x, BCOO)]
    dense = [x for x in operands if not isinstance(x, BCOO)]
    if primitive is ops.convert:
        mat = as_type(sparse[0], params["dtype"])
        return mat.with_data(primitive(mat.data, **params))
    is_product = primitive is ops.mul or primitive is ops.and_ and sparse[0].dtype == bool
    if is_product and not dense and sparse[0].indices is not sparse[1].indices:
        return bcoo_multiply_sparse(*sparse)
    if dense and (is_product or primitive is ops.div and operands[0] is sparse[0]):
        return _scaled(primitive, broadcast_sparse(sparse[0], shape), dense[0])
    linear = primitive in _LINEAR and (primitive is not ops.or_ or sparse[0].dtype == bool)
    if linear and dense and dense[0].shape == shape:
        return primitive(*(bcoo_todense(x) if isinstance(x, BCOO) else x for x in operands))
    if not _keeps_zeros(primitive, operands, params):
        refuse(primitive.name, "the result may be dense")
    sparse = _on_common_positions([broadcast_sparse(x, shape) for x in sparse])
    if not linear and not all(x.unique_indices for x in sparse):
        flagless = [BCOO((x.data, x.indices), shape=shape) for x in sparse]
        sparse = list(map(without_duplicates, flagless))
    values = (x.data for x in sparse)
    arguments = [next(values) if isinstance(x, BCOO) else x for x in operands]
    return sparse[0].with_data(primitive(*arguments, **params))

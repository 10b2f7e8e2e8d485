"""Rewriting `total + scatter_add(zeros, ...)` as `scatter_add(total, ...)`."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from functrace.core.array import Array
from functrace.core.dtypes import INEXACT
from functrace.core.primitive import Primitive
from functrace.core.rewriting import Production, is_same, literal_value, produced_by, producer_of
from functrace.core.types import Shape
from functrace.primitives import movement
from functrace.primitives.indexed import scatter
from functrace.primitives.matching import unbroadcast
from functrace.primitives.movement import broadcast_to, positions, reshaped
from functrace.primitives.pointwise import convert, converted

_LINKS = (scatter, movement.reshape, movement.transpose, movement.pad)


class _Term(NamedTuple):
    """A scatter-add into an array that is seen with this shape."""

    shape: Shape
    updates: Array
    indices: Sequence[Array]
    unique: bool

    def onto(self, total: Array) -> Array:
        base = reshaped(total, self.shape)
        same = self.updates.dtype == total.dtype
        updates = self.updates if same else converted(self.updates, total.dtype)
        summed = scatter(base, updates, *self.indices, combine="add", unique=self.unique)
        return reshaped(summed, total.shape)

    def can_transpose(self, shape: Shape) -> bool:
        is_sparse = 2 * self.updates.size <= math.prod(shape)
        return self.shape == shape and is_sparse and self.indices[0].itemsize >= 4

    def transposed(self, axes: Sequence[int]) -> "_Term":
        """With an index for every axis, the order of the axes is only that of the indices."""
        shape, rank = self.updates.shape, self.indices[0].ndim
        spread = lambda x: broadcast_to(reshaped(x, x.shape + (1,) * (len(shape) - rank)), shape)
        whole = [positions(shape, axis, self.indices[0].dtype) for axis in range(rank, len(shape))]
        every = [*map(spread, self.indices), *whole]
        unique = self.unique or self.indices[0].size == 1
        return _Term(
            tuple(self.shape[a] for a in axes), self.updates, [every[a] for a in axes], unique
        )


@dataclass(frozen=True)
class SparseSums:
    """The rewrite rule: adding a few updates to an array need not touch the rest of it."""

    may_skip: Callable[[Array], bool]  # whether it pays to leave this sparse array unbuilt
    # A padded array over this size counts as a scatter. Beside work as large, it is best fused.
    max_fused_pad: float = math.inf
    widens: bool = False  # whether a scatter may move past a conversion to a wider float

    def terms(self, x: Array) -> list[_Term] | None:
        """The scatters that make up `x`, if it is zero but for those."""
        chain: list[tuple[Primitive, Production]] = []
        terms: list[_Term] = []
        if self.widens and (made := produced_by(x, convert)):
            (inner,), _ = made
            x = inner if inner.dtype in INEXACT and inner.itemsize < x.itemsize else x
        while not terms and literal_value(unbroadcast(x)) != 0:
            primitive: Any = producer_of(x)
            made = produced_by(x, primitive) if primitive in _LINKS else None
            if not made or made.params.get("combine", "add") != "add" or not self.may_skip(x):
                return None
            (inner, *_), params = made
            if primitive is not movement.pad:
                chain.append((primitive, made))
            elif self.max_fused_pad < x.size < 2**31 and 0 < 64 * inner.size <= x.size:
                widths = enumerate(params["padding"])
                places = [positions(inner.shape, a) * (gap + 1) + at for a, (at, _, gap) in widths]
                terms.append(_Term(x.shape, inner, places, True))
            else:
                return None
            x = inner
        for primitive, ((x, *others), params) in reversed(chain):
            if primitive is scatter:
                terms.append(_Term(x.shape, others[0], others[1:], params["unique"]))
            elif primitive is movement.transpose:
                if not all(term.can_transpose(x.shape) for term in terms):
                    return None
                terms = [term.transposed(params["axes"]) for term in terms]
        return terms

    def __call__(self, x: Array, y: Array) -> Array | None:
        for total, sparse in ((x, y), (y, x)) if x.shape == y.shape and not is_same(x, y) else ():
            if terms := self.terms(sparse):
                return functools.reduce(lambda total, term: term.onto(total), terms, total)
        return None

    def drop_zeros(self, x: Array, y: Array) -> Array | None:
        """For cotangents alone, where the sign of a zero does not matter."""
        pairs = ((y, x), (x, y)) if x.shape == y.shape else ()
        return next((total for total, other in pairs if self.terms(other) == []), None)

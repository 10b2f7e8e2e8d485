"""The sparse array classes. Their operators and methods are attached in `_methods`."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import functrace.numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import DType
from functrace.core.errors import located
from functrace.core.types import Shape
from functrace.numpy._arguments import static_shape
from functrace.primitives.movement import broadcast_to
from functrace.tree_util import register_pytree_node_class

__all__ = ["BCOO", "BCSR", "JAXSparse", "SparseEfficiencyError", "SparseEfficiencyWarning"]


class SparseEfficiencyError(ValueError):
    """A change of layout was refused, as it would store many zeros."""


class SparseEfficiencyWarning(UserWarning):
    """A change of layout stores many zeros."""


class JAXSparse:
    """An array whose axes are batch axes, then sparse axes, then dense axes.

    Each batch element stores `nse` entries: a position along the sparse axes, and a dense block.
    Entries at one position add up, and an entry whose position is out of range is padding.

    Only the sparse lengths are static. The others are read from `data`, so `vmap` and `scan` add
    and remove batch axes as they do for any pytree.
    """

    __array_priority__ = 200  # NumPy's operators defer to ours
    __hash__: ClassVar[None] = None  # type: ignore[assignment]
    _fields: ClassVar[tuple[str, ...]]
    _index_rank: ClassVar[int]  # of `indices`, without batch axes
    data: Array
    indices: Array
    indices_sorted: bool
    unique_indices: bool
    nse: int
    sparse_shape: Shape

    def _store(
        self, arrays: Sequence[Array], shape: Shape, n_sparse: int, flags: tuple[bool, bool]
    ) -> None:
        data, indices = arrays[:2]
        n_batch = indices.ndim - self._index_rank
        fits = (
            n_batch >= 0
            and n_batch + n_sparse <= len(shape)
            and data.shape[n_batch:] == (indices.shape[n_batch], *shape[n_batch + n_sparse :])
            and all(a in (1, b) for x in arrays for a, b in zip(x.shape[:n_batch], shape))
        )
        if not fits or any(x.dtype not in dtypes.INTEGER for x in arrays[1:]):
            found = ", ".join(f"{name} {x.type}" for name, x in zip(self._fields, arrays))
            problem = f"A {type(self).__name__} array of shape {shape} cannot have {found}."
            raise ValueError(located(problem))
        for name, x in zip(self._fields, arrays):
            setattr(self, name, broadcast_to(x, (*shape[:n_batch], *x.shape[n_batch:])))
        self.nse, self.sparse_shape = indices.shape[n_batch], shape[n_batch : n_batch + n_sparse]
        self.indices_sorted, self.unique_indices = flags

    @property
    def n_batch(self) -> int:
        count = len(self.indices.shape) - self._index_rank
        if count < 0 or self.indices.shape[count] != self.nse:
            problem = "Only the batch axes of a sparse array can be mapped or scanned over."
            raise ValueError(located(problem, "Give it batch axes with n_batch=..."))
        return count

    @property
    def n_sparse(self) -> int:
        return len(self.sparse_shape)

    @property
    def n_dense(self) -> int:
        return len(self.dense_shape)

    @property
    def batch_shape(self) -> Shape:
        return self.data.shape[: self.n_batch]

    @property
    def dense_shape(self) -> Shape:
        return self.data.shape[self.n_batch + 1 :]

    @property
    def shape(self) -> Shape:
        return (*self.batch_shape, *self.sparse_shape, *self.dense_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(located("A scalar array has no len()."))
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        problem = "A sparse array is not converted to a dense one implicitly."
        raise TypeError(located(problem, "Call .todense(), or wrap the function in sparsify."))

    def __repr__(self) -> str:
        try:
            counts = {"n_batch": self.n_batch, "n_dense": self.n_dense}
            layout = "".join(f", {name}={count}" for name, count in counts.items() if count)
            return f"{type(self).__name__}({self.dtype}{list(self.shape)}, nse={self.nse}{layout})"
        except (AttributeError, ValueError):  # as a pytree, it may hold anything
            return f"{type(self).__name__}(<invalid>)"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Not by the class's module, which is JAX's while functrace stands in for it."""
        if type(self) not in (BCOO, BCSR):
            return super().__reduce_ex__(protocol)
        return _restore, (type(self).__name__, *self.tree_flatten())

    def with_data(self, data: Array) -> Self:
        """The same positions with other values."""
        arrays, static = self.tree_flatten()
        return self.tree_unflatten(static, (data, *arrays[1:]))

    def block_until_ready(self) -> Self:
        """Wait until the computation of this array has finished."""
        for x in self.tree_flatten()[0]:
            x.block_until_ready()
        return self

    def tree_flatten(self) -> tuple[tuple[Array, ...], Any]:
        static = self.sparse_shape, self.nse, self.indices_sorted, self.unique_indices
        return tuple(getattr(self, name) for name in self._fields), static

    @classmethod
    def tree_unflatten(cls, aux_data: Any, children: Sequence[Any]) -> Self:
        self = object.__new__(cls)
        self.sparse_shape, self.nse, self.indices_sorted, self.unique_indices = aux_data
        vars(self).update(zip(cls._fields, children, strict=True))
        return self

    if TYPE_CHECKING:  # `_methods` attaches these and the rest
        fromdense: ClassVar[Any]
        from_bcoo: ClassVar[Any]
        from_scipy_sparse: ClassVar[Any]

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, index: Any) -> Any: ...
        def __neg__(self) -> Any: ...
        def __add__(self, other: Any) -> Any: ...

        __pos__ = __abs__ = __neg__
        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __pow__ = __rpow__ = __matmul__ = __rmatmul__ = __lt__ = __le__ = __gt__ = __ge__ = __add__


@register_pytree_node_class
class BCOO(JAXSparse):
    """A sparse array in batched coordinate format, from `(data, indices)`.

    `data` has shape (*batch, nse, *dense), and `indices` has shape (*batch, nse, n_sparse).
    The two flags are promises, which let operations skip a sort.
    """

    _fields, _index_rank = ("data", "indices"), 2

    def __init__(
        self,
        args: tuple[Any, Any],
        *,
        shape: Sequence[int],
        indices_sorted: bool = False,
        unique_indices: bool = False,
    ) -> None:
        data, indices = map(jnp.asarray, args)
        n_sparse = indices.shape[-1] if indices.ndim else 0
        self._store(
            [data, indices], static_shape(shape), n_sparse, (indices_sorted, unique_indices)
        )


@register_pytree_node_class
class BCSR(JAXSparse):
    """A sparse array in batched compressed-row format, from `(data, indices, indptr)`.

    It has two sparse axes. Row i has the entries from `indptr[..., i]` up to `indptr[..., i + 1]`,
    and `indices`, of shape (*batch, nse), gives their columns.
    """

    _fields, _index_rank = ("data", "indices", "indptr"), 1
    indptr: Array

    def __init__(
        self,
        args: tuple[Any, Any, Any],
        *,
        shape: Sequence[int],
        indices_sorted: bool = False,
        unique_indices: bool = False,
    ) -> None:
        data, indices, indptr = map(jnp.asarray, args)
        self._store(
            [data, indices, indptr], static_shape(shape), 2, (indices_sorted, unique_indices)
        )
        if indptr.shape[self.n_batch :] != (self.sparse_shape[0] + 1,):
            problem = f"A BCSR array of shape {self.shape} cannot have indptr {indptr.type}."
            raise ValueError(located(problem, "It needs one more element than there are rows."))


def _restore(kind: str, arrays: Sequence[Array], static: Any) -> JAXSparse:
    return (BCOO if kind == "BCOO" else BCSR).tree_unflatten(static, arrays)

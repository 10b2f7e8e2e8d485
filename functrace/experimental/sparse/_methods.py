"""Attaches the operators and methods of the sparse array classes."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import functrace.numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import is_array_like
from functrace.core.errors import located
from functrace.experimental.sparse import _compressed, _conversion, _layouts
from functrace.experimental.sparse._arrays import BCOO, BCSR, JAXSparse
from functrace.experimental.sparse._entries import index_type
from functrace.experimental.sparse._products import bcoo_dot_general
from functrace.experimental.sparse._transform import sparsify


def _matmul(a: Any, b: Any) -> Any:
    if a.ndim and 0 < b.ndim <= 2:  # the usual case needs no tracing
        has_rows = isinstance(a, BCSR) or isinstance(b, BCSR)
        product = _compressed.bcsr_dot_general if has_rows else bcoo_dot_general
        return product(a, b, dimension_numbers=(([a.ndim - 1], [0]), ((), ())))
    return sparsify(jnp.matmul)(a, b)


def _binary(function: Callable[[Any, Any], Any], reflected: bool) -> Callable[[Any, Any], Any]:
    def apply(self: JAXSparse, other: Any) -> Any:
        if not isinstance(other, JAXSparse) and not is_array_like(other):
            return NotImplemented
        return function(other, self) if reflected else function(self, other)

    return apply


def _dense_method(name: str) -> Callable[..., Any]:
    def apply(self: JAXSparse, *args: Any, **kwargs: Any) -> Any:
        return sparsify(lambda x: getattr(x, name)(*args, **kwargs))(self)

    apply.__name__, apply.__doc__ = name, f"As `Array.{name}`, with a sparse result if it has axes."
    return apply


def _transpose(self: JAXSparse, axes: Sequence[int] | None = None) -> JAXSparse:
    """The array with its axes in this order, or reversed."""
    return sparsify(lambda x: jnp.transpose(x, axes))(self)


def _rows(self: Any) -> Iterator[JAXSparse]:
    return (self[i] for i in range(len(self)))


def _truth(self: JAXSparse) -> bool:
    if self.size != 1:
        raise ValueError(located(f"`if` or bool() needs one element, but got {self}."))
    return bool(self.todense())


def _todense(self: JAXSparse) -> Array:
    """The dense array that this stands for."""
    return _conversion.bcoo_todense(_compressed.to_bcoo(self))


def _sum_duplicates(self: JAXSparse, nse: int | None = None, remove_zeros: bool = True) -> Any:
    """The same array with one entry for each position, padded or cut to `nse` entries.

    Under jit `nse` must be given. With `remove_zeros`, stored zeros are dropped first.
    """
    mat = _compressed.to_bcoo(self)
    mat = _layouts.bcoo_sum_duplicates(_layouts.without_zeros(mat) if remove_zeros else mat, nse)
    return _compressed.from_bcoo(mat) if isinstance(self, BCSR) else mat


def _from_scipy_sparse(
    cls: Any, mat: Any, *, index_dtype: Any = None, n_dense: int = 0, n_batch: int = 0
) -> JAXSparse:
    """The entries of a SciPy sparse array or matrix."""
    if n_dense or n_batch:
        problem = "from_scipy_sparse makes every axis sparse."
        raise NotImplementedError(located(problem, "Call .update_layout(...) on its result."))
    least = dtypes.resolve(dtypes.int32 if index_dtype is None else index_dtype)
    dtype = index_type(max(*mat.shape, mat.nnz if issubclass(cls, BCSR) else 0), least)
    if issubclass(cls, BCSR):
        mat = mat.tocsr()
        positions = [jnp.asarray(mat.indices, dtype), jnp.asarray(mat.indptr, dtype)]
    else:
        mat = mat.tocoo()
        positions = [jnp.stack([jnp.asarray(x, dtype) for x in (mat.row, mat.col)[-mat.ndim :]], 1)]
    return cls((mat.data, *positions), shape=mat.shape)


_ARITHMETIC = {
    name: sparsify(getattr(operator, name)) for name in ("add", "sub", "mul", "truediv", "pow")
}
_ARITHMETIC["matmul"] = _matmul
for _name, _function in _ARITHMETIC.items():
    setattr(JAXSparse, f"__{_name}__", _binary(_function, reflected=False))
    setattr(JAXSparse, f"__r{_name}__", _binary(_function, reflected=True))
for _name in "eq", "ne", "lt", "le", "gt", "ge":
    setattr(JAXSparse, f"__{_name}__", _binary(sparsify(getattr(operator, _name)), reflected=False))
for _name in "__neg__", "__pos__", "__abs__", "__getitem__", "astype", "reshape", "sum":
    setattr(JAXSparse, _name, _dense_method(_name))

_METHODS: dict[type, dict[str, Any]] = {
    JAXSparse: {
        "__bool__": _truth,
        "__iter__": _rows,
        "T": property(_transpose),
        "transpose": _transpose,
        "todense": _todense,
        "sum_duplicates": _sum_duplicates,
        "from_scipy_sparse": classmethod(_from_scipy_sparse),
    },
    BCOO: {
        "fromdense": staticmethod(_conversion.bcoo_fromdense),
        "sort_indices": _layouts.bcoo_sort_indices,
        "update_layout": _layouts.bcoo_update_layout,
    },
    BCSR: {
        "fromdense": staticmethod(_compressed.bcsr_fromdense),
        "from_bcoo": staticmethod(_compressed.from_bcoo),
        "to_bcoo": _compressed.to_bcoo,
    },
}
for _class, _methods in _METHODS.items():
    for _name, _method in _methods.items():
        setattr(_class, _name, _method)

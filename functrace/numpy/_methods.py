"""Attaches NumPy's methods and properties to `Array`."""

from collections.abc import Callable, Iterator
from typing import Any

import functrace.numpy
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.constraints import constrain_tree, taking_out_sharding
from functrace.core.errors import located
from functrace.core.primitive import state
from functrace.core.replay import replayed
from functrace.numpy import (
    _conversion,
    _elementwise,
    _floats,
    _indexing,
    _joining,
    _matmul,
    _shapes,
)
from functrace.numpy._arguments import named
from functrace.numpy._updates import At
from functrace.primitives.operators import attach_operator

# Each of these methods is the function of the same name, with the array as first argument.
_FORWARDED = (
    "all", "any", "argmax", "argmin", "argpartition", "argsort", "choose", "clip", "conj",
    "conjugate", "copy", "cumprod", "cumsum", "diagonal", "dot", "max", "mean", "min", "nonzero",
    "prod", "ptp", "ravel", "repeat", "round", "searchsorted", "sort", "squeeze", "std", "sum",
    "swapaxes", "take", "trace", "var",
)  # fmt: skip


def _flatten(self: Array, order: str = "C") -> Array:
    """The elements along one axis, in row-major order, or column-major if `order` is "F".

    Unlike `ravel`, it never returns this same object, which a donation would delete.

    >>> jnp.array([[1, 2], [3, 4]]).flatten()
    Array([1, 2, 3, 4], dtype=int32)
    """
    flat = _shapes.ravel(self, order)
    return flat.__copy__() if flat is self else flat


def _forward(name: str) -> Callable[..., Any]:
    def method(self: Array, *args: Any, **kwargs: Any) -> Any:
        return getattr(functrace.numpy, name)(self, *args, **kwargs)

    return named(method, name, "")


def describe_methods(functions: dict[str, Any]) -> None:
    """Give `help` the signature and docstring of each method's function, once those exist."""
    for name in _FORWARDED:
        method = getattr(Array, name)
        method.__wrapped__, method.__doc__ = functions[name], functions[name].__doc__


def _astype(self: Array, dtype: Any, copy: bool = False, device: Any = None) -> Array:
    """The array converted to `dtype`.

    Floats round towards zero, and saturate, on the way to integers. See `functrace.numpy.astype`.

    >>> jnp.array([1.75, -1.75]).astype(int)
    Array([ 1, -1], dtype=int32)
    """
    return _conversion.astype(self, dtype, copy=copy, device=device)


def _reshape(self: Array, *shape: Any, order: str = "C", out_sharding: Any = None) -> Array:
    """The same elements in a new shape, given as a tuple or as separate lengths.

    One length may be -1, to be inferred. `order` is as in `functrace.numpy.reshape`.

    >>> jnp.arange(6).reshape(-1, 2).shape
    (3, 2)
    """
    x = _shapes.reshape(self, shape[0] if len(shape) == 1 else shape, order)
    return x if out_sharding is None else constrain_tree(x, out_sharding, "out_sharding")


def _transpose(self: Array, *axes: Any) -> Array:
    """The array with its axes reversed, or in the order given.

    >>> jnp.zeros((2, 3, 4)).transpose(1, 0, 2).shape
    (3, 2, 4)
    """
    return _shapes.transpose(self, axes[0] if len(axes) == 1 else axes or None)


def _compress(
    self: Array,
    condition: Any,
    axis: int | None = None,
    *,
    size: int | None = None,
    fill_value: Any = 0,
    out: None = None,
) -> Array:
    """The slices along `axis` at which `condition` holds. See `functrace.numpy.compress`."""
    return functrace.numpy.compress(
        condition, self, axis, size=size, fill_value=fill_value, out=out
    )


def _byteswap(self: Array) -> Array:
    """The array with the bytes of each element, or of each part of a complex one, reversed."""
    width = dtypes.to_real(self.dtype).itemsize
    raw = self.ravel().view(dtypes.uint8).reshape(self.nbytes // width, width)
    return raw[:, ::-1].ravel().view(self.dtype).reshape(self.shape)


def _iterate(self: Array) -> Iterator[Array]:
    if not self.ndim:
        raise TypeError(located("A scalar array cannot be iterated over."))
    if state.trace:  # the gradient of one split is one concatenation
        return iter(_joining.unstack(self))
    return map(self.__getitem__, range(self.shape[0]))


def _round(self: Array, ndigits: int | None = None) -> Array:
    rounded = _floats.round(self, ndigits or 0)
    return _conversion.astype(rounded, int) if ndigits is None else rounded


_ATTRIBUTES = {
    **{name: _forward(name) for name in _FORWARDED},
    "astype": _astype,
    "byteswap": _byteswap,
    "flatten": taking_out_sharding(_flatten),
    "reshape": _reshape,
    "transpose": _transpose,
    "view": _conversion.view,
    "aval": property(lambda self: self.type),
    "T": property(_shapes.transpose),
    "mT": property(_shapes.matrix_transpose),
    "real": property(_elementwise.real),
    "imag": property(_elementwise.imag),
    "at": property(At),
    "compress": _compress,
    "__contains__": lambda self, value: bool((self == value).any()),
    "__getitem__": _indexing.getitem,
    "__iter__": _iterate,
    "__round__": _round,
}
for _name, _attribute in _ATTRIBUTES.items():
    setattr(Array, _name, _attribute)
attach_operator("matmul", replayed(_matmul.matmul))

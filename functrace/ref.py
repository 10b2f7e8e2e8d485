"""Mutable arrays, which functions may read and write under `jit`, `grad`, loops and branches.

>>> counts = ft.new_ref(jnp.zeros(3, int))
>>> @ft.jit
... def count(i):
...     counts[i] += 1
>>> count(2), count(2), counts[...].tolist()
(None, None, [0, 0, 2])
"""

from typing import Any

from functrace.core import dtypes, refs
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, dtype_and_weakness
from functrace.core.errors import located
from functrace.core.primitive import state
from functrace.core.refs import AbstractRef, Ref
from functrace.numpy import asarray, zeros
from functrace.primitives.operators import cast

__all__ = [
    "AbstractRef", "Ref", "addupdate", "empty_ref", "free_ref", "freeze", "get", "new_ref", "set",
    "swap",
]  # fmt: skip


def new_ref(init_val: ArrayLike) -> Ref:
    """A mutable array, which starts with these values and keeps their shape and element type."""
    if isinstance(init_val, Ref):
        raise TypeError(located("A Ref cannot hold a Ref.", "Copy it with new_ref(ref[...])."))
    x = asarray(init_val)
    ref = Ref(x := cast(x, x.dtype), state.trace)
    refs.write(ref, x)
    return ref


def empty_ref(ty: Any) -> Ref:
    """A new ref with the `shape` and `dtype` of `ty`. It holds zeros."""
    return new_ref(zeros(ty.shape, ty.dtype))


def freeze(ref: Ref) -> Array:
    """The contents of `ref`, which cannot be used afterwards."""
    return refs.invalidate(ref)


def free_ref(ref: Ref) -> None:
    """Give up the contents of `ref`, which cannot be used afterwards."""
    refs.invalidate(ref)


def get(ref: Ref, idx: Any = None) -> Array:
    """`ref[idx]`, or all of it. Later writes do not change the result."""
    return _get(ref, ... if idx is None else idx)


def set(ref: Ref, idx: Any, value: ArrayLike) -> None:
    """`ref[idx] = value`. With None, all of it is set."""
    _set(ref, ... if idx is None else idx, value)


def swap(ref: Ref, idx: Any, value: ArrayLike) -> Array:
    """`set`, which returns what was there before."""
    before = get(ref, idx)
    set(ref, idx, value)
    return before


def addupdate(ref: Ref, idx: Any, x: ArrayLike) -> None:
    """Add `x` to `ref[idx]`. Unlike with `+=`, an index that repeats adds each time."""
    _update(ref, ... if idx is None else idx, x, "add")


def _get(ref: Ref, index: Any) -> Array:
    return refs.read(ref)[index]


def _set(ref: Ref, index: Any, value: ArrayLike) -> None:
    _update(ref, index, value, "set")


def _update(ref: Ref, index: Any, value: ArrayLike, how: str) -> None:
    dtype, weak = dtype_and_weakness(value)
    if (dtypes.promote((dtype, weak), (ref.dtype, False))[0] if weak else dtype) != ref.dtype:
        problem = f"A Ref of {ref.dtype} cannot take values of {dtype}."
        raise ValueError(located(problem, "Convert them with .astype(...)."))
    refs.write(ref, getattr(refs.read(ref).at[index], how)(value))


Ref.__getitem__, Ref.__setitem__ = _get, _set
Ref.addupdate = lambda self, x, idx=(): addupdate(self, idx, x)

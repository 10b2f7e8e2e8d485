"""Arrays that are filled with one value, or with evenly spaced ones."""

import cmath
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array, ConcreteArray, Constant
from functrace.core.conversion import as_array, dtype_and_weakness, from_numpy, is_python_scalar
from functrace.core.dimensions import Dimension, range_length
from functrace.core.errors import located
from functrace.core.float0 import is_float0
from functrace.core.meshes import NO_MESH, mesh_context
from functrace.core.partition_spec import PartitionSpec
from functrace.core.shardings import NamedSharding
from functrace.numpy._arguments import (
    normalize_axis,
    placed,
    require_choice,
    static_int,
    static_shape,
    static_values,
)
from functrace.numpy._conversion import asarray
from functrace.numpy._dtypes import result_type
from functrace.numpy._floats import isfinite
from functrace.primitives import elementary, movement
from functrace.primitives import pointwise as ops
from functrace.primitives.movement import broadcast_to, move_axis, positions, reshaped
from functrace.primitives.operators import cast, power, promote
from functrace.primitives.replicas import varying_like
from functrace.transforms.batching.api import vmap
from functrace.transforms.sharding.explicit_axes import typeof

__all__ = [
    "arange", "empty", "empty_like", "fromfunction", "full", "full_like", "geomspace", "indices",
    "linspace", "logspace", "meshgrid", "ones", "ones_like", "zeros", "zeros_like",
]  # fmt: skip


def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Array:
    """An array of this shape, filled with a value or with copies of an array.

    `fill_value` is broadcast to `shape`, and gives the type unless `dtype` does. It may be traced,
    but `shape` must be known while tracing.

    >>> jnp.full((2, 2), jnp.array([7, 8])).tolist()
    [[7, 8], [7, 8]]
    """
    if is_python_scalar(fill_value):
        value = as_array(fill_value) if dtype is None else cast(fill_value, dtypes.resolve(dtype))
    else:
        value = asarray(fill_value, dtype)
    return placed(broadcast_to(value, static_shape(shape)), device)


def zeros(shape: Any, dtype: Any = None, *, device: Any = None) -> Array:
    """An array of zeros.

    `shape` is a length or a tuple of lengths, known while tracing. The default `dtype` is float32,
    where NumPy's is float64.

    >>> jnp.zeros(3)
    Array([0., 0., 0.], dtype=float32)
    """
    if dtype is dtypes.float0:  # the derivative of an integer, which only NumPy's arrays can be
        return np.zeros(static_shape(shape), dtype)  # type: ignore[return-value]
    return full(shape, 0, float if dtype is None else dtype, device=device)


def ones(shape: Any, dtype: Any = None, *, device: Any = None) -> Array:
    """An array of ones.

    `shape` is a length or a tuple of lengths, known while tracing. The default `dtype` is float32,
    where NumPy's is float64.

    >>> jnp.ones(3, dtype=int)
    Array([1, 1, 1], dtype=int32)
    """
    return full(shape, 1, float if dtype is None else dtype, device=device)


def empty(shape: Any, dtype: Any = None, *, device: Any = None) -> Array:
    """An array of zeros: memory is never left uninitialized."""
    return zeros(shape, dtype, device=device)


def full_like(
    a: Any, fill_value: Any, dtype: Any = None, shape: Any = None, *, device: Any = None
) -> Array:
    """An array filled with a value, with the shape, type and device of `a` unless overridden."""
    if not (hasattr(a, "shape") and hasattr(a, "dtype")):
        a = as_array(a, "`a`")
    if dtype is None:
        element_type = result_type(a, return_weak_type_flag=True)
    else:
        element_type = dtypes.resolve(dtype), False
    if device is None and isinstance(a, ConcreteArray) and type(a) is not Constant:
        device = a.device if shape is None or type(a) is ConcreteArray else None
    elif device is None and shape is None and mesh_context() is not NO_MESH:
        device = own if any((own := typeof(a).sharding).spec) else None
    value, shape = (
        cast(fill_value, *element_type),
        a.shape if shape is None else static_shape(shape),
    )
    if isinstance(device, (NamedSharding, PartitionSpec)):
        return varying_like(placed(broadcast_to(value, shape), device), a)
    return varying_like(broadcast_to(placed(value, device), shape), a)


def zeros_like(a: Any, dtype: Any = None, shape: Any = None, *, device: Any = None) -> Array:
    """Zeros, with the shape and type of `a` unless overridden.

    >>> jnp.zeros_like(jnp.array([4, 5]))
    Array([0, 0], dtype=int32)
    """
    if dtype is dtypes.float0 or dtype is None and is_float0(a):
        return zeros(np.shape(a) if shape is None else shape, dtypes.float0)
    return full_like(a, 0, dtype, shape, device=device)


def ones_like(a: Any, dtype: Any = None, shape: Any = None, *, device: Any = None) -> Array:
    """Ones, with the shape and type of `a` unless overridden.

    >>> jnp.ones_like(jnp.array([4, 5]), shape=3)
    Array([1, 1, 1], dtype=int32)
    """
    return full_like(a, 1, dtype, shape, device=device)


def empty_like(
    prototype: Any, dtype: Any = None, shape: Any = None, *, device: Any = None
) -> Array:
    """The same as `zeros_like`: memory is never left uninitialized."""
    return full_like(prototype, 0, dtype, shape, device=device)


def arange(
    start: Any, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None
) -> Array:
    """The values from `start` up to, but without, `stop`. One argument alone is `stop`.

    `step` defaults to 1. The three fix the length, so they cannot be traced; for a traced start,
    write `start + arange(n)`. The type is that of the arguments unless `dtype` is given. With a
    fractional step, rounding decides whether a last value near `stop` is included; `linspace` takes
    the count instead.

    >>> jnp.arange(10, 0, -3)
    Array([10,  7,  4,  1], dtype=int32)
    """
    given = [bound for bound in (start, stop, step) if bound is not None]
    dtype = result_type(*given) if dtype is None else dtypes.resolve(dtype)
    start, stop = (0, start) if stop is None else (start, stop)
    named = {"start": start, "stop": stop, "step": 1 if step is None else step}
    if any(type(bound) is Dimension for bound in given):
        start, stop, step = (static_int(value, name) for name, value in named.items())
        values = movement.iota(size=range_length(start, stop, step), dtype=dtypes.int32)
        return cast(values * step + start, dtype)
    first, last, stride = (static_values(value, name).item() for name, value in named.items())
    if any(isinstance(bound, complex) for bound in (first, last, stride)):
        problem = "Complex numbers have no order, so arange needs real bounds and a real step."
        raise ValueError(located(problem, "Use linspace."))
    if not stride:
        raise ValueError(located("The `step` of arange must not be zero."))
    if not all(bound.real % 1 == 0 and abs(bound) < 2**62 for bound in (first, last, stride)) or (
        dtype in dtypes.COMPLEX
    ):
        # Arrays count the steps at their own precision: float32(0.3) is 3 of float32(0.1).
        own: list[Any] = [
            x if is_python_scalar(x) else static_values(x, name)[()] for name, x in named.items()
        ]
        if dtype in dtypes.INTEGER:  # NumPy truncates the first two values, and steps by their gap
            return placed(from_numpy(np.arange(*own, dtype=dtype), dtype), device)
        # Each value is rounded once, so errors do not build up along the range.
        exact = first + stride * np.arange(len(np.arange(*own)), dtype=float)
        return placed(from_numpy(exact, dtype), device)
    count = len(range(int(first), int(last), int(stride)))
    if (first, stride) == (0, 1) and dtype in dtypes.INTEGER:
        return placed(movement.iota(size=count, dtype=dtype), device)
    fits = max(map(abs, (first, last, stride))) < 2**30
    values = movement.iota(size=count, dtype=dtypes.int32 if fits else dtypes.int64)
    values = values if stride == 1 else values * int(stride)
    return placed(cast(values + int(first) if first else values, dtype), device)


def _spaced(start: Any, stop: Any, num: int, endpoint: bool, dtype: Any) -> tuple[Array, Array]:
    """Evenly spaced values of an inexact type along a new first axis, and their step."""
    num = static_int(num, "num")
    if num < 0:
        raise ValueError(located(f"`num` must not be negative, but is {num}."))
    intervals = num - bool(endpoint)
    if type(num) is int and all(
        is_python_scalar(x) or isinstance(x, np.generic) for x in (start, stop)
    ):
        first, last = (np.asarray(x).item() for x in (start, stop))
        if cmath.isfinite(last - first):
            values, step = np.linspace(first, last, num, endpoint, retstep=True)  # type: ignore[call-overload]
            return from_numpy(values, dtype), cast(step, dtype)
    start, stop = cast(start, dtype), cast(stop, dtype)
    step = (stop - start) / intervals if intervals > 0 else stop - start
    count = cast(positions((num, *[1] * step.ndim), 0), dtypes.to_real(dtype))
    fraction = count / max(intervals, 1)
    blended = start * (1 - fraction) + stop * fraction
    if intervals < 1:
        return blended, cast(math.nan, dtype)
    # Counting steps keeps whole values exact. The blend ends on `stop`, and cannot overflow.
    values = ops.select(isfinite(step) & (count < intervals), start + count * step, blended)
    return values, ops.select(isfinite(step), step, stop / intervals - start / intervals)


def _spacing_types(start: Any, stop: Any, dtype: Any) -> tuple[Any, Any]:
    """The type of the result, and the one in which to compute it."""
    natural = dtypes.to_inexact(dtypes.promote(*map(dtype_and_weakness, (start, stop)))[0])
    result = natural if dtype is None else dtypes.resolve(dtype)
    if result not in dtypes.INEXACT:
        return result, dtypes.float64
    return result, result_type(result, natural, dtypes.float32)


@overload
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: Literal[False] = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Array: ...
@overload
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any: ...
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    """`num` evenly spaced values from `start` to `stop`; with `retstep`, their spacing too.

    `endpoint=False` stops one step short of `stop`. The bounds may be arrays, and the values then
    run along a new `axis` of the result. The bounds may be traced, but `num` may not. An integer
    `dtype` rounds down.

    >>> jnp.linspace(0, 1, 5)
    Array([0.  , 0.25, 0.5 , 0.75, 1.  ], dtype=float32)
    """
    dtype, working = _spacing_types(start, stop, dtype)
    values, step = _spaced(start, stop, num, endpoint, working)
    values = ops.floor(values) if dtype in dtypes.INTEGER else values
    step = cast(step, dtype if dtype in dtypes.INEXACT else dtypes.default_float())
    values = move_axis(cast(values, dtype), 0, normalize_axis(axis, values.ndim))
    return (placed(values, device), placed(step, device)) if retstep else placed(values, device)


def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Array:
    """`base` raised to `num` evenly spaced powers from `start` to `stop`.

    Without `endpoint`, `stop` is left out. If the ends are arrays, the values go along `axis`.
    """
    dtype, working = _spacing_types(start, stop, dtype)
    if np.ndim(base):  # it broadcasts against the bounds, and never along the new axis
        shape = np.broadcast_shapes(*map(np.shape, (start, stop, base)))
        start = broadcast_to(cast(start, working), shape)
    values = cast(power(base, linspace(start, stop, num, endpoint, dtype=working)), dtype)
    return move_axis(values, 0, normalize_axis(axis, values.ndim))


def geomspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Array:
    """`num` values from `start` to `stop`, each a constant multiple of the one before.

    Without `endpoint`, `stop` is left out. If the ends are arrays, the values go along `axis`.
    """
    dtype, working = _spacing_types(start, stop, dtype)
    wide = result_type(working, dtypes.float64)  # exp magnifies the rounding of the exponent
    start, stop = promote(cast(start, wide), cast(stop, wide))
    # The ratio of the bounds may be out of range, where that of their roots is not.
    roots = elementary.sqrt(abs(start)), elementary.sqrt(abs(stop))
    turn = elementary.log((stop / abs(stop)) / (start / abs(start)))
    exponents, _ = _spaced(0.0, elementary.log(roots[1] / roots[0]) + turn / 2, num, endpoint, wide)
    values = start * elementary.exp(exponents) * elementary.exp(exponents)
    if dtype in dtypes.INTEGER:  # 99.99999999999997 stands for 100
        whole = ops.round_(values)
        values = ops.select(abs(values - whole) < 1e-14 * abs(whole), whole, values)
    if endpoint and num > 1:
        values = ops.select(positions(values.shape, 0) == num - 1, stop, values)
    return move_axis(cast(values, dtype), 0, normalize_axis(axis, values.ndim))


def meshgrid(
    *xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> list[Array]:
    """The coordinates of every point of a grid. With "xy" the first two axes are exchanged.

    Each of `xi` is a vector of positions along one axis, and gives one array of the result. For
    lengths m and n the arrays have shape (n, m), or (m, n) with `indexing="ij"`. `sparse` leaves
    each with length 1 along the other axes, ready to broadcast. `copy` has no effect.

    >>> x, y = jnp.meshgrid(jnp.arange(3), jnp.arange(2))
    >>> x.tolist(), y.tolist()
    ([[0, 1, 2], [0, 1, 2]], [[0, 0, 0], [1, 1, 1]])
    """
    require_choice(indexing, "indexing", "xy", "ij")
    lines = [as_array(x, "Each coordinate vector") for x in xi]
    if any(line.ndim != 1 for line in lines):
        raise ValueError(located(f"meshgrid needs vectors, not {[x.type for x in lines]}."))
    axes = list(range(len(lines)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    grids = [
        reshaped(line, movement.replaced([1] * len(lines), axis, line.size))
        for line, axis in zip(lines, axes)
    ]
    return grids if sparse else [broadcast_to(x, [lines[i].size for i in axes]) for x in grids]


def indices(dimensions: Sequence[int], dtype: Any = None, sparse: bool = False) -> Any:
    """The index of every element of a shape: `indices(shape)[k]` counts along axis k.

    With `sparse` the result is a tuple of arrays that broadcast to the shape `dimensions`.
    """
    dtype = int if dtype is None else dtype
    lines = [arange(length, dtype=dtype) for length in static_shape(dimensions)]
    grids = meshgrid(*lines, sparse=sparse, indexing="ij")
    if sparse:
        return tuple(grids)
    return movement.stacked(grids) if grids else zeros(0, dtype)


def fromfunction(
    function: Callable[..., Any], shape: Any, *, dtype: Any = float, **kwargs: Any
) -> Any:
    """The array whose element (i, j, ...) is `function(i, j, ..., **kwargs)`, a scalar call."""
    shape = static_shape(shape)
    mapped = lambda *index: function(*index, **kwargs)
    for axis in reversed(range(len(shape))):
        mapped = vmap(mapped, tuple(0 if i == axis else None for i in range(len(shape))))
    return mapped(*(arange(length, dtype=dtype) for length in shape))

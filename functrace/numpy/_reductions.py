"""Sums, products, extremes, moments and running totals."""

import math
from typing import Any, Protocol

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.dtypes import BOOL, COMPLEX, INEXACT, DType
from functrace.core.errors import ShapeError, located
from functrace.numpy._arguments import (
    Axis,
    Named,
    named,
    normalize_axes,
    normalize_axis,
    refuse_out,
)
from functrace.numpy._elementwise import maximum, minimum
from functrace.numpy._shapes import ravel, with_rank
from functrace.primitives import movement
from functrace.primitives import pointwise as ops
from functrace.primitives.moments import divided_sum, euclidean_norm, mean_square
from functrace.primitives.movement import Axes, broadcast_to, reshaped, with_unit_axes
from functrace.primitives.operators import cast
from functrace.primitives.pointwise import converted, like, select
from functrace.primitives.reductions import arg_reduce, identity
from functrace.primitives.scaled_products import cumulative_in_range, reduced_in_range

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "count_nonzero", "cumprod", "cumsum",
    "cumulative_prod", "cumulative_sum", "max", "mean", "min", "prod", "ptp", "std", "sum", "var",
]  # fmt: skip

_ON_BOOLEANS = {"add": "or", "mul": "and"}


def as_mask(where: Any) -> Array:
    mask = as_array(where, "`where`")
    if mask.dtype not in BOOL:
        raise ValueError(located(f"`where` must be boolean, not {mask.dtype}."))
    return mask


def reduce_with(
    op: str, x: Array, axis: Axis, keepdims: Any = False, initial: Any = None, where: Any = None
) -> Array:
    """A reduction by the primitive named `op`, in the type of `x`, with NumPy's options."""
    axes = normalize_axes(axis, x.ndim)
    op = _ON_BOOLEANS.get(op, op) if x.dtype in BOOL else op
    if where is not None:
        x = select(as_mask(where), x, like(x, identity(op, x.dtype)))
    start = None if initial is None else cast(initial, x.dtype)
    if start is not None and start.ndim:
        raise ValueError(located(f"`initial` must be a scalar, not {start.type}."))
    result = converted(reduced_in_range(x, op, axes, start), x.dtype)
    return with_unit_axes(result, axes) if keepdims else result


def _total_type(x: Array, dtype: Any, promote_integers: bool) -> DType:
    if dtype is not None:
        return dtypes.resolve(dtype)
    default = dtypes.default_int()
    narrow = x.dtype.kind in "iu" and x.itemsize < default.itemsize
    if x.dtype in BOOL or (narrow or x.dtype in dtypes.NARROW_INTEGERS) and promote_integers:
        return dtypes.unsigned_like(default) if x.dtype.name[0] == "u" else default
    return x.dtype


class _Total(Named, Protocol):
    def __call__(
        self,
        a: Any,
        axis: Axis = None,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = None,
        promote_integers: bool = True,
    ) -> Array: ...


def _total(name: str, op: str, doc: str) -> _Total:
    def total(
        a: Any,
        axis: Axis = None,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = None,
        promote_integers: bool = True,
    ) -> Array:
        refuse_out(out, name)
        dtype = _total_type(as_array(a, "`a`"), dtype, promote_integers)
        result = reduce_with(op, cast(a, dtypes.widened(dtype)), axis, keepdims, initial, where)
        return converted(result, dtype)

    return named(total, name, doc)


sum = _total(
    "sum",
    "add",
    """The sum over `axis`, of the elements at which `where` holds.

    `axis` is one axis, a tuple, or None for all; `keepdims` leaves those axes with length 1.
    `initial` is a scalar to start from, and `dtype` the type of the result. By default booleans are
    counted, and 8- and 16-bit integers widen to 32 bits (in NumPy, to 64) unless `promote_integers`
    is False. 16-bit floats are added in float32. `out` must be None.

    >>> x = jnp.array([[1, 2], [3, 4]])
    >>> jnp.sum(x, axis=0)
    Array([4, 6], dtype=int32)
    >>> x.sum(where=x > 2)
    Array(7, dtype=int32)
    """,
)
prod = _total(
    "prod",
    "mul",
    """The product over `axis`, of the elements at which `where` holds.

    The arguments are those of `sum`. An empty product is 1.

    >>> jnp.prod(jnp.array([[1, 2], [3, 4]]), axis=1)
    Array([ 2, 12], dtype=int32)
    """,
)


def _complex_extreme(op: str, x: Array, axis: Axis, keepdims: bool, where: Any) -> Array:
    """Complex numbers are ordered by real part, then by imaginary part."""
    real = reduce_with(op, ops.real(x), axis, True, where=where)
    tied = ops.real(x) == real if where is None else (ops.real(x) == real) & where
    imag = reduce_with(op, ops.imag(x), axis, keepdims, where=tied)
    return ops.complex_(reshaped(real, imag.shape), imag)


class _Extreme(Named, Protocol):
    def __call__(
        self,
        a: Any,
        axis: Axis = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = None,
    ) -> Array: ...


def _extreme(op: str, doc: str) -> _Extreme:
    def extreme(
        a: Any,
        axis: Axis = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = None,
    ) -> Array:
        refuse_out(out, op)
        x = as_array(a, "`a`")
        if initial is None and where is not None:
            raise ValueError(located(f"{op} has no identity, so `where` needs `initial`."))
        if initial is None and not x.size and not _count(x, normalize_axes(axis, x.ndim), None):
            problem = f"The {op} over a zero-size axis of a {x.type} array has no answer."
            raise ShapeError(located(problem, "Give an `initial` value."))
        if x.dtype not in COMPLEX:
            return reduce_with(op, x, axis, keepdims, initial, where)
        result = _complex_extreme(op, x, axis, keepdims, where)
        return result if initial is None else (maximum if op == "max" else minimum)(result, initial)

    return named(extreme, op, doc)


max = amax = _extreme(
    "max",
    """The greatest element over `axis`. Ties share the gradient.

    `axis` is one axis, a tuple, or None for all; `keepdims` leaves those axes with length 1.
    `initial` competes as one more element, and is needed with a `where` mask or an empty axis. A
    NaN wins; `nanmax` skips it. To compare two arrays, use `maximum`.

    >>> jnp.max(jnp.array([[1, 5], [3, 4]]), axis=1)
    Array([5, 4], dtype=int32)
    """,
)
min = amin = _extreme(
    "min",
    """The least element over `axis`. Ties share the gradient.

    `axis` is one axis, a tuple, or None for all; `keepdims` leaves those axes with length 1.
    `initial` competes as one more element, and is needed with a `where` mask or an empty axis. A
    NaN wins; `nanmin` skips it. To compare two arrays, use `minimum`.

    >>> jnp.min(jnp.array([[1, 5], [3, 4]]), axis=1)
    Array([1, 3], dtype=int32)
    """,
)


def ptp(a: Any, axis: Axis = None, out: None = None, keepdims: bool = False) -> Array:
    """The greatest element over `axis`, less the least."""
    return max(a, axis, out, keepdims) - min(a, axis, out, keepdims)


def all(
    a: Any, axis: Axis = None, out: None = None, keepdims: bool = False, *, where: Any = None
) -> Array:
    """Whether every element over `axis` is true.

    Any nonzero number is true, and so is the result for no elements. `axis`, `keepdims` and the
    mask `where` are as in `sum`.

    >>> jnp.all(jnp.array([[1, 0], [2, 3]]), axis=1)
    Array([False,  True], dtype=bool)
    """
    refuse_out(out, "all")
    return reduce_with("and", cast(a, dtypes.bool_), axis, keepdims, where=where)


def any(
    a: Any, axis: Axis = None, out: None = None, keepdims: bool = False, *, where: Any = None
) -> Array:
    """Whether some element over `axis` is true.

    Any nonzero number is true, and the result for no elements is false. `axis`, `keepdims` and the
    mask `where` are as in `sum`.

    >>> jnp.any(jnp.array([[0, 0], [0, 3]]), axis=1)
    Array([False,  True], dtype=bool)
    """
    refuse_out(out, "any")
    return reduce_with("or", cast(a, dtypes.bool_), axis, keepdims, where=where)


def count_nonzero(a: Any, axis: Axis = None, keepdims: bool = False) -> Array:
    """The number of elements over `axis` that are not zero.

    >>> jnp.count_nonzero(jnp.array([[0, 5], [6, 7]]), axis=1)
    Array([1, 2], dtype=int32)
    """
    return sum(cast(a, dtypes.bool_), axis, keepdims=keepdims)


def _count(x: Array, axes: Axes, where: Any) -> Any:
    """How many elements each result covers."""
    if where is None:
        return math.prod(x.shape[axis] for axis in axes)
    count = sum(broadcast_to(as_mask(where), x.shape), axes)
    return converted(count, dtypes.to_real(x.dtype))


def mean(
    a: Any,
    axis: Axis = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Any = None,
) -> Array:
    """The average over `axis`, of the elements at which `where` holds.

    `axis` is one axis, a tuple, or None for all; `keepdims` leaves those axes with length 1.
    Integers and booleans give a floating result unless `dtype` says otherwise. 16-bit floats are
    added in float32. The mean of no elements is NaN.

    >>> jnp.mean(jnp.array([[1, 2], [3, 4]]), axis=0)
    Array([2., 3.], dtype=float32)
    """
    refuse_out(out, "mean")
    own = dtypes.to_inexact(as_array(a, "`a`").dtype)
    dtype = own if dtype is None else dtypes.resolve(dtype)
    x = cast(a, dtypes.widened(dtype) if dtype in INEXACT else dtypes.float64)
    axes = normalize_axes(axis, x.ndim)
    terms = x if where is None else select(as_mask(where), x, like(x, 0))
    result = converted(divided_sum(terms, axes, _count(terms, axes, where)), dtype)
    return with_unit_axes(result, axes) if keepdims else result


class _Spread(Named, Protocol):
    def __call__(
        self,
        a: Any,
        axis: Axis = None,
        dtype: Any = None,
        out: None = None,
        ddof: Any = 0,
        keepdims: bool = False,
        *,
        where: Any = None,
        mean: Any = None,
        correction: Any = None,
    ) -> Array: ...


def _spread(name: str, doc: str) -> _Spread:
    average = mean

    def spread(
        a: Any,
        axis: Axis = None,
        dtype: Any = None,
        out: None = None,
        ddof: Any = 0,
        keepdims: bool = False,
        *,
        where: Any = None,
        mean: Any = None,
        correction: Any = None,
    ) -> Array:
        refuse_out(out, name)
        if correction is not None and not (isinstance(ddof, int) and ddof == 0):
            raise ValueError(located(f"{name} takes `ddof` or `correction`, not both."))
        own = dtypes.to_inexact(as_array(a, "`a`").dtype)
        dtype = dtypes.to_real(own) if dtype is None else dtypes.resolve(dtype)
        x = cast(a, dtypes.widened(dtypes.promote((own, False), (dtype, False))[0]))
        axes = normalize_axes(axis, x.ndim)
        centre = (
            average(x, axes, keepdims=True, where=where) if mean is None else cast(mean, x.dtype)
        )
        # Masking before squaring keeps a NaN that is left out from reaching the gradient.
        offset = x - centre if where is None else select(as_mask(where), x - centre, like(x, 0))
        freedom = _count(x, axes, where) - (ddof if correction is None else correction)
        if isinstance(freedom, Array):
            freedom = cast(freedom, dtypes.to_real(x.dtype))
            freedom = select(freedom > 0, freedom, like(freedom, math.nan))
        elif freedom <= 0:
            freedom = math.nan
        if name == "std":
            result = euclidean_norm([offset], axes, freedom)
        else:
            result = mean_square(offset, axes, freedom)
        return converted(with_unit_axes(result, axes) if keepdims else result, dtype)

    return named(spread, name, doc)


var = _spread(
    "var",
    """The variance over `axis`: the squared deviations, summed, over n - ddof.

    `ddof=1` gives the unbiased estimate from a sample, and `correction` is another name for it. If
    n - ddof is not positive, the result is NaN. `mean` supplies a mean that is already known,
    shaped as by `keepdims=True`. `axis`, `keepdims` and the mask `where` are as in `sum`.

    >>> x = jnp.array([1.0, 3.0])
    >>> jnp.var(x).item(), x.var(ddof=1).item()
    (1.0, 2.0)
    """,
)
std = _spread(
    "std",
    """The standard deviation over `axis`: the square root of `var`.

    The arguments are those of `var`: by default the divisor is n, and with `ddof=1` it is n - 1.

    >>> print(f"{jnp.std(jnp.array([1.0, 5.0])):.1f}")
    2.0
    """,
)


def _arg_extreme(op: str, a: Any, axis: int | None, out: None, keepdims: bool | None) -> Array:
    refuse_out(out, f"arg{op}")
    x = as_array(a, "`a`")
    axes = normalize_axes(None if axis is None else normalize_axis(axis, x.ndim), x.ndim)
    x, along = (ravel(x), 0) if axis is None else (x, axes[0])
    index = arg_reduce(x, op=op, axis=along, dtype=dtypes.default_int())
    return with_unit_axes(index, axes) if keepdims else index


def argmax(
    a: Any, axis: int | None = None, out: None = None, keepdims: bool | None = None
) -> Array:
    """The index of the first greatest element along `axis`. A NaN wins.

    With `axis=None` it is an index into the flattened array, which `unravel_index` turns into
    coordinates. `keepdims` leaves the axis with length 1.

    >>> jnp.argmax(jnp.array([[1, 7, 7], [9, 0, 2]]), axis=1)
    Array([1, 0], dtype=int32)
    """
    return _arg_extreme("max", a, axis, out, keepdims)


def argmin(
    a: Any, axis: int | None = None, out: None = None, keepdims: bool | None = None
) -> Array:
    """The index of the first least element along `axis`. A NaN wins."""
    return _arg_extreme("min", a, axis, out, keepdims)


def accumulate_with(op: str, x: Array, axis: int) -> Array:
    """A running reduction by the primitive named `op`, in the type of `x`."""
    op = _ON_BOOLEANS.get(op, op) if x.dtype in BOOL else op
    wide = converted(x, dtypes.widened(x.dtype))
    return converted(cumulative_in_range(wide, op, normalize_axis(axis, x.ndim)), x.dtype)


def _running(
    op: str, a: Any, axis: int | None, dtype: Any, promote_integers: bool = False
) -> Array:
    x = cast(a, _total_type(as_array(a, "`a`"), dtype, promote_integers))
    return accumulate_with(op, ravel(x) if axis is None else with_rank(x, 1), axis or 0)


def cumsum(a: Any, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
    """The running sum along `axis`, or along the flattened array.

    `dtype` is the type of the sums. Booleans are counted, but unlike in NumPy, 8- and 16-bit
    integers keep their type, and may wrap round.

    >>> jnp.cumsum(jnp.array([1, 2, 3]))
    Array([1, 3, 6], dtype=int32)
    """
    refuse_out(out, "cumsum")
    return _running("add", a, axis, dtype)


def cumprod(a: Any, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
    """The running product along `axis`, or along the flattened array."""
    refuse_out(out, "cumprod")
    return _running("mul", a, axis, dtype)


def _running_from_identity(op: str, x: Any, axis: int | None, dtype: Any, include: bool) -> Array:
    rank = as_array(x, "`x`").ndim
    if not rank or axis is None and rank > 1:
        raise ValueError(located(f"`x` has {rank} axes: it needs one, or more and an `axis`."))
    result, axis = _running(op, x, axis, dtype, op == "add"), normalize_axis(axis or 0, rank)
    if not include:
        return result
    shape = movement.replaced(result.shape, axis, 1)
    return movement.concat(movement.full(shape, op == "mul", result.dtype), result, axis=axis)


def cumulative_sum(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The running sum along `axis`, after a leading 0 if `include_initial`."""
    return _running_from_identity("add", x, axis, dtype, include_initial)


def cumulative_prod(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The running product along `axis`, after a leading 1 if `include_initial`."""
    return _running_from_identity("mul", x, axis, dtype, include_initial)

"""Functions that also have the methods `reduce`, `accumulate`, `reduceat`, `outer` and `at`."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.errors import located
from functrace.core.replay import replayed
from functrace.numpy import _elementwise, _reductions
from functrace.numpy._arguments import (
    Axis,
    normalize_axes,
    normalize_axis,
    refuse_out,
)
from functrace.numpy._conversion import asarray
from functrace.numpy._floats import isfinite
from functrace.numpy._folds import compiled_fold
from functrace.numpy._shapes import broadcast_arrays, moveaxis, ravel
from functrace.primitives import movement
from functrace.primitives.elementary import widening_halves
from functrace.primitives.indexed import scatter_accumulator
from functrace.primitives.movement import broadcast_to, move_axis, reshaped, with_unit_axes
from functrace.primitives.operators import cast, where
from functrace.primitives.pointwise import stop_gradient
from functrace.primitives.special import log_of_total
from functrace.transforms.batching.api import vmap

__all__ = [
    "add", "bitwise_and", "bitwise_or", "bitwise_xor", "frompyfunc", "logaddexp", "logaddexp2",
    "logical_and", "logical_or", "logical_xor", "maximum", "minimum", "multiply", "negative",
    "subtract", "ufunc",
]  # fmt: skip


class ufunc:
    """An elementwise function. Its methods go from left to right, in a loop."""

    def __init__(
        self, func: Callable[..., Any], /, nin: int, nout: int, *, identity: Any = None
    ) -> None:
        self._function, self.nin, self.nout, self.nargs = func, nin, nout, nin + nout
        self.identity, self.__doc__ = identity, func.__doc__
        self.__name__ = getattr(func, "__name__", "function")

    def __repr__(self) -> str:
        return f"<ufunc {self.__name__!r}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        is_ours = globals().get(self.__name__) is self
        return self.__name__ if is_ours else super().__reduce_ex__(protocol)

    def __call__(self, *args: Any, out: None = None) -> Any:
        refuse_out(out, self.__name__)
        return self._function(*args)

    def _operand(self, method: str, a: Any, dtype: Any = None, out: None = None) -> Array:
        refuse_out(out, method)
        if (self.nin, self.nout) != (2, 1):
            problem = f"{self.__name__}.{method} needs a function of two operands and one result."
            raise ValueError(located(problem))
        return as_array(a) if dtype is None else cast(a, dtypes.resolve(dtype))

    def _in_result_type(self, x: Array, dtype: Any) -> Array:
        one = movement.full((), 1, x.dtype)
        return cast(x, self(one, one).dtype if dtype is None else x.dtype)

    def reduce(
        self,
        a: Any,
        axis: Axis = 0,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = None,
    ) -> Array:
        """Combine the elements along `axis`, or just those at which `where` holds."""
        x = self._operand("reduce", a, dtype, out)
        axes = normalize_axes(axis, x.ndim)
        needs_start = where is not None or not all(x.shape[axis] for axis in axes)
        if needs_start and initial is None and self.identity is None:
            problem = f"{self.__name__} has no identity, so this reduction needs `initial`."
            raise ValueError(located(problem))
        result = self._reduce(x, axes, dtype, initial, where)
        return with_unit_axes(result, axes) if keepdims else result

    def _reduce(self, x: Array, axes: Any, dtype: Any, initial: Any, mask: Any) -> Array:
        def lined_up(y: Any) -> Array:
            y = moveaxis(broadcast_to(as_array(y), x.shape), axes, range(len(axes)))
            return reshaped(y, (math.prod(y.shape[: len(axes)]), *y.shape[len(axes) :]))

        rows = lined_up(self._in_result_type(x, dtype))
        if initial is None and mask is None and len(rows):
            return compiled_fold(self, rows[0], rows[1:])
        start = cast(self.identity if initial is None else initial, rows.dtype)
        step = lambda total, row, taken: where(taken, self(total, row), total)
        flags = lined_up(True if mask is None else mask)
        return compiled_fold(step, broadcast_to(start, rows.shape[1:]), rows, flags)

    def accumulate(self, a: Any, axis: int = 0, dtype: Any = None, out: None = None) -> Array:
        """The running `reduce` along `axis`."""
        x = self._operand("accumulate", a, dtype, out)
        return self._accumulate(x, normalize_axis(axis, x.ndim), dtype)

    def _accumulate(self, x: Array, axis: int, dtype: Any) -> Array:
        rows = move_axis(self._in_result_type(x, dtype), axis, 0)
        if len(rows) > 1:
            _, totals = compiled_fold(self, rows[0], rows[1:], keep=lambda total: total)
            rows = movement.concat(rows[:1], totals, axis=0)
        return move_axis(rows, 0, axis)

    def reduceat(
        self, a: Any, indices: Any, axis: int = 0, dtype: Any = None, out: None = None
    ) -> Array:
        """`reduce` each slice from one index to the next. An empty one gives `a[index]`."""
        x = self._operand("reduceat", a, dtype, out)
        axis = normalize_axis(axis, x.ndim)
        rows, starts = move_axis(self._in_result_type(x, dtype), axis, 0), asarray(indices)
        movement.require_shapes(starts.ndim == 1, f"`indices` must be a vector, not {starts.type}.")
        stops = movement.pad_axis(starts, 0, 0, 1).at[-1].set(len(rows))[1:]
        first, last = (reshaped(i, i.shape + (1,) * (x.ndim - 1)) for i in (starts, stops))
        step = lambda totals, row, i: where((first < i) & (i < last), self(totals, row), totals)
        combine = "add" if self in (add, subtract) else "mul" if self is multiply else "set"
        start = cast(rows[starts], scatter_accumulator(rows.dtype, combine, len(rows)))
        totals = compiled_fold(step, start, rows, movement.positions((len(rows),), 0))
        return move_axis(cast(totals, rows.dtype, rows.weak_type), 0, axis)

    def outer(self, A: Any, B: Any, /) -> Array:
        """The function of every pair of elements. The result has the axes of `A`, then of `B`."""
        a, b = self._operand("outer", A), as_array(B)
        return self(reshaped(a, a.shape + (1,) * b.ndim), b)

    def at(self, a: Any, indices: Any, b: Any = None, /, *, inplace: bool = True) -> Array:
        """A copy of `a` with the function applied at `indices`, once for each occurrence."""
        if inplace:
            problem = f"{self.__name__}.at cannot work in place, since arrays are immutable."
            raise NotImplementedError(located(problem, "Pass inplace=False."))
        x = as_array(a, "`a`")
        if b is None:
            return x.at[indices].apply(self)
        if self in _SCATTERS:
            return getattr(x.at[indices], _SCATTERS[self])(b)
        places = reshaped(movement.positions((x.size,), 0), x.shape)[indices]
        step = lambda flat, i, value: flat.at[i].set(cast(self(flat[i], value), x.dtype))
        values = ravel(broadcast_to(as_array(b, "`b`"), places.shape))
        flat = compiled_fold(step, cast(ravel(x), x.dtype), ravel(places), values)
        return reshaped(flat, x.shape)


if TYPE_CHECKING:

    class _OneResult(ufunc):
        def __call__(self, *args: Any, out: None = None) -> Array: ...

else:
    _OneResult = ufunc


class _Associative(_OneResult):
    """A ufunc whose reductions are primitives."""

    def __init__(self, func: Callable[..., Any], op: str, identity: Any = None) -> None:
        super().__init__(func, 2, 1, identity=identity)
        self._op = op

    def _reduce(self, x: Array, axes: Any, dtype: Any, initial: Any, mask: Any) -> Array:
        if self._op in ("add", "mul"):
            function = _reductions.sum if self._op == "add" else _reductions.prod
            return function(x, axes, dtype, initial=initial, where=mask)
        if self._op in ("max", "min"):
            return getattr(_reductions, self._op)(x, axes, initial=initial, where=mask)
        own = self._in_result_type(x, None)  # a logical function combines booleans, not bits
        total = _reductions.reduce_with(self._op, own, axes, initial=initial, where=mask)
        return total if dtype is None else cast(total, x.dtype)

    def _accumulate(self, x: Array, axis: int, dtype: Any) -> Array:
        if self._op in ("add", "mul"):
            total = _reductions.cumsum if self._op == "add" else _reductions.cumprod
            return total(x, axis, dtype)
        totals = _reductions.accumulate_with(self._op, self._in_result_type(x, None), axis)
        return totals if dtype is None else cast(totals, x.dtype)


class _LogOfSum(_OneResult):
    """A ufunc that adds numbers that are held as logarithms."""

    def __init__(self, func: Callable[..., Any], power: Any, logarithm: Any) -> None:
        super().__init__(func, 2, 1, identity=-math.inf)
        self._power, self._logarithm = power, logarithm

    def _reduce(self, x: Array, axes: Any, dtype: Any, initial: Any, mask: Any) -> Array:
        x = self._in_result_type(x, dtype)
        x = x if mask is None else where(mask, x, -math.inf)
        top = stop_gradient(_reductions.max(x.real, axes, keepdims=True, initial=-math.inf))
        top = where(isfinite(top), top, 0)

        @widening_halves
        def shifted(x: Array, top: Array) -> Array:
            rest = log_of_total(self._logarithm, _reductions.sum(self._power(x - top), axes))
            return rest + reshaped(top, rest.shape)

        total = shifted(x, top)
        return total if initial is None else self(initial, total)


def frompyfunc(func: Callable[..., Any], /, nin: int, nout: int, *, identity: Any = None) -> ufunc:
    """A ufunc from a traceable function of `nin` scalars that has `nout` results.

    `func` is mapped over the broadcast operands. `identity` starts the ufunc's `reduce`. Unlike
    NumPy's, it gives arrays of numbers and not of objects.
    """

    @functools.wraps(func)
    def elementwise(*operands: Any) -> Any:
        arrays, mapped = broadcast_arrays(*operands), func
        for _ in arrays[0].shape:
            mapped = vmap(mapped)
        return mapped(*arrays)

    return ufunc(elementwise, nin, nout, identity=identity)


add = _Associative(_elementwise.add, "add", 0)
multiply = _Associative(_elementwise.multiply, "mul", 1)
maximum = _Associative(_elementwise.maximum, "max")
minimum = _Associative(_elementwise.minimum, "min")
bitwise_and = _Associative(_elementwise.bitwise_and, "and", -1)
bitwise_or = _Associative(_elementwise.bitwise_or, "or", 0)
bitwise_xor = _Associative(_elementwise.bitwise_xor, "xor", 0)
logical_and = _Associative(_elementwise.logical_and, "and", True)
logical_or = _Associative(_elementwise.logical_or, "or", False)
logical_xor = _Associative(_elementwise.logical_xor, "xor", False)
logaddexp = _LogOfSum(replayed(_elementwise.logaddexp), _elementwise.exp, _elementwise.log)
logaddexp2 = _LogOfSum(replayed(_elementwise.logaddexp2), _elementwise.exp2, _elementwise.log2)
subtract = _OneResult(_elementwise.subtract, 2, 1)
negative = _OneResult(_elementwise.negative, 1, 1)

# The ufuncs whose `at` is a method of `x.at[...]`.
_SCATTERS: dict[ufunc, str] = {
    add: "add",
    subtract: "subtract",
    multiply: "multiply",
    maximum: "max",
    minimum: "min",
}

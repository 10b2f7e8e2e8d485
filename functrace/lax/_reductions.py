"""Reductions and running reductions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array, dtype_and_weakness
from functrace.core.errors import located
from functrace.core.program import Program
from functrace.core.tracing import interpret, trace
from functrace.lax._arguments import distinct_axes, one_axis, other_axes, same_type, static_scalar
from functrace.lax._control_flow import associative_scan
from functrace.lax._shapes import pad
from functrace.numpy import logaddexp
from functrace.numpy._arguments import named
from functrace.primitives.elementary import widened
from functrace.primitives.movement import (
    broadcast_to,
    permuted,
    replaced,
    require_shapes,
    reshaped,
    slice_axis,
)
from functrace.primitives.operators import cast
from functrace.primitives.reductions import COMBINERS, arg_reduce, identity
from functrace.primitives.scaled_products import cumulative_in_range, reduced_in_range
from functrace.transforms.batching.api import vmap

__all__ = [
    "argmax",
    "argmin",
    "cumlogsumexp",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "reduce",
    "reduce_and",
    "reduce_max",
    "reduce_min",
    "reduce_or",
    "reduce_prod",
    "reduce_sum",
    "reduce_xor",
]


def _reduction(name: str, op: str) -> Callable[[ArrayLike, Sequence[int]], Array]:
    def apply(operand: ArrayLike, axes: Sequence[int]) -> Array:
        x = as_array(operand)
        return reduced_in_range(x, op, distinct_axes(axes, x.ndim))

    return named(apply, name, f"Combine the elements along `axes` by `{op}`, in their own type.")


reduce_sum, reduce_prod = _reduction("reduce_sum", "add"), _reduction("reduce_prod", "mul")
reduce_max, reduce_min = _reduction("reduce_max", "max"), _reduction("reduce_min", "min")
reduce_and, reduce_or = _reduction("reduce_and", "and"), _reduction("reduce_or", "or")
reduce_xor = _reduction("reduce_xor", "xor")


def _position_of(op: str, operand: ArrayLike, axis: int, index_dtype: Any) -> Array:
    x, dtype = as_array(operand), dtypes.resolve(index_dtype)
    if dtype not in dtypes.INTEGER:
        raise TypeError(located(f"index_dtype must be an integer type, not {dtype}."))
    axis = one_axis(axis, x.ndim)
    if x.shape[axis] - 1 > dtypes.limits(dtype)[1]:
        raise ValueError(located(f"index_dtype {dtype} cannot index {x.shape[axis]} elements."))
    return arg_reduce(x, op=op, axis=axis, dtype=dtype)


def argmax(operand: ArrayLike, axis: int, index_dtype: Any) -> Array:
    """The index of the first greatest element along `axis`, of the integer type `index_dtype`."""
    return _position_of("max", operand, axis, index_dtype)


def argmin(operand: ArrayLike, axis: int, index_dtype: Any) -> Array:
    """The index of the first least element along `axis`, of the integer type `index_dtype`."""
    return _position_of("min", operand, axis, index_dtype)


def _as_start(value: Any, operand: Any) -> Any:
    """Pooling is written with -inf, inf or 0.0 for integers too. An infinity means their limit."""
    if type(value) is not float or not (value.is_integer() or math.isinf(value)):
        return value
    dtype = dtype_and_weakness(operand)[0]
    return cast(value, dtype) if dtype in dtypes.INTEGER else value


class Monoid:
    """A user's associative function of two pytrees of scalars, with its operands and start values.

    `op` names the built-in reduction that does the same, if there is one.
    """

    def __init__(self, name: str, operands: Any, init_values: Any, computation: Any) -> None:
        leaves, self.tree = trees.flatten(operands)
        starts, start_tree = trees.flatten(init_values)
        if not leaves or start_tree != self.tree:
            problem = f"lax.{name} needs one initial value for each operand, in the same structure."
            raise ValueError(located(problem, f"Got {self.tree} and {start_tree}."))
        pairs = [same_type(name, x, _as_start(start, x)) for x, start in zip(leaves, starts)]
        self.operands, self.starts = [x for x, _ in pairs], [start for _, start in pairs]
        require_shapes(
            all(x.shape == self.operands[0].shape and not start.ndim for x, start in pairs),
            f"lax.{name} needs operands of one shape, and scalar initial values.",
        )
        scalars = [x.type.with_shape(()) for x in self.operands]

        def on_leaves(*both: Array) -> list[Array]:
            halves = map(self.tree.unflatten, (both[: len(leaves)], both[len(leaves) :]))
            results = trees.leaves(computation(*halves))
            if len(results) != len(leaves):
                raise TypeError(located(f"computation must return {len(leaves)} values."))
            return [same_type(name, result, x)[0] for result, x in zip(results, both)]

        self._program, self._captures = trace(on_leaves, scalars * 2)
        self.op = _built_in(self._program)
        # Whether combining with the start value changes nothing.
        self.neutral = self.op is not None and (
            static_scalar(self.starts[0]) == identity(self.op, scalars[0].dtype)
        )

    def reduce(self, operands: Sequence[Array], axes: Sequence[int]) -> list[Array]:
        """Fold the elements along `axes`, in row-major order, onto the start values."""
        if self.op is not None:
            return [self.onto_start(reduced_in_range(operands[0], self.op, axes))]
        axes, outline = sorted(axes), operands[0].shape
        kept = other_axes(len(outline), axes)
        shape, count = [outline[i] for i in kept], math.prod(outline[i] for i in axes)
        width = math.prod(shape)
        rows = [reshaped(permuted(x, (*axes, *kept)), (count, width)) for x in operands]
        totals = [broadcast_to(start, (1, width)) for start in self.starts]
        while count:  # an odd first row joins the totals, then neighbours pair up
            first = count % 2
            if first:
                totals = self._combine(totals, [slice_axis(x, 0, 0, 1) for x in rows])
            if count > 1:
                pairs = ([slice_axis(x, 0, first + i, count, 2) for x in rows] for i in (0, 1))
                rows = self._combine(*pairs)
            count //= 2
        return [reshaped(x, shape) for x in totals]

    def onto_start(self, total: Array) -> Array:
        """A built-in reduction's result, combined with the start value."""
        assert self.op is not None
        return total if self.neutral else COMBINERS[self.op](self.starts[0], total)

    def _combine(self, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        apply = vmap(vmap(lambda both: interpret(self._program, [*self._captures, *both])))
        return apply([*left, *right])


def _built_in(program: Program) -> str | None:
    if len(program.equations) != 1 or len(program.inputs) != 2:
        return None
    (equation,) = program.equations
    direct = set(equation.operands) == set(program.inputs) and equation.results == program.outputs
    return equation.primitive.name if direct and equation.primitive in COMBINERS.values() else None


def reduce(
    operands: Any, init_values: Any, computation: Callable[..., Any], dimensions: Sequence[int]
) -> Any:
    """Fold pytrees of arrays along some axes, with an associative function of scalars.

    `computation(a, b)` combines two pytrees of scalars, each structured like `operands`.
    `init_values` is such a pytree, and should be neutral, as 0 is for a sum. The result lacks the
    axes `dimensions`.

    >>> ft.lax.reduce(jnp.array([[1, 2], [3, 4]]), 0, ft.lax.add, (1,))
    Array([3, 7], dtype=int32)
    """
    monoid = Monoid("reduce", operands, init_values, computation)
    axes = distinct_axes(dimensions, monoid.operands[0].ndim)
    return monoid.tree.unflatten(monoid.reduce(monoid.operands, axes))


def _delayed(totals: Array, axis: int, reverse: bool, first: Any) -> Array:
    """Running totals moved one place on, so that each leaves out its own element."""
    if not totals.size:
        return totals
    widths = (-1, 1, 0) if reverse else (1, -1, 0)
    config = replaced([(0, 0, 0)] * totals.ndim, axis, widths)
    return pad(totals, cast(first, totals.dtype, totals.weak_type), config)


def _running(name: str, op: str, meaning: str) -> Callable[..., Array]:
    def apply(
        operand: ArrayLike, axis: int = 0, reverse: bool = False, *, exclusive: bool = False
    ) -> Array:
        x = as_array(operand)
        axis = one_axis(axis, x.ndim)
        totals = cumulative_in_range(x, op, axis, bool(reverse))
        return _delayed(totals, axis, reverse, identity(op, x.dtype)) if exclusive else totals

    doc = (
        f"The running {meaning} along `axis`, from its start or, if `reverse`, from its end.\n\n"
        "An `exclusive` one leaves out each element itself."
    )
    return named(apply, name, doc)


cumsum, cumprod = _running("cumsum", "add", "sum"), _running("cumprod", "mul", "product")
cummax, cummin = _running("cummax", "max", "maximum"), _running("cummin", "min", "minimum")


def cumlogsumexp(
    operand: ArrayLike, axis: int = 0, reverse: bool = False, *, exclusive: bool = False
) -> Array:
    """log(cumsum(exp(x))), without overflow. An `exclusive` one leaves out each element itself.

    With `reverse` it runs from the end of `axis`.
    """
    x = as_array(operand)
    if x.dtype not in dtypes.INEXACT:
        raise TypeError(located(f"lax.cumlogsumexp does not accept {x.dtype}."))
    axis = one_axis(axis, x.ndim)
    totals = cast(associative_scan(logaddexp, widened(x), reverse, axis), x.dtype, x.weak_type)
    return _delayed(totals, axis, reverse, -math.inf) if exclusive else totals

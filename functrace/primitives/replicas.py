"""Reverse mode of values that all devices share, inside a shard_map with `check_vma`.

Our transposes treat each device's copy of such an invariant value as a variable of its own, so each
holds a share of its cotangent. What the user sees, from `grad` or in a backward rule, is the whole
cotangent on every device. Marks convert between the two at those boundaries. Which values are
invariant is known only once the whole body has been traced: `transforms.sharding.variance` then
replaces the corrections that the marks left.
"""

from collections.abc import Sequence
from typing import Any, Literal, NoReturn

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.axes import NamedAxis, checked_axes
from functrace.core.errors import TracedValueError, located
from functrace.core.primitive import BATCH_RULES, Primitive

Correction = Literal["sum", "share"]


def _unresolved(*operands: Any, **params: Any) -> NoReturn:
    raise TracedValueError(
        located("A gradient inside shard_map has no value for one device alone.")
    )


def _linear_in_first(name: str, impl: Any, transposed: Any, **options: Any) -> Primitive:
    """Its second operand only shows along which `axes` the first is invariant."""

    def jvp(tangents: Sequence[Any], result: Array, x: Array, like: Array, **params: Any) -> Any:
        return None if tangents[0] is None else primitive(tangents[0], like, **params)

    def transpose(cotangent: Array, x: Any, like: Any, **params: Any) -> list[Array | None]:
        return [transposed()(cotangent, like, **params), None]

    primitive = Primitive(name, lambda x, like, **_: x, impl, jvp, transpose, **options)
    BATCH_RULES[primitive] = lambda axis, flags, *x, **p: ([primitive(*x, **p)], flags[:1])
    return primitive


# The sum over the devices that share `like`, or each one's share.
correction: Primitive = _linear_in_first("correction", _unresolved, lambda: correction)
# The identity, whose transpose is a `correction`.
mark = _linear_in_first("mark", lambda xp, x, like, **_: x, lambda: correction)

# The identity, whose result counts as differing along `axes`.
varying = Primitive(
    "pvary",
    lambda x, *, axes: x,
    lambda xp, x, *, axes: x,
    transpose=lambda cotangent, x, *, axes: [cotangent],
    batch=lambda batched, x, *, axes: varying(x, axes=axes),
    linear=True,
)


def marked(x: Any, op: Correction, axes: tuple[NamedAxis, ...] | None = None) -> Any:
    """`x`. If it is invariant, reverse mode applies `op` to its cotangent."""
    axes = checked_axes() if axes is None else axes
    is_differentiable = isinstance(x, Array) and x.dtype in dtypes.INEXACT
    return mark(x, x, op=op, axes=axes) if axes and is_differentiable else x

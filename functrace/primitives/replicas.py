"""Reverse mode of values that all devices share, inside a shard_map with `check_vma`.

Our transposes treat each device's copy of such an invariant value as a variable of its own, so each
holds a share of its cotangent. What the user sees, from `grad` or in a backward rule, is the whole
cotangent on every device. Corrections convert between the two at those boundaries. Which values are
invariant is known only once the whole body has been traced: `transforms.sharding.variance` then
replaces each correction by a collective, a division or nothing.
"""

from collections.abc import Sequence
from typing import Any, Literal, NoReturn

from functrace.core.array import Array
from functrace.core.axes import NamedAxis, checked_axes
from functrace.core.errors import TracedValueError, located
from functrace.core.primitive import BATCH_RULES, PARTIAL_EVAL_RULES, Linear, Primitive
from functrace.core.program import Equation
from functrace.core.tracing import Tracer


def _unresolved(*operands: Any, **params: Any) -> NoReturn:
    raise TracedValueError(located("A gradient in shard_map has no value for one device alone."))


def _tangent(tangents: Sequence[Any], result: Array, x: Array, like: Array, **params: Any) -> Any:
    return None if tangents[0] is None else correction(tangents[0], like, **params)


# The "sum" of its first operand over the devices that share the second, or each one's "share".
correction: Primitive = Primitive(
    "correction",
    lambda x, like, *, op, axes: x,
    _unresolved,
    _tangent,
    lambda cotangent, x, like, **params: [correction(cotangent, like, **params), None],
)
BATCH_RULES[correction] = lambda axis, flags, *x, **params: ([correction(*x, **params)], flags[:1])

# The identity, whose result counts as differing along `axes`.
varying: Primitive = Primitive(
    "pvary",
    lambda x, *, axes: x,
    lambda xp, x, *, axes: x,
    transpose=lambda cotangent, x, *, axes: [cotangent],
    batch=lambda batched, x, *, axes: varying(x, axes=axes),
    linear=True,
)

# Its first operand, which counts as differing wherever the second does.
varying_as: Primitive = Primitive(
    "pvary_as",
    lambda x, like: x,
    lambda xp, x, like: x,
    lambda tangents, result, x, like: tangents[0],
    lambda cotangent, x, like: [cotangent if isinstance(x, Linear) else None, None],
)
BATCH_RULES[varying_as] = lambda axis, flags, *x: ([varying_as(*x)], flags[:1])


def _partial_eval(equation: Equation, unknown: Sequence[bool]) -> Any:
    """What has only the type of a tangent is no tangent."""
    x = equation.operands[0]
    return ((), (equation,)) if unknown[0] else ((equation._replace(operands=(x, x)),), ())


PARTIAL_EVAL_RULES[varying_as] = _partial_eval


def varying_like(x: Array, like: Any) -> Array:
    """`x`, made from the type of `like`. Devices that have their own `like` have their own `x`."""
    is_traced = isinstance(like, Tracer) and like.owner.active
    return varying_as(x, like) if is_traced and checked_axes() else x


def corrected(
    cotangents: Sequence[Array | None],
    primals: Sequence[Array],
    op: Literal["sum", "share"],
    axes: tuple[NamedAxis, ...],
) -> Sequence[Array | None]:
    """Whole cotangents from shares, or shares from whole ones. With no `axes` they are the same."""
    if not axes:
        return cotangents
    pairs = zip(cotangents, primals, strict=True)
    return [None if x is None else correction(x, like, op=op, axes=axes) for x, like in pairs]

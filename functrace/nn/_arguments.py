"""Checking the arguments of layers and algorithms, with errors that name them."""

from collections.abc import Callable
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.dtypes import DType
from functrace.core.errors import ShapeError, TracedValueError, located
from functrace.lax._arguments import static_scalar
from functrace.numpy._arguments import static_int
from functrace.primitives.operators import cast


class Axes:
    """The lengths of the named axes that a function's arguments share.

    The first argument that has an axis sets its length. A leading "..." stands for any number of
    batch axes, which must be alike wherever it appears.
    """

    def __init__(self, **lengths: int) -> None:
        self._lengths: dict[str, Any] = dict(lengths)

    def __getitem__(self, axis: str) -> Any:
        return self._lengths[axis]

    def check(self, value: Any, name: str, layout: str) -> Any:
        """`value` as an array whose axes follow `layout`, such as "... time channels"."""
        x, axes = as_array(value, f"The argument `{name}`"), layout.split()
        found: tuple[Any, ...] = x.shape
        if axes[:1] == ["..."] and (batch := x.ndim - len(axes) + 1) >= 0:
            found = (x.shape[:batch], *x.shape[batch:])
        known = {axis: self._lengths[axis] for axis in axes if axis in self._lengths}
        fits = all(self._lengths.setdefault(axis, n) == n for axis, n in zip(axes, found))
        if not fits or len(found) != len(axes):
            lengths = ", ".join(f"{axis} = {length}" for axis, length in known.items())
            problem = f"`{name}` must have the axes ({', '.join(axes)}), but is {x.type}."
            raise ShapeError(located(problem, *[f"Here {lengths}."] * bool(known)))
        return x

    def optional(self, value: Any, name: str, layout: str) -> Any:
        return None if value is None else self.check(value, name, layout)


def widened(name: str, *operands: Array | None) -> tuple[list[Any], DType]:
    """Real operands in a floating type of at least 32 bits, and the type of a result.

    Sums in half precision lose too much, so the function `name` rounds only once, at its end.
    """
    common, _ = dtypes.promote(*[(x.dtype, x.weak_type) for x in operands if x is not None])
    if common in dtypes.KEYS or common in dtypes.COMPLEX:
        raise TypeError(located(f"{name} needs real numbers, not {common}."))
    dtype = dtypes.to_inexact(common)
    wide = dtypes.widened(dtype)
    return [None if x is None else cast(x, wide) for x in operands], dtype


def count(value: Any, name: str, least: int = 1) -> int:
    """A static integer that is at least `least`."""
    if (number := static_int(value, name)) < least:
        raise ValueError(located(f"`{name}` must be at least {least}, not {number}."))
    return number


def check_number(value: Any, name: str, valid: Callable[[Any], bool], wanted: str) -> Any:
    """Check a scalar, unless it is traced with no value. Returns it if it is static, else None."""
    scalar, static = Axes().check(value, name, ""), static_scalar(value)
    try:
        number = scalar.host_value(f"`{name}`", discrete=True).item() if static is None else static
    except TracedValueError:
        return None
    if not valid(number):
        raise ValueError(located(f"`{name}` must be {wanted}, not {number}."))
    return static

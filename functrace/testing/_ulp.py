"""Distances between floats, in units in the last place."""

from typing import Any

import numpy as np

import functrace.numpy as jnp
from functrace import lax
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, is_python_scalar
from functrace.core.errors import located


def _floats(names: str, *operands: Any) -> list[Array]:
    """Arrays of one floating type. Converting either would hide or invent a difference."""
    types = {x.dtype for x in operands if hasattr(x, "dtype")} or {dtypes.default_float()}
    if not all(is_python_scalar(x) or hasattr(x, "dtype") for x in operands):
        raise TypeError(located(f"{names} must be arrays or Python numbers."))
    if len(types) > 1 or not types <= dtypes.FLOATING:
        listed = " and ".join(sorted(map(str, types)))
        problem = f"{names} must have one floating type, not {listed}."
        raise TypeError(located(problem, "Round the more precise one with .astype(...)."))
    (dtype,) = types
    return [jnp.asarray(x, dtype) for x in operands]


def _rank(x: Array) -> Array:
    """An unsigned integer that rises by 1 from each float to the next, with one zero."""
    bits = lax.bitcast_convert_type(x, dtypes.unsigned_like(x.dtype))
    sign = jnp.asarray(1 << 8 * x.itemsize - 1, bits.dtype)
    return jnp.where(bits >= sign, sign - (bits - sign), sign + bits)


def ulp_distance(a: ArrayLike, b: ArrayLike) -> Array:
    """The number of steps from `a` to `b` along the floats of their type, as unsigned integers.

    -0.0 and 0.0 are one point. A NaN is as far from everything as the result's type can say.

    >>> ulp_distance(1.0, 1.0 + 2**-22).item()
    2
    """
    x, y = _floats("`a` and `b`", a, b)
    first, second = _rank(x), _rank(y)
    steps = jnp.maximum(first, second) - jnp.minimum(first, second)
    return jnp.where(jnp.isnan(x) | jnp.isnan(y), ~jnp.zeros_like(steps), steps)


def assert_ulp(
    actual: ArrayLike, expected: ArrayLike, max_ulp: int = 1, *, equal_nan: bool = True
) -> None:
    """Assert that no element is more than `max_ulp` steps from the expected one.

    The shapes must be equal, unless `expected` is a scalar. With `equal_nan`, NaN matches NaN.
    """
    if not max_ulp >= 0:
        raise ValueError(located(f"`max_ulp` must not be negative, but is {max_ulp}."))
    x, y = _floats("`actual` and `expected`", actual, expected)
    if y.ndim and x.shape != y.shape:
        raise AssertionError(f"The shape is {x.shape}, but {y.shape} was expected.")
    steps = np.asarray(ulp_distance(x, y))
    found, wanted = np.broadcast_arrays(np.asarray(x), np.asarray(y))
    missing = np.isnan(found), np.isnan(wanted)
    wrong = ((steps > max_ulp) | missing[0] | missing[1]) & ~(equal_nan & missing[0] & missing[1])
    if wrong.any():
        worst = tuple(map(int, np.unravel_index(np.argmax(steps * wrong), steps.shape)))
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} elements differ by more than {max_ulp} ULP. The worst "
            f"is at {worst}: {found[worst]!s} against {wanted[worst]!s}, {steps[worst]} ULP apart."
        )

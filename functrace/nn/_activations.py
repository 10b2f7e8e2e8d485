"""Activation functions.

Each is a few pointwise operations, so it fuses with its neighbours. A branch is a select between
two exact forms, which makes every derivative right at the joint.
"""

import math
from collections.abc import Callable

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import ShapeError, located
from functrace.core.narrow_floats import finfo
from functrace.nn._gated import FLAT_BEYOND, approximate_gelu, sigmoid_weighted
from functrace.numpy._arguments import normalize_axis
from functrace.numpy._elementwise import inexact
from functrace.primitives.elementary import (
    erfc,
    exp,
    expm1,
    log,
    log1p,
    logistic,
    sqrt,
    tanh,
    widening_halves,
)
from functrace.primitives.operators import where
from functrace.primitives.special import either

__all__ = [
    "celu",
    "elu",
    "gelu",
    "glu",
    "hard_sigmoid",
    "hard_silu",
    "hard_tanh",
    "identity",
    "leaky_relu",
    "log1mexp",
    "log_sigmoid",
    "mish",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "soft_sign",
    "softplus",
    "sparse_plus",
    "sparse_sigmoid",
    "squareplus",
]


def _gated(x: Array, *, gate: Callable[[Array], Array]) -> Array:
    """x * gate(x), for a gate that rises from 0 to 1. Far out, no infinity meets a zero."""
    near = where(abs(x) > FLAT_BEYOND, -FLAT_BEYOND, x)
    return where(x > FLAT_BEYOND, x, near * gate(near))


def identity(x: ArrayLike) -> Array:
    """`x` itself, as an array: for a layer that needs an activation and should have none."""
    return as_array(x)


def relu(x: ArrayLike) -> Array:
    """max(x, 0), with slope 0 at 0.

    >>> ft.nn.relu(jnp.array([-1.0, 0.0, 2.0]))
    Array([0., 0., 2.], dtype=float32)
    """
    x = as_array(x)
    return where(x <= 0, 0, x)


def relu6(x: ArrayLike) -> Array:
    """min(max(x, 0), 6), with slope 0 at both corners."""
    x = as_array(x)
    return where(x >= 6, 6.0, relu(x))


def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 1e-2) -> Array:
    """x where x >= 0, else negative_slope * x."""
    x = as_array(x)
    return where(x >= 0, x, x * negative_slope)


def hard_tanh(x: ArrayLike) -> Array:
    """x clipped to [-1, 1], with slope 1 at both corners."""
    x = as_array(x)
    return where(x > 1, 1, where(x < -1, -1, x))


def hard_sigmoid(x: ArrayLike) -> Array:
    """relu6(x + 3) / 6."""
    return relu6(as_array(x) + 3.0) / 6


def hard_silu(x: ArrayLike) -> Array:
    """x * hard_sigmoid(x): an approximation of `silu` with no exponential."""
    return _gated(inexact(x)[0], gate=hard_sigmoid)


def sigmoid(x: ArrayLike) -> Array:
    """1 / (1 + exp(-x)).

    >>> ft.nn.sigmoid(jnp.array([-jnp.inf, 0.0, jnp.inf]))
    Array([0. , 0.5, 1. ], dtype=float32)
    """
    return logistic(*inexact(x))


def silu(x: ArrayLike) -> Array:
    """The sigmoid linear unit, x * sigmoid(x), which is also called swish."""
    return widening_halves(sigmoid_weighted)(*inexact(x))


@widening_halves
def _softplus(x: Array) -> Array:
    positive = x > 0
    return where(positive, x, 0) + log1p(exp(where(positive, -x, x)))


def softplus(x: ArrayLike) -> Array:
    """log(1 + exp(x)).

    It is a smooth `relu`, whose slope is `sigmoid(x)`. A large `x` does not overflow.

    >>> print(f"{ft.nn.softplus(0.0):.3f} {ft.nn.softplus(1000.0):.1f}")
    0.693 1000.0
    """
    return _softplus(*inexact(x))


def log_sigmoid(x: ArrayLike) -> Array:
    """log(sigmoid(x)), which is -softplus(-x)."""
    return -_softplus(-inexact(x)[0])


def mish(x: ArrayLike) -> Array:
    """The Mish activation, x * tanh(softplus(x))."""
    return widening_halves(_gated)(*inexact(x), gate=lambda x: tanh(_softplus(x)))


def log1mexp(x: ArrayLike) -> Array:
    """log(1 - exp(-x)), for x >= 0."""
    (x,) = inexact(x)
    return either(x < math.log(2), x, lambda x: log(-expm1(-x)), lambda x: log1p(-exp(-x)), 1)


def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """x where x > 0, else alpha * (exp(x) - 1)."""
    (x,) = inexact(x)
    positive = x > 0
    return where(positive, x, expm1(where(positive, 0, x)) * alpha)


def celu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """x where x > 0, else alpha * (exp(x / alpha) - 1)."""
    (x,) = inexact(x)
    positive = x > 0
    return where(positive, x, expm1(where(positive, 0, x) / alpha) * alpha)


def selu(x: ArrayLike) -> Array:
    """The multiple of `elu` that preserves mean 0 and variance 1 (Klambauer et al., 2017)."""
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


@widening_halves
def _gelu(x: Array, *, approximate: bool) -> Array:
    if approximate:
        return approximate_gelu(x)
    return _gated(x, gate=lambda x: 0.5 * erfc(-math.sqrt(0.5) * x))


def gelu(x: ArrayLike, approximate: bool = True) -> Array:
    """x times the normal distribution function of x, or by default its approximation by tanh."""
    return _gelu(*inexact(x), approximate=approximate)


def glu(x: ArrayLike, axis: int = -1) -> Array:
    """The first half of `x` along an axis, times the sigmoid of the second."""
    x = as_array(x)
    if x.shape[normalize_axis(axis, x.ndim)] % 2:
        raise ShapeError(located(f"glu needs an axis of even length, not {x.shape[axis]}."))
    value, gate = jnp.split(x, 2, axis)
    return value * sigmoid(gate)


def soft_sign(x: ArrayLike) -> Array:
    """x / (1 + |x|)."""
    (x,) = inexact(x)
    # The second form has no difference in its slope, which would cancel for large x.
    outer = lambda x: jnp.sign(x) * (1 - 1 / (1 + abs(x)))
    return either(abs(x) < 1, x, lambda x: x / (1 + abs(x)), outer, 1)


@widening_halves
def _squareplus(x: Array, b: Array) -> Array:
    negative = x < 0
    size = where(negative, -x, x)
    huge = size > 0.5 * math.sqrt(finfo(x.dtype).max)  # its square may overflow, and b is lost
    moderate = where(huge, 1, size)
    larger = where(huge, size, 0.5 * (sqrt(moderate * moderate + b) + moderate))
    return where(negative, 0.25 * b / where(negative, larger, 1), larger)


def squareplus(x: ArrayLike, b: ArrayLike = 4) -> Array:
    """(x + sqrt(x**2 + b)) / 2."""
    return _squareplus(*inexact(x, b))


def sparse_plus(x: ArrayLike) -> Array:
    """0 up to -1, x from 1, and (x + 1)**2 / 4 between."""
    (x,) = inexact(x)
    beyond = x >= 1
    return where(beyond, x, where(beyond | (x <= -1), 0, x + 1) ** 2 / 4)


def sparse_sigmoid(x: ArrayLike) -> Array:
    """(x + 1) / 2 clipped to [0, 1]: the derivative of `sparse_plus`."""
    return 0.5 * jnp.clip(as_array(x) + 1.0, 0.0, 2.0)

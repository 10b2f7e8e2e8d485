"""Initializers: functions `init(key, shape, dtype=None)` that make a layer's first weights."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import functrace.numpy as jnp
from functrace import random
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.constraints import constrain_tree
from functrace.core.conversion import ArrayLike
from functrace.core.dtypes import DType
from functrace.core.errors import located
from functrace.core.types import Shape
from functrace.numpy._arguments import named, require_choice
from functrace.numpy._docstrings import extend_doc
from functrace.random._keys import as_shape

__all__ = [
    "Initializer",
    "constant",
    "delta_orthogonal",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "kaiming_normal",
    "kaiming_uniform",
    "lecun_normal",
    "lecun_uniform",
    "normal",
    "ones",
    "orthogonal",
    "truncated_normal",
    "uniform",
    "variance_scaling",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]

Axes = int | Sequence[int]

_FANS: dict[str, Callable[[float, float], float]] = {
    "fan_in": lambda fan_in, fan_out: fan_in,
    "fan_out": lambda fan_in, fan_out: fan_out,
    "fan_avg": lambda fan_in, fan_out: (fan_in + fan_out) / 2,
    "fan_geo_avg": lambda fan_in, fan_out: math.sqrt(fan_in * fan_out),
}
# The standard deviations of a real and a complex unit normal, once cut off at size 2.
_TRUNCATED_DEVIATION = math.sqrt(1 - math.sqrt(8 / math.pi) * math.exp(-2) / math.erf(math.sqrt(2)))
_TRUNCATED_COMPLEX_DEVIATION = 0.95311164  # 1% below the exact value, to give JAX's weights


@runtime_checkable
class Initializer(Protocol):
    """The type of an initializer."""

    def __call__(
        self, key: Array, shape: Sequence[int], dtype: Any = None, out_sharding: Any = None
    ) -> Array: ...


def _initializer(draw: Callable[[Array, Shape, DType], Array], default: Any) -> Initializer:
    def init(
        key: Array, shape: Sequence[int], dtype: Any = default, out_sharding: Any = None
    ) -> Array:
        weights = draw(key, as_shape(shape), dtypes.resolve(float if dtype is None else dtype))
        return constrain_tree(weights, out_sharding, "out_sharding")

    return init


def constant(value: ArrayLike, dtype: Any = None) -> Initializer:
    """Fills the weights with `value`."""
    return _initializer(lambda key, shape, dtype: jnp.full(shape, value, dtype), dtype)


zeros, ones = constant(0), constant(1)
zeros.__name__, ones.__name__ = "zeros", "ones"  # type: ignore[attr-defined]
zeros.__doc__ = "Weights of this `shape` that are all 0. It is an initializer, and ignores `key`."
ones.__doc__ = "Weights of this `shape` that are all 1. It is an initializer, and ignores `key`."


def _scaled(sample: Callable[..., Array], scale: ArrayLike, dtype: Any) -> Initializer:
    draw = lambda key, shape, dtype: sample(key, shape, dtype) * jnp.asarray(scale, dtype)
    return _initializer(draw, dtype)


def uniform(scale: ArrayLike = 1e-2, dtype: Any = None) -> Initializer:
    """Uniform weights in [0, scale)."""
    return _scaled(random.uniform, scale, dtype)


def normal(stddev: ArrayLike = 1e-2, dtype: Any = None) -> Initializer:
    """Normal weights of mean 0."""
    return _scaled(random.normal, stddev, dtype)


def truncated_normal(
    stddev: ArrayLike = 1e-2, dtype: Any = None, lower: ArrayLike = -2.0, upper: ArrayLike = 2.0
) -> Initializer:
    """`stddev` times a unit normal cut off at `lower` and `upper`, which shrinks its variance."""
    sample = lambda key, shape, dtype: random.truncated_normal(key, lower, upper, shape, dtype)
    return _scaled(sample, stddev, dtype)


def _fans(shape: Shape, in_axis: Axes, out_axis: Axes, batch_axis: Axes) -> tuple[float, float]:
    """How many inputs feed each output, and the reverse. Unnamed axes are the receptive field."""
    if in_axis == -2 and len(shape) < 2:
        problem = f"Weights of shape {shape} have no input and output axes."
        raise ValueError(located(problem, "Give at least two axes, or name `in_axis`."))
    inputs, outputs, batch = (
        math.prod(shape[axis] for axis in as_shape(axes))
        for axes in (in_axis, out_axis, batch_axis)
    )
    return math.prod(shape) / (outputs * batch), math.prod(shape) / (inputs * batch)


def _circular(key: Array, shape: Shape, dtype: DType, radius: Callable[[Array], Array]) -> Array:
    """Complex numbers of uniform phase, whose size is `radius` of a uniform variate."""
    size, turn = (random.uniform(k, shape, dtypes.to_real(dtype)) for k in random.split(key))
    return radius(size) * jnp.exp(2j * math.pi * turn)


def _unit_truncated_normal(key: Array, shape: Shape, dtype: DType) -> Array:
    if dtype not in dtypes.COMPLEX:
        return random.truncated_normal(key, -2, 2, shape, dtype) / _TRUNCATED_DEVIATION
    radius = lambda u: jnp.sqrt(-jnp.log1p(math.expm1(-4) * u))
    return _circular(key, shape, dtype, radius) / _TRUNCATED_COMPLEX_DEVIATION


def _unit_uniform(key: Array, shape: Shape, dtype: DType) -> Array:
    if dtype not in dtypes.COMPLEX:
        return random.uniform(key, shape, dtype, -1) * math.sqrt(3)
    return _circular(key, shape, dtype, lambda u: jnp.sqrt(2 * u))


_UNIT_VARIANCE: dict[str, Callable[[Array, Shape, DType], Array]] = {
    "truncated_normal": _unit_truncated_normal,
    "normal": random.normal,
    "uniform": _unit_uniform,
}


def variance_scaling(
    scale: ArrayLike,
    mode: str,
    distribution: str,
    in_axis: Axes = -2,
    out_axis: Axes = -1,
    batch_axis: Axes = (),
    dtype: Any = None,
) -> Initializer:
    """Weights of mean 0 and variance scale / fan.

    `mode` picks the fan: "fan_in", "fan_out", or their mean "fan_avg" or geometric mean
    "fan_geo_avg". The fan-in is the size of `in_axis` times that of the receptive field, and the
    fan-out likewise for `out_axis`. The receptive field is every axis that is not one of those or
    in `batch_axis`: a kernel of shape (3, 3, 16, 32) has a fan-in of 144. Each may be several axes.

    `distribution` is "normal", "uniform" or "truncated_normal", which is cut off at two deviations
    and then widened to keep the variance. The result is a function `init(key, shape, dtype)`, for
    which `dtype` here is the default.

    >>> init = ft.nn.initializers.variance_scaling(2.0, "fan_in", "normal")
    >>> print(f"{init(ft.random.key(0), (200, 100)).std():.2f}")
    0.10
    """
    require_choice(mode, "mode", *_FANS)
    require_choice(distribution, "distribution", *_UNIT_VARIANCE)

    def draw(key: Array, shape: Shape, dtype: DType) -> Array:
        if 0 in shape:
            return jnp.zeros(shape, dtype)
        variance = scale / _FANS[mode](*_fans(shape, in_axis, out_axis, batch_axis))
        return _UNIT_VARIANCE[distribution](key, shape, dtype) * jnp.asarray(variance**0.5, dtype)

    return _initializer(draw, dtype)


def _preset(name: str, scale: float, mode: str, distribution: str) -> Callable[..., Initializer]:
    def preset(
        in_axis: Axes = -2, out_axis: Axes = -1, batch_axis: Axes = (), dtype: Any = None
    ) -> Initializer:
        return variance_scaling(scale, mode, distribution, in_axis, out_axis, batch_axis, dtype)

    doc = f"""{distribution.replace("_", " ").capitalize()} weights of variance {scale:g} / {mode}.

    It is `variance_scaling({scale}, {mode!r}, {distribution!r})`, which explains the arguments.
    The result is a function `init(key, shape, dtype)`.
    """
    return named(preset, name, doc)


glorot_normal = xavier_normal = _preset("glorot_normal", 1.0, "fan_avg", "truncated_normal")
glorot_uniform = xavier_uniform = _preset("glorot_uniform", 1.0, "fan_avg", "uniform")
he_normal = kaiming_normal = _preset("he_normal", 2.0, "fan_in", "truncated_normal")
he_uniform = kaiming_uniform = _preset("he_uniform", 2.0, "fan_in", "uniform")
lecun_normal = _preset("lecun_normal", 1.0, "fan_in", "truncated_normal")
lecun_uniform = _preset("lecun_uniform", 1.0, "fan_in", "uniform")
extend_doc(
    lecun_uniform,
    """>>> init = ft.nn.initializers.lecun_uniform()
    >>> weights = init(ft.random.key(0), (12, 5))  # within ±sqrt(3 / 12)
    >>> weights.shape, bool(abs(weights).max() <= 0.5)
    ((12, 5), True)
    """,
)


def orthogonal(scale: ArrayLike = 1.0, column_axis: int = -1, dtype: Any = None) -> Initializer:
    """`scale` times a random orthogonal matrix: `column_axis` against all the other axes.

    The weights, seen as a matrix with `column_axis` as its columns, have orthonormal columns before
    scaling, or orthonormal rows if there are fewer of those.
    """

    def sample(key: Array, shape: Shape, dtype: DType) -> Array:
        if len(shape) < 2:
            raise ValueError(located(f"Orthogonal weights need two axes or more, not {shape}."))
        others = list(shape)
        columns = others.pop(column_axis)
        matrix = random.orthogonal(key, math.prod(others), (), dtype, columns)
        return jnp.moveaxis(matrix.reshape(*others, columns), -1, column_axis)

    return _scaled(sample, scale, dtype)


def delta_orthogonal(
    scale: ArrayLike = 1.0, column_axis: int = -1, dtype: Any = None
) -> Initializer:
    """A convolution kernel that is orthogonal at its centre and 0 elsewhere (Xiao et al., 2018).

    The shape is (*spatial, inputs, outputs), with 1 to 3 spatial axes and no more inputs than
    outputs. `scale` and `column_axis` are those of `orthogonal`, for the matrix at the centre.
    """

    def draw(key: Array, shape: Shape, dtype: DType) -> Array:
        if not 3 <= len(shape) <= 5 or shape[-1] < shape[-2]:
            problem = f"delta_orthogonal cannot make a kernel of shape {shape}."
            remedy = "It needs 1 to 3 spatial axes, and no more inputs than outputs."
            raise ValueError(located(problem, remedy))
        centre = tuple((length - 1) // 2 for length in shape[:-2])
        matrix = orthogonal(scale, column_axis)(key, shape[-2:], dtype)
        return jnp.zeros(shape, dtype).at[centre].set(matrix)

    return _initializer(draw, dtype)

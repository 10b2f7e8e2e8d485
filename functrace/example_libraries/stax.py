"""Layers as pairs: `init(key, input_shape) -> (output_shape, params)` and `apply(params, x)`.

An input shape may give its batch length as -1. Images have their channels last.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import functrace.numpy as jnp
from functrace import lax, random
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.nn import (
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    relu,
    selu,
    sigmoid,
    softmax,
    softplus,
    standardize,
)
from functrace.nn.initializers import glorot_normal, normal, ones, zeros
from functrace.numpy._arguments import normalize_axes
from functrace.transforms.abstract import ShapeDtypeStruct, eval_shape

__all__ = [
    "AvgPool", "BatchNorm", "Conv", "Conv1DTranspose", "ConvTranspose", "Dense", "Dropout", "Elu",
    "Exp", "FanInConcat", "FanInSum", "FanOut", "Flatten", "Gelu", "GeneralConv",
    "GeneralConvTranspose", "Identity", "LeakyRelu", "LogSoftmax", "MaxPool", "Relu", "Selu",
    "Sigmoid", "Softmax", "Softplus", "SumPool", "Tanh", "elementwise", "elu", "gelu", "glorot",
    "leaky_relu", "log_softmax", "logsoftmax", "parallel", "randn", "relu", "selu", "serial",
    "shape_dependent", "sigmoid", "softmax", "softplus", "standardize",
]  # fmt: skip

Layer = tuple[Callable[..., Any], Callable[..., Any]]
Shape = tuple[int, ...]
glorot, randn, logsoftmax = glorot_normal, normal, log_softmax


def _fixed(function: Callable[..., Any], shape: Callable[..., Any] = lambda shape: shape) -> Layer:
    """A layer with no parameters."""
    return lambda key, given: (shape(given), ()), lambda params, x, **_: function(x)


def _shape_after(function: Callable[[Array], Array], shape: Shape) -> Shape:
    """Found by tracing. An unknown length, -1, stays unknown."""
    found = [
        eval_shape(function, ShapeDtypeStruct([guess if n < 0 else n for n in shape], float)).shape
        for guess in (1, 2)
    ]
    return tuple(a if a == b else -1 for a, b in zip(*found))


def elementwise(fun: Callable[..., Array], **fun_kwargs: Any) -> Layer:
    """A layer that applies a function which keeps the shape."""
    return _fixed(functools.partial(fun, **fun_kwargs))


Elu, Gelu, LeakyRelu, Relu, Selu = map(elementwise, [elu, gelu, leaky_relu, relu, selu])
Exp, Tanh, Sigmoid, Softplus = map(elementwise, [jnp.exp, jnp.tanh, sigmoid, softplus])
Softmax, LogSoftmax, Identity = map(elementwise, [softmax, log_softmax, lambda x: x])
Flatten = _fixed(lambda x: x.reshape(len(x), -1), lambda s: (s[0], math.prod(s[1:])))
FanInSum = _fixed(sum, lambda shapes: shapes[0])


def FanOut(num: int) -> Layer:
    """A list of `num` copies of the input."""
    return _fixed(lambda x: [x] * num, lambda shape: [shape] * num)


def FanInConcat(axis: int = -1) -> Layer:
    """A list of inputs, joined along an axis."""

    def shape(shapes: Sequence[Shape]) -> Shape:
        joined = list(shapes[0])
        joined[axis] = sum(shape[axis] for shape in shapes)
        return tuple(joined)

    return _fixed(lambda xs: jnp.concatenate(xs, axis), shape)


def Dense(out_dim: int, W_init: Any = None, b_init: Any = None) -> Layer:
    """`x @ W + b`, with `out_dim` outputs.

    `W_init` defaults to `glorot_normal()`, and `b_init` to `normal()`.
    """

    def init(key: Array, shape: Shape) -> Any:
        for_weights, for_bias = random.split(key)
        weights = (W_init or glorot_normal())(for_weights, (shape[-1], out_dim))
        return (*shape[:-1], out_dim), (weights, (b_init or normal())(for_bias, (out_dim,)))

    return init, lambda params, x, **_: jnp.dot(x, params[0]) + params[1]


def _convolution(
    operation: Callable[..., Array],
    dimension_numbers: tuple[str, str, str],
    out_chan: int,
    filter_shape: Shape,
    strides: Shape | None = None,
    padding: Any = "VALID",
    W_init: Any = None,
    b_init: Any = None,
) -> Layer:
    image, kernel, result = dimension_numbers
    strides = strides or (1,) * len(filter_shape)

    def apply(params: Any, x: Array, **_: Any) -> Array:
        weights, bias = params
        return operation(x, weights, strides, padding, dimension_numbers=dimension_numbers) + bias

    def init(key: Array, shape: Shape) -> Any:
        for_weights, for_bias = random.split(key)
        channels, window = {"O": out_chan, "I": shape[image.index("C")]}, iter(filter_shape)
        lengths = [channels[axis] if axis in channels else next(window) for axis in kernel]
        make = W_init or glorot_normal(kernel.index("I"), kernel.index("O"))
        bias_shape = tuple(out_chan if axis == "C" else 1 for axis in result)
        params = make(for_weights, tuple(lengths)), (b_init or normal(1e-6))(for_bias, bias_shape)
        return _shape_after(functools.partial(apply, params), shape), params

    return init, apply


def _described(doc: str, layer: Callable[..., Layer], *first: Any) -> Callable[..., Layer]:
    """`layer`, with its first arguments given."""
    bound = functools.partial(layer, *first)
    bound.__doc__ = doc
    return bound


GeneralConv = _described(
    """A convolution with `out_chan` filters of `filter_shape`, and a bias for each.

    `dimension_numbers`, `strides` and `padding` are as in `lax.conv_general_dilated`. `W_init` and
    `b_init` are the initializers of the filters and of the bias.
    """,
    _convolution,
    lax.conv_general_dilated,
)
GeneralConvTranspose = _described(
    "`GeneralConv`, with `lax.conv_transpose` as its operation.", _convolution, lax.conv_transpose
)
_IMAGES, _SEQUENCES = ("NHWC", "HWIO", "NHWC"), ("NHC", "HIO", "NHC")
Conv = _described("`GeneralConv` for (batch, height, width, channels).", GeneralConv, _IMAGES)
ConvTranspose = _described(
    "`GeneralConvTranspose` for (batch, height, width, channels).", GeneralConvTranspose, _IMAGES
)
Conv1DTranspose = _described(
    "`GeneralConvTranspose` for (batch, length, channels).", GeneralConvTranspose, _SEQUENCES
)


def _pooling(
    kind: str,
    window_shape: Shape,
    strides: Shape | None = None,
    padding: str = "VALID",
    spec: str | None = None,
) -> Layer:
    spec = spec or "N" + "_" * len(window_shape) + "C"

    def spread(lengths: Sequence[int]) -> Shape:
        remaining = iter(lengths)
        return tuple(1 if axis in "NC" else next(remaining) for axis in spec)

    geometry = spread(window_shape), spread(strides or [1] * len(window_shape)), padding

    def pool(x: Array) -> Array:
        if kind == "max":
            return lax.reduce_window(x, -math.inf, lax.max, *geometry)
        total = lambda x: lax.reduce_window(x, 0.0, lax.add, *geometry)
        return total(x) if kind == "sum" else total(x) / total(jnp.ones_like(x))

    return _fixed(pool, functools.partial(_shape_after, pool))


_POOLING = """The {} of each window of `window_shape`, at `strides` that default to 1.

`padding` is "VALID" or "SAME". `spec` names the axes, with N for the batch and C for the channels,
which by default come first and last.
"""
MaxPool, SumPool, AvgPool = (
    _described(_POOLING.format(kind), _pooling, kind) for kind in ("max", "sum", "mean")
)


def BatchNorm(
    axis: int | Shape = (0, 1, 2),
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
    beta_init: Any = zeros,
    gamma_init: Any = ones,
) -> Layer:
    """Standardizes over `axis` by the batch's own statistics, then scales and shifts.

    `epsilon` is added to the variance. `center` and `scale` say whether there is a learned shift
    and scale, which start from `beta_init` and `gamma_init`.
    """
    axes = (axis,) if isinstance(axis, int) else tuple(axis)

    def init(key: Array, shape: Shape) -> Any:
        pooled = normalize_axes(axes, len(shape))
        kept = tuple(length for n, length in enumerate(shape) if n not in pooled)
        parts = zip((center, scale), (beta_init, gamma_init), random.split(key))
        return shape, tuple(make(part, kept) if wanted else () for wanted, make, part in parts)

    def apply(params: Any, x: Array, **_: Any) -> Array:
        z = standardize(x, axes, epsilon=epsilon)
        z = z * jnp.expand_dims(params[1], axes) if scale else z
        return z + jnp.expand_dims(params[0], axes) if center else z

    return init, apply


def Dropout(rate: float, mode: str = "train") -> Layer:
    """Keeps each element with the probability `rate`. Its `apply` needs the keyword `rng`.

    The kept elements are divided by `rate`. Unless `mode` is "train", it changes nothing.
    """

    def apply(params: Any, x: Array, rng: Array | None = None, **_: Any) -> Array:
        if rng is None:
            raise ValueError(located("Dropout needs a key.", "Call apply(params, x, rng=key)."))
        return (
            jnp.where(random.bernoulli(rng, rate, x.shape), x / rate, 0) if mode == "train" else x
        )

    return Identity[0], apply


def _keys(rng: Array | None, count: int) -> Any:
    return [None] * count if rng is None else random.split(rng, count)


def serial(*layers: Layer) -> Layer:
    """The layers, one after another."""

    def init(key: Array, shape: Any) -> Any:
        params = []
        for layer in layers:
            key, own = random.split(key)
            shape, made = layer[0](own, shape)
            params.append(made)
        return shape, params

    def apply(params: Any, x: Any, rng: Array | None = None, **kwargs: Any) -> Any:
        for layer, own, key in zip(layers, params, _keys(rng, len(layers)), strict=True):
            x = layer[1](own, x, rng=key, **kwargs)
        return x

    return init, apply


def parallel(*layers: Layer) -> Layer:
    """Each layer on its own entry of a list of inputs."""

    def init(key: Array, shapes: Any) -> Any:
        triples = zip(layers, _keys(key, len(layers)), shapes, strict=True)
        return tuple(zip(*(layer[0](own, shape) for layer, own, shape in triples)))

    def apply(params: Any, xs: Any, rng: Array | None = None, **kwargs: Any) -> Any:
        rows = zip(layers, params, xs, _keys(rng, len(layers)), strict=True)
        return [layer[1](own, x, rng=key, **kwargs) for layer, own, x, key in rows]

    return init, apply


def shape_dependent(make_layer: Callable[[Shape], Layer]) -> Layer:
    """The layer that `make_layer` gives for the input's shape."""
    init = lambda key, shape: make_layer(shape)[0](key, shape)
    return init, lambda params, x, **kwargs: make_layer(x.shape)[1](params, x, **kwargs)

"""Layers as pure functions of their inputs and weights."""

import math
from typing import Any

import functrace.numpy as jnp
from functrace import lax, random
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import located
from functrace.lax._arguments import integer_array
from functrace.nn._activations import silu
from functrace.nn._arguments import Axes, check_number, count, widened
from functrace.numpy._elementwise import inexact
from functrace.primitives.elementary import widening_halves
from functrace.primitives.indexed import gather
from functrace.primitives.movement import require_shapes
from functrace.primitives.operators import promote
from functrace.primitives.pointwise import converted

__all__ = ["bias_add", "conv1d", "dropout", "embedding", "linear", "swiglu", "tied_embeddings"]


def bias_add(x: ArrayLike, bias: ArrayLike) -> Array:
    """x + bias, with one bias for each position along the last axis."""
    axes = Axes()
    x = axes.check(x, "x", "... features")
    return x + jnp.broadcast_to(axes.check(bias, "bias", "features"), jnp.shape(x))


def linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Array:
    """x @ weight.T + bias, for a `weight` of shape (outputs, inputs)."""
    axes = Axes()
    y = axes.check(x, "x", "... inputs") @ axes.check(weight, "weight", "outputs inputs").T
    return y if bias is None else bias_add(y, axes.check(bias, "bias", "outputs"))


def embedding(table: ArrayLike, ids: ArrayLike) -> Array:
    """The row of `table` for each integer in `ids`.

    An id outside the table, a negative one included, gives a row of NaN and no gradient.
    """
    (table,) = inexact(Axes().check(table, "table", "rows features"))
    ids = integer_array(ids, "`ids`")
    # A gather reads 0 outside its operand, so this marks the good ids, whatever their type.
    inside = gather(jnp.ones(len(table), bool), ids)
    return jnp.where(inside[..., None], gather(table, ids), math.nan)


def tied_embeddings(x: ArrayLike, table: ArrayLike) -> Array:
    """The logits x @ table.T: an output layer that shares its weights with `embedding`."""
    axes = Axes()
    return linear(axes.check(x, "x", "... features"), axes.check(table, "table", "rows features"))


def swiglu(gate: ArrayLike, value: ArrayLike) -> Array:
    """silu(gate) * value, for two arrays of one shape."""
    axes = Axes()
    operands = inexact(axes.check(gate, "gate", "..."), axes.check(value, "value", "..."))
    return widening_halves(lambda gate, value: silu(gate) * value)(*operands)


def dropout(key: ArrayLike, x: ArrayLike, rate: ArrayLike, *, training: bool = True) -> Array:
    """Zero each element with probability `rate`, and divide the others by 1 - rate.

    Outside `training` this is the identity, and `key` is not used.
    """
    known = check_number(rate, "rate", lambda p: 0 <= p < 1, "at least 0 and below 1")
    x = as_array(x, "The argument `x`")
    if not training or known == 0:
        return x
    (values,), dtype = widened("dropout", x)
    share = jnp.asarray(1 - rate, values.dtype)  # type: ignore[operator]
    return converted(jnp.where(random.bernoulli(key, share, x.shape), values / share, 0), dtype)


def _padding(padding: Any) -> tuple[int, int]:
    pair = padding if isinstance(padding, (tuple, list)) else (padding, padding)
    if len(pair) != 2:
        raise ValueError(located(f"`padding` must be an integer or (left, right), not {padding}."))
    return count(pair[0], "padding", 0), count(pair[1], "padding", 0)


def conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: int = 1,
    padding: int | tuple[int, int] = 0,
    dilation: int = 1,
    groups: int = 1,
) -> Array:
    """y[o, n] = bias[o] + sum over c, k of weight[o, c, k] * x[c, n*stride + k*dilation - padding].

    `x` is (..., channels, length), with zeros beyond its ends, and `weight` is (outputs,
    channels / groups, taps). A `padding` of (dilation * (taps - 1), 0) makes the result causal.
    """
    axes, groups, dilation = Axes(), count(groups, "groups"), count(dilation, "dilation")
    signal, kernel = promote(
        axes.check(x, "x", "... channels length"),
        axes.check(weight, "weight", "outputs channels/groups taps"),
    )
    (outputs, share, taps), (*batch, channels, length) = kernel.shape, signal.shape
    require_shapes(
        share * groups == channels and outputs % groups == 0,
        f"`weight` ({kernel.type}) does not suit `x` ({signal.type}) with `groups` = {groups}.",
        "It must be (outputs, channels / groups, taps), and `groups` must divide the outputs too.",
    )
    ends, reach = _padding(padding), dilation * (taps - 1) + 1
    require_shapes(
        0 < reach <= length + sum(ends),
        f"`weight` spans {reach} positions, but `x` has {length + sum(ends)} with its `padding`.",
    )
    rows = signal.reshape(math.prod(batch), channels, length)
    options: Any = {"rhs_dilation": [dilation], "feature_group_count": groups}
    y = lax.conv_general_dilated(rows, kernel, [count(stride, "stride")], [ends], **options)
    y = y if bias is None else y + axes.check(bias, "bias", "outputs")[None, :, None]
    return y.reshape(*batch, *y.shape[1:])

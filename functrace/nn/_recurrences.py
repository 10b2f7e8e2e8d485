"""Sequence layers that carry a state of fixed size, and so cost time linear in the length.

Both walk the sequence a chunk at a time. Reverse mode keeps one state for each chunk, and computes
the rest of the chunk again.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import functrace.numpy as jnp
from functrace import lax
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.core.types import ceil_div
from functrace.nn._arguments import Axes, widened
from functrace.primitives.movement import positions
from functrace.primitives.pointwise import converted
from functrace.transforms.control_flow.checkpoint import checkpoint

__all__ = ["gated_delta_net", "selective_scan"]

_CHUNK = 32
Advance = Callable[[Array, Sequence[Array]], tuple[Array, Array]]


def _in_chunks(
    advance: Advance, state: Array, inputs: Sequence[Array], axis: int
) -> tuple[Array, Array]:
    """Apply `advance(state, chunk) -> (state, outputs)` along the time `axis` of the inputs.

    Time comes first in a chunk. The last is padded with zeros, which must leave the state alone.
    """
    inputs = [jnp.moveaxis(x, axis, 0) for x in inputs]
    time = len(inputs[0])
    chunks = max(ceil_div(time, _CHUNK), 1)
    size = max(ceil_div(time, chunks), 1)

    def chunked(x: Array) -> Array:
        padded = jnp.pad(x, [(0, chunks * size - time)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(chunks, size, *x.shape[1:])

    if 0 < time <= _CHUNK:
        state, outputs = advance(state, inputs)
    else:
        state, outputs = lax.scan(checkpoint(advance), state, [chunked(x) for x in inputs])
        outputs = lax.collapse(outputs, 0, 2)[:time]
    return jnp.moveaxis(outputs, 0, axis), state


def _initial(state: Array | None, shape: Sequence[int], dtype: Any) -> Array:
    return jnp.zeros(shape, dtype) if state is None else converted(state, dtype)


def selective_scan(
    x: ArrayLike,
    delta: ArrayLike,
    A: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    D: ArrayLike | None = None,
    *,
    state: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Mamba's state-space layer (Gu and Dao, 2023). Returns y and the last state h.

        h[t] = exp(delta[t] * A) * h[t - 1] + delta[t] * B[t] * x[t]
        y[t] = C[t] . h[t] + D * x[t]

    `x` and the positive `delta` are (..., time, channels), the negative `A` is (channels, states),
    `B` and `C` are (..., time, states), and `D` is (channels,). `state` is (..., channels, states)
    and defaults to zeros. It is kept in float32 or wider.
    """
    axes = Axes()
    (values, steps, rates, writes, reads, skip), dtype = widened(
        "selective_scan",
        axes.check(x, "x", "... time channels"),
        axes.check(delta, "delta", "... time channels"),
        axes.check(A, "A", "channels states"),
        axes.check(B, "B", "... time states"),
        axes.check(C, "C", "... time states"),
        axes.optional(D, "D", "channels"),
    )
    given = axes.optional(state, "state", "... channels states")
    start = _initial(given, (*axes["..."], *rates.shape), values.dtype)
    # With the channels last, vectors run along the long axis and the sum over states is vertical.
    start = start.mT
    rates = jnp.broadcast_to(rates.T, start.shape)

    @checkpoint
    def step(h: Array, inputs: Sequence[Array]) -> tuple[Array, Array]:
        value, size, write, read = inputs
        decay = jnp.exp(size[..., None, :] * rates)
        h = decay * h + write[..., None] * (size * value)[..., None, :]
        return h, (read[..., None] * h).sum(-2)

    advance = lambda h, chunk: lax.scan(step, h, chunk)
    y, last = _in_chunks(advance, start, [values, steps, writes, reads], len(axes["..."]))
    y = y if skip is None else y + jnp.broadcast_to(skip, y.shape) * values
    return converted(y, dtype), last.mT


def _unit_lower_inverse(a: Array) -> Array:
    """The inverse of I plus the part of `a` below its diagonal, from products that a loop can hold.

    The inverse of [[P, 0], [R, Q]] is [[P', 0], [-Q' R P', Q']], so each round doubles the size of
    the diagonal blocks that are inverted.
    """
    row, column = jnp.indices(a.shape[-2:], sparse=True)
    corners = lambda level: jnp.where((row > column) & ((row ^ column) >> level == 1), a, 0)
    inverse = jnp.where(row == column, 1, -corners(0))
    for level in range(1, (a.shape[-1] - 1).bit_length()):
        inverse = inverse - inverse @ corners(level) @ inverse
    return inverse


def _delta_rule_chunk(state: Array, chunk: Sequence[Array]) -> tuple[Array, Array]:
    """Many steps of the gated delta rule at once, as matrix products (Yang et al., 2024).

    What a step writes depends linearly on what the earlier ones wrote, so one triangular system
    gives all the writes.
    """
    q, k, v, g, beta = (jnp.moveaxis(x, 0, -2) for x in chunk)
    row, column = jnp.indices((g.shape[-2],) * 2, sparse=True)
    # Each span is summed by itself: a difference of running sums would cancel, or be inf - inf.
    spans = jnp.cumsum(jnp.where(row > column, g, 0), -2)
    between = jnp.where(row >= column, jnp.exp(spans), 0)  # the decay from step j to step i
    since_start = jnp.exp(jnp.cumsum(g, -2))
    overlaps = beta * between * (k @ k.mT)
    errors = beta * (v - since_start * (k @ state))
    writes = _unit_lower_inverse(overlaps) @ errors
    outputs = since_start * (q @ state) + (between * (q @ k.mT)) @ writes
    state = since_start[..., -1:, :] * state + (between[..., -1, :, None] * k).mT @ writes
    return state, jnp.moveaxis(outputs, -2, 0)


def gated_delta_net(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    log_decay: ArrayLike,
    beta: ArrayLike,
    *,
    state: ArrayLike | None = None,
    scale: float | None = None,
) -> tuple[Array, Array]:
    """Linear attention by the gated delta rule. Returns the outputs and the last state S.

        S = exp(log_decay[t]) * S
        S = S + beta[t] * outer(key[t], value[t] - S.T @ key[t])
        output[t] = scale * S.T @ query[t]

    `query` and `key` are (..., time, heads, keys) and usually of unit length. `value` is
    (..., time, heads, values), and `log_decay` <= 0 and `beta` are (..., time, heads). `scale`
    defaults to keys**-0.5. `state` is (..., heads, keys, values) and defaults to zeros. It is kept
    in float32 or wider.
    """
    axes = Axes()
    (q, k, v, g, rate), dtype = widened(
        "gated_delta_net",
        axes.check(query, "query", "... time heads keys"),
        axes.check(key, "key", "... time heads keys"),
        axes.check(value, "value", "... time heads values"),
        axes.check(log_decay, "log_decay", "... time heads"),
        axes.check(beta, "beta", "... time heads"),
    )
    given = axes.optional(state, "state", "... heads keys values")
    start = _initial(given, (*axes["..."], axes["heads"], axes["keys"], axes["values"]), q.dtype)
    q = q * (1 / math.sqrt(max(axes["keys"], 1)) if scale is None else scale)
    inputs = [q, k, v, g[..., None], rate[..., None]]
    # A chunk's products would take a NaN to earlier steps, so it is left out and put back after.
    sound = [*map(jnp.isfinite, inputs[:3]), inputs[3] < math.inf, jnp.isfinite(inputs[4])]
    inputs = [jnp.where(flags, x, 0) for flags, x in zip(sound, inputs)]
    outputs, last = _in_chunks(_delta_rule_chunk, start, inputs, len(axes["..."]))
    writes = sound[1].all(-1, keepdims=True) & sound[2] & sound[3] & sound[4]
    times = positions(writes.shape, writes.ndim - 3)
    spoiled = times.min(-3, keepdims=True, where=~writes, initial=axes["time"])
    outputs = jnp.where((times < spoiled) & sound[0].all(-1, keepdims=True), outputs, math.nan)
    last = jnp.where(spoiled.swapaxes(-3, -2) == axes["time"], last, math.nan)
    return converted(outputs, dtype), last

"""Shuffling, and choosing among alternatives."""

import math
import operator

import functrace.numpy as jnp
from functrace import lax
from functrace.core import dtypes
from functrace.core.array import Array, ConcreteArray
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import CheckError, located
from functrace.numpy._arguments import normalize_axis
from functrace.primitives.moments import binary_scale
from functrace.primitives.movement import replaced
from functrace.primitives.operators import promote
from functrace.random._basic import (
    bits_for,
    gumbel,
    randint,
    sample_shape,
    unit_interval,
    within_gap,
)
from functrace.random._keys import ShapeLike, as_shape, bits, hashes, subkeys
from functrace.transforms.control_flow.callbacks import call_unless

__all__ = ["categorical", "choice", "permutation"]

_MANY_ITEMS = (
    2**16
)  # beyond this, float32 variates and running totals are too coarse to pick fairly
_LARGE_LOGIT = 256  # beyond this, noise that is added loses digits


def _shuffled(key: ArrayLike, x: Array, axis: int) -> Array:
    # Ties among 32-bit sort keys keep their order, so sort until size**3 outcomes are told apart.
    size = x.size if isinstance(x.size, int) else 2**31  # the most that a symbolic one can be
    for _ in range(math.ceil(3 * math.log(max(size, 1)) / math.log(2**32 - 1))):
        key, this_round = subkeys(key)
        order = jnp.argsort(bits(this_round, x.shape, dtypes.uint32), axis=axis)
        x = jnp.take_along_axis(x, order, axis)
    return x


def permutation(key: ArrayLike, x: ArrayLike, axis: int = 0, independent: bool = False) -> Array:
    """`x` shuffled along an axis, or a shuffled `arange(x)` if it is an integer.

    With `independent`, each line along the axis gets its own order.

    >>> ft.random.permutation(ft.random.key(0), 6)
    Array([0, 1, 5, 4, 3, 2], dtype=int32)
    """
    x = as_array(x, "The argument `x` of permutation")
    x = x if x.ndim else jnp.arange(operator.index(x))
    axis = normalize_axis(axis, x.ndim)
    if independent or x.ndim == 1:
        return _shuffled(key, x, axis)
    return jnp.take(x, _shuffled(key, jnp.arange(x.shape[axis]), 0), axis)


def _best(scores: Array, count: int) -> Array:
    """The places of the `count` highest scores along the first axis, best first."""
    if count > len(scores):
        problem = f"Cannot draw {count} of {len(scores)} items without replacement."
        raise ValueError(located(problem, "Draw fewer, or pass replace=True."))
    return jnp.argsort(-scores, axis=0)[:count]


def _require_weights(weights: Array, needed: int, replace: bool) -> None:
    def fail(possible: Array) -> None:
        problem = f"This choice needs {needed} items of positive probability"
        raise CheckError(located(f"{problem}, but `p` has {int(possible)}."))

    if isinstance(weights, ConcreteArray):
        if not ((weights >= 0) & (weights < math.inf)).all():
            raise ValueError(located("The argument `p` of choice must be finite and not negative."))
    elif replace or not needed:
        return
    possible = (weights > 0).sum()
    call_unless(possible >= needed, fail, (possible,), {})


def _inverted(key: ArrayLike, weights: Array, shape: tuple[int, ...]) -> Array:
    """Where uniform variates fall among the running totals of the weights."""
    unit = unit_interval(words := hashes(key, shape, bits_for(weights.dtype)), weights.dtype)
    if weights.dtype == dtypes.float32 and len(weights) > _MANY_ITEMS:
        weights = weights.astype(dtypes.float64)
        unit = jnp.minimum(
            unit.astype(weights.dtype) + within_gap(key, words, weights.dtype), 1 - 2**-53
        )
    weights = lax.stop_gradient(weights) / binary_scale(weights, [0])
    # Totals that are summed in blocks may rise by rounding alone, at an item of no weight.
    totals = lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights), 0))
    return jnp.searchsorted(totals, totals[-1] * (1 - unit))


def choice(
    key: ArrayLike,
    a: ArrayLike,
    shape: ShapeLike = (),
    replace: bool = True,
    p: ArrayLike | None = None,
    axis: int = 0,
    mode: str | None = None,
) -> Array:
    """Items of `a` along an axis, or of `arange(a)`, drawn with probabilities in proportion to `p`.

    The axes of `shape` take the place of `axis`. `p` has a weight for each item, and without it all
    are equally likely. With `replace=False` no item is drawn twice.

    `mode` is that of `gumbel`, which serves weighted draws without replacement. Unlike in JAX, a
    `p` with too few positive items raises `CheckError`, a `ValueError`. A traced `p` is checked
    only with `replace=False`, when the program runs, at the cost of a `debug.check`.

    >>> ft.random.choice(ft.random.key(0), jnp.array([10, 20, 30]), (4,), p=jnp.array([0, 1, 1]))
    Array([20, 20, 30, 30], dtype=int32)
    """
    items, shape = as_array(a, "The argument `a` of choice"), as_shape(shape)
    axis = normalize_axis(axis, items.ndim) if items.ndim else 0
    size, count = items.shape[axis] if items.ndim else operator.index(items), math.prod(shape)
    if count and size <= 0 or not replace and count > size:
        problem = f"Cannot draw {count} of {size} items with replace={replace}."
        raise ValueError(located(problem))
    if p is None:
        picks = randint(key, shape, 0, size) if replace else permutation(key, size)[:count]
    else:
        (weights,) = promote(p, to=lambda dtype: dtypes.widened(dtypes.to_inexact(dtype)))
        if weights.shape != (size,):
            problem = f"The argument `p` of choice must have shape ({size},), not {weights.shape}."
            raise ValueError(located(problem))
        _require_weights(weights, min(count, 1) if replace else count, replace)
        if replace:
            picks = _inverted(key, weights, shape)
        else:
            picks = _best(gumbel(key, (size,), weights.dtype, mode) + jnp.log(weights), count)
    picks = picks.reshape(shape)
    return jnp.take(items, picks, axis) if items.ndim else picks.astype(int)


def categorical(
    key: ArrayLike,
    logits: ArrayLike,
    axis: int = -1,
    shape: ShapeLike | None = None,
    replace: bool = True,
    mode: str | None = None,
) -> Array:
    """Indices along `axis`, drawn with probabilities `softmax(logits, axis)`.

    `logits` are logarithms of probabilities, up to a constant; -inf is never drawn while a finite
    one remains. The other axes of `logits` must broadcast to `shape`, whose extra leading axes
    count the draws. With `replace=False` those draws are distinct. `mode` is that of `gumbel`.
    Unlike in JAX, 16-bit logits give the draws of their float32 values.

    >>> logits = jnp.log(jnp.array([[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]))
    >>> ft.random.categorical(ft.random.key(0), logits)
    Array([1, 2], dtype=int32)
    """
    logits = as_array(logits, "The argument `logits` of categorical")
    logits = logits.astype(dtypes.widened(logits.dtype))
    axis = normalize_axis(axis, logits.ndim)
    shape = sample_shape("categorical", shape, replaced(logits.shape, axis))
    if logits.dtype in dtypes.FLOATING and logits.size:
        peak = logits.max(axis, keepdims=True)
        logits = logits - jnp.where((abs(peak) > _LARGE_LOGIT) & jnp.isfinite(peak), peak, 0)
    extra = len(shape) - (logits.ndim - 1)
    full = (*shape[extra : extra + axis], logits.shape[axis], *shape[extra + axis :])
    if replace:
        noise = gumbel(key, (*shape[:extra], *full), logits.dtype, mode)
        return jnp.argmax(noise + logits, axis=extra + axis)
    scores = jnp.moveaxis(logits + gumbel(key, full, logits.dtype, mode), axis, 0)
    return _best(scores, math.prod(shape[:extra])).reshape(shape)

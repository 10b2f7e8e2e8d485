"""What a model's logits are for: a loss in training, and a token in generation."""

import math

import functrace.numpy as jnp
from functrace import lax, random
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.nn._arguments import Axes, check_number, count, widened
from functrace.nn._arrays import log_softmax, softmax
from functrace.primitives.movement import positions, require_shapes
from functrace.primitives.pointwise import converted

__all__ = ["cross_entropy", "sample_logits"]


def _scores(logits: ArrayLike, axes: Axes) -> Array:
    scores = axes.check(logits, "logits", "... classes")
    require_shapes(axes["classes"] > 0, f"`logits` ({scores.type}) has no classes.")
    return scores


def cross_entropy(logits: ArrayLike, targets: ArrayLike) -> Array:
    """-sum(targets * log_softmax(logits)) over the last axis: one loss for each row.

    `targets` holds an integer label for each row, or floats in the shape of `logits`. A class of
    probability 0 adds nothing, even if its logit is -inf. A label out of range gives NaN.
    """
    axes = Axes()
    scores, targets = _scores(logits, axes), as_array(targets, "The argument `targets`")
    if targets.dtype in dtypes.INTEGER:
        (scores,), dtype = widened("cross_entropy", scores)
        labels = axes.check(targets, "targets", "...")
        labels = converted(labels, dtypes.int64 if labels.itemsize == 8 else dtypes.int32)
        # A select fuses with the softmax in both passes, where a gather's gradient would not.
        chosen = positions(scores.shape, scores.ndim - 1) == labels[..., None]
        losses = jnp.where(chosen, -log_softmax(scores), 0).sum(-1)
        known = (labels >= 0) & (labels < axes["classes"])
        return converted(jnp.where(known, losses, math.nan), dtype)
    shares = axes.check(targets, "targets", "... classes")
    (scores, shares), dtype = widened("cross_entropy", scores, shares)
    logs = log_softmax(scores)
    logs = jnp.where((shares == 0) & (logs == -math.inf), 0, logs)
    return converted((shares * -logs).sum(-1), dtype)


def _nucleus(scores: Array, top_p: ArrayLike) -> Array:
    """Falling scores, with -inf after the shortest prefix whose probability reaches `top_p`."""
    shares = softmax(scores)
    earlier = jnp.cumulative_sum(shares[..., :-1], axis=-1, include_initial=True)
    # Rounding can take the sum to 1 before the last token, which a `top_p` of 1 must still keep.
    return jnp.where((earlier < top_p) | (as_array(top_p) >= 1), scores, -math.inf)


def sample_logits(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: int | None = None,
    top_p: ArrayLike | None = None,
) -> Array:
    """Draw a token for each row of `logits`, whose last axis is the vocabulary.

    The logits are divided by `temperature`; 0 means the likeliest token. Then the `top_k` greatest
    are kept, the lower index winning a tie, and of those the fewest whose probability reaches
    `top_p`. `temperature` and `top_p` may be traced.
    """
    (scores,), _ = widened("sample_logits", _scores(logits, Axes()))
    check_number(temperature, "temperature", lambda t: 0 <= t < math.inf, "finite and at least 0")
    if top_p is not None:
        check_number(top_p, "top_p", lambda p: 0 < p <= 1, "above 0 and at most 1")
    tokens, vocabulary = None, scores.shape[-1]
    if top_k is not None or top_p is not None:
        kept = vocabulary if top_k is None else min(count(top_k, "top_k"), vocabulary)
        scores, tokens = lax.top_k(scores, kept)
    heat, peak = jnp.asarray(temperature, scores.dtype), scores.max(-1, keepdims=True)
    scaled = jnp.where(scores == peak, 0, (scores - peak) / heat)  # no overflow, however cold
    scaled = scaled if top_p is None else _nucleus(scaled, top_p)
    places = jnp.where(heat > 0, random.categorical(key, scaled), scores.argmax(-1))
    if tokens is None:
        return places
    return jnp.take_along_axis(tokens, places[..., None], -1)[..., 0].astype(places.dtype)

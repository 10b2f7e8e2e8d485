"""Losses under optax's names. Each gives one value for each example, and does not average them."""

import math
from typing import Any

from functrace import lax, nn
from functrace import numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.errors import ShapeError, located
from functrace.numpy._arguments import normalize_axes
from functrace.optim._norms import length
from functrace.optim._precision import narrowed, widened
from functrace.primitives.elementary import widening_halves
from functrace.primitives.operators import promote

__all__ = [
    "cosine_similarity",
    "huber_loss",
    "l2_loss",
    "sigmoid_binary_cross_entropy",
    "smooth_labels",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
    "squared_error",
]


def _floats(x: Any, name: str) -> Array:
    x = jnp.asarray(x)
    if x.dtype in dtypes.COMPLEX:
        raise TypeError(located(f"{name} must be real, not {x.dtype}."))
    return x if x.dtype in dtypes.FLOATING else x.astype(float)


def _errors(predictions: Any, targets: Any) -> Array:
    return jnp.asarray(predictions if targets is None else predictions - targets)


def _matched_errors(predictions: Any, targets: Any) -> Array:
    if targets is not None and jnp.shape(predictions) != jnp.shape(targets):
        shapes = f"{jnp.shape(predictions)}, but targets has {jnp.shape(targets)}"
        raise ShapeError(located(f"predictions has the shape {shapes}."))
    return _errors(predictions, targets)


def squared_error(predictions: Any, targets: Any = None) -> Array:
    """(predictions - targets)². The shapes must agree, since broadcasting here is a mistake."""
    return _matched_errors(predictions, targets) ** 2


def l2_loss(predictions: Any, targets: Any = None) -> Array:
    """(predictions - targets)² / 2 for each element. `targets` defaults to zeros."""
    errors = _matched_errors(predictions, targets)
    return 0.5 * errors * errors


def huber_loss(predictions: Any, targets: Any = None, *, delta: Any = 1.0) -> Array:
    """e² / 2 for an error e up to `delta` in size, and delta * (|e| - delta / 2) beyond.

    The error is `predictions - targets`, or `predictions` alone. The losses are not summed.
    """
    size = jnp.abs(_errors(predictions, targets))
    quadratic = jnp.where(size <= delta, size, delta)
    return quadratic * (size - 0.5 * quadratic)


def _surprise(labels: Any, logs: Array) -> Array:
    """-labels * logs. What never happens adds nothing, even if it is held to be impossible."""
    return labels * jnp.where((labels == 0) & (logs == -math.inf), 0, -logs)


def sigmoid_binary_cross_entropy(logits: Any, labels: Any) -> Array:
    """-y log σ(z) - (1 - y) log σ(-z), for labels y from 0 to 1."""
    logits = _floats(logits, "logits")
    labels = jnp.asarray(labels, logits.dtype)
    return _surprise(labels, nn.log_sigmoid(logits)) + _surprise(
        1 - labels, nn.log_sigmoid(-logits)
    )


def softmax_cross_entropy(logits: Any, labels: Any, axis: Any = -1, where: Any = None) -> Array:
    """-Σ labels * log_softmax(logits), over the classes that `where` keeps."""
    logs = nn.log_softmax(widened(logits), axis, where)
    logs = logs if where is None else jnp.where(where, logs, 0)
    return narrowed(_surprise(widened(labels), logs).sum(axis, where=where), logits, labels)


def softmax_cross_entropy_with_integer_labels(
    logits: Any, labels: Any, axis: int = -1, where: Any = None
) -> Array:
    """-log_softmax(logits) at each label. It is 0 where `where` keeps no class.

    The classes lie along `axis`, and `labels` has the other axes. The losses are not summed.
    """
    logits, labels = _floats(logits, "logits"), jnp.asarray(labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        problem = f"labels must be integers, not {labels.dtype}."
        raise TypeError(located(problem, "For distributions, use softmax_cross_entropy."))
    if labels.ndim != logits.ndim - 1:
        problem = f"labels must have one axis fewer than logits, {logits.shape}"
        raise ShapeError(located(f"{problem}, but has the shape {labels.shape}."))
    if where is not None and jnp.ndim(where) != logits.ndim:
        where = jnp.expand_dims(where, axis)
    scores = widened(logits)
    at_labels = jnp.take_along_axis(scores, jnp.expand_dims(labels, axis), axis).squeeze(axis)
    if where is not None:
        scores = jnp.where(
            where, scores, jnp.where(jnp.any(where, axis, keepdims=True), -math.inf, 0)
        )
    # The peak cancels first, since beside it the logarithm would be rounded off.
    peak = lax.stop_gradient(scores).max(axis, keepdims=True)
    losses = jnp.log(jnp.exp(scores - peak).sum(axis)) + (peak.squeeze(axis) - at_labels)
    return narrowed(losses if where is None else jnp.where(jnp.any(where, axis), losses, 0), logits)


def smooth_labels(labels: Any, alpha: Any, *, axis: int = -1) -> Array:
    """Mix one-hot labels with a share `alpha` of the uniform distribution."""
    return (1 - alpha) * jnp.asarray(labels) + alpha / jnp.shape(labels)[axis]


def cosine_similarity(
    predictions: Any, targets: Any, *, epsilon: Any = 0.0, axis: Any = -1
) -> Array:
    """The cosine of the angle between vectors, whose squared lengths are at least `epsilon`."""

    def unit(x: Array) -> Array:
        axes = tuple(normalize_axes(axis, x.ndim))
        count = float(max(math.prod(x.shape[n] for n in axes), 1))
        size = jnp.maximum(length([x], axes, count), (epsilon / count) ** 0.5)
        return x / jnp.expand_dims(size, axes) * count**-0.5

    cosine = widening_halves(lambda x, y: (unit(x) * unit(y)).sum(axis))
    return cosine(*promote(_floats(predictions, "predictions"), _floats(targets, "targets")))

"""Losses under optax's names. Each gives one value for each example, and does not average them."""

from typing import Any

from functrace import nn
from functrace import numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.errors import ShapeError, located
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


def squared_error(predictions: Any, targets: Any = None) -> Array:
    """(predictions - targets)². The shapes must agree, since broadcasting here is a mistake."""
    if targets is not None and jnp.shape(predictions) != jnp.shape(targets):
        shapes = f"{jnp.shape(predictions)}, but targets has {jnp.shape(targets)}"
        raise ShapeError(located(f"predictions has the shape {shapes}."))
    return _errors(predictions, targets) ** 2


def l2_loss(predictions: Any, targets: Any = None) -> Array:
    """Half of `squared_error`."""
    return 0.5 * squared_error(predictions, targets)


def huber_loss(predictions: Any, targets: Any = None, *, delta: Any = 1.0) -> Array:
    """e² / 2 for an error e up to `delta` in size, and delta * (|e| - delta / 2) beyond."""
    size = jnp.abs(_errors(predictions, targets))
    return jnp.where(size <= delta, 0.5 * size * size, delta * (size - 0.5 * delta))


def sigmoid_binary_cross_entropy(logits: Any, labels: Any) -> Array:
    """-y log σ(z) - (1 - y) log σ(-z), for labels y from 0 to 1."""
    logits = _floats(logits, "logits")
    labels = jnp.asarray(labels, logits.dtype)
    return -labels * nn.log_sigmoid(logits) - (1 - labels) * nn.log_sigmoid(-logits)


def softmax_cross_entropy(logits: Any, labels: Any, axis: Any = -1, where: Any = None) -> Array:
    """-Σ labels * log_softmax(logits), over the classes that `where` keeps."""
    return -(labels * nn.log_softmax(logits, axis, where)).sum(axis, where=where)


def softmax_cross_entropy_with_integer_labels(
    logits: Any, labels: Any, axis: int = -1, where: Any = None
) -> Array:
    """-log_softmax(logits) at each label. It is 0 where `where` keeps no class."""
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        problem = f"labels must be integers, not {labels.dtype}."
        raise TypeError(located(problem, "For distributions, use softmax_cross_entropy."))
    if labels.ndim != logits.ndim - 1:
        problem = f"labels must have one axis fewer than logits, {logits.shape}"
        raise ShapeError(located(f"{problem}, but has the shape {labels.shape}."))
    if where is not None and jnp.ndim(where) != logits.ndim:
        where = jnp.expand_dims(where, axis)
    at_labels = jnp.take_along_axis(logits, jnp.expand_dims(labels, axis), axis).squeeze(axis)
    losses = nn.logsumexp(logits, axis, where=where) - at_labels
    return losses if where is None else jnp.where(jnp.any(where, axis), losses, 0)


def smooth_labels(labels: Any, alpha: Any, *, axis: int = -1) -> Array:
    """Mix one-hot labels with a share `alpha` of the uniform distribution."""
    return (1 - alpha) * jnp.asarray(labels) + alpha / jnp.shape(labels)[axis]


def cosine_similarity(
    predictions: Any, targets: Any, *, epsilon: Any = 0.0, axis: Any = -1
) -> Array:
    """The cosine of the angle between vectors, whose squared lengths are at least `epsilon`."""
    unit = lambda x: x / jnp.sqrt(jnp.maximum(jnp.sum(x * x, axis, keepdims=True), epsilon))
    cosine = widening_halves(lambda x, y: (unit(x) * unit(y)).sum(axis))
    return cosine(*promote(_floats(predictions, "predictions"), _floats(targets, "targets")))

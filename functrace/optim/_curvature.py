"""Estimates of an inverse Hessian from steps and the changes of gradient that they caused."""

from typing import NamedTuple

from functrace import lax
from functrace import numpy as jnp
from functrace.core.array import Array
from functrace.optim._vectors import Box, inner, largest


def unit_scale(gradient: Array) -> Array:
    """1 / |gradient|, without squaring anything very large or small. It is 1 for zero."""
    size = largest(gradient)
    return jnp.where(size > 0, 1 / size / jnp.sqrt(inner(gradient / size, gradient / size)), 1)


def free_gradient(x: Array, gradient: Array, box: Box | None) -> Array:
    """The gradient, less the elements that only press `x` against the box."""
    if box is None:
        return gradient
    return jnp.where(jnp.where(gradient > 0, x <= box.lower, x >= box.upper), 0, gradient)


def _balanced(step: Array, change: Array) -> tuple[Array, Array]:
    """BFGS ignores a factor common to a pair. This one keeps their products in range."""
    size = jnp.sqrt(largest(step)) * jnp.sqrt(largest(change))
    return step / size, change / size


def _weight(products: Array) -> Array:
    """1 / sᵀy from the products of their elements, or 0 unless sᵀy is positive beyond rounding."""
    total = products.sum(-1)
    positive = total > jnp.finfo(total.dtype).eps * jnp.abs(products).sum(-1)
    return jnp.where(positive, 1 / jnp.where(positive, total, 1), 0)


def _pressed(x: Array, gradient: Array, scale: Array, box: Box) -> tuple[Array, Array]:
    """Which elements a gradient step of this `scale` takes out of the box, and how far that is."""
    room = jnp.where(gradient > 0, box.lower, box.upper) - x
    # A little too far, so that rounding cannot leave one just short of its bound.
    return scale * jnp.abs(gradient) >= jnp.abs(room), room * (1 + 4 * jnp.finfo(x.dtype).eps)


class RecentPairs(NamedTuple):
    """L-BFGS: a ring of steps s and changes of gradient y. An empty place has the weight 0."""

    steps: Array
    changes: Array
    weights: Array  # 1 / sᵀy
    newest: Array
    scale: Array  # sᵀy / yᵀy of the newest pair, or 0 if there is none

    @classmethod
    def empty(cls, x: Array, size: int) -> "RecentPairs":
        zeros = lambda *shape: jnp.zeros(shape, x.dtype)
        rows, newest = (size, x.size), jnp.zeros((), jnp.int32)
        return cls(zeros(*rows), zeros(*rows), zeros(size), newest, zeros())

    def after(self, step: Array, change: Array) -> "RecentPairs":
        """Add a pair if sᵀy > 0. A step of zero shows that the estimate failed, and clears it."""
        moved = largest(step) > 0
        step, change = _balanced(step, change)
        weight = _weight(step * change)
        usable = weight > 0
        place = jnp.where(usable, (self.newest + 1) % len(self.weights), self.newest)
        put = lambda ring, new: ring.at[place].set(jnp.where(usable, new, ring[place]))
        scale = jnp.where(usable, 1 / (weight * inner(change, change)), self.scale)
        weights = jnp.where(moved, put(self.weights, weight), 0)
        steps, changes = put(self.steps, step), put(self.changes, change)
        return RecentPairs(steps, changes, weights, place, jnp.where(moved, scale, 0))

    def times(self, vector: Array, scale: Array, free: Array | None = None) -> Array:
        """The two-loop recursion from `scale` times the identity, on the `free` elements alone."""
        weights, only_free = self.weights, lambda x: x if free is None else jnp.where(free, x, 0)
        if free is not None:
            weights = jnp.where(weights > 0, _weight(only_free(self.steps * self.changes)), 0)

        def remove(vector: Array, i: Array) -> tuple[Array, Array]:
            amount = weights[i] * inner(self.steps[i], vector)
            return only_free(vector - amount * self.changes[i]), amount

        def restore(vector: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
            i, amount = row
            amount -= weights[i] * inner(self.changes[i], vector)
            return only_free(vector + amount * self.steps[i]), None

        newest_first = (self.newest - jnp.arange(len(weights), dtype=jnp.int32)) % len(weights)
        vector, amounts = lax.scan(remove, only_free(vector), newest_first)
        return lax.scan(restore, scale * vector, (newest_first, amounts), reverse=True)[0]

    def direction(self, x: Array, gradient: Array, scale: Array, box: Box | None) -> Array:
        """The quasi-Newton step, for an estimate that starts from `scale` times the identity.

        This is Bertsekas's two-metric projection. An element that a plain gradient step would take
        out of the box goes to its bound, and the recursion runs on the others.
        """
        if box is None:
            return -self.times(gradient, scale)
        held, to_bound = _pressed(x, gradient, scale, box)
        return jnp.where(held, to_bound, -self.times(gradient, scale, ~held))


class DenseInverse(NamedTuple):
    """BFGS: the whole matrix, which is meaningful once `scale` is positive. It may be the wider."""

    matrix: Array
    scale: Array

    @classmethod
    def empty(cls, x: Array) -> "DenseInverse":
        return cls(jnp.eye(x.size, dtype=x.dtype), jnp.zeros((), x.dtype))

    def after(self, step: Array, change: Array) -> "DenseInverse":
        """As `RecentPairs.after`. The first pair also scales the identity that it updates."""
        moved = largest(step) > 0
        step, change = _balanced(step.astype(self.matrix.dtype), change.astype(self.matrix.dtype))
        weight = _weight(step * change)
        scale = 1 / (weight * inner(change, change))
        old = jnp.where(self.scale > 0, self.matrix, scale * jnp.eye(step.size, dtype=step.dtype))
        image = weight * inner(old, change)
        stretch = weight * (1 + inner(image, change)) * jnp.outer(step, step)
        new = old - (jnp.outer(step, image) + jnp.outer(image, step)) + stretch
        scale = jnp.where(weight > 0, scale.astype(self.scale.dtype), self.scale)
        return DenseInverse(jnp.where(weight > 0, new, self.matrix), jnp.where(moved, scale, 0))

    def direction(self, x: Array, gradient: Array, scale: Array, box: Box | None) -> Array:
        held, to_bound = (False, 0) if box is None else _pressed(x, gradient, scale, box)
        image = inner(self.matrix, jnp.where(held, 0, gradient).astype(self.matrix.dtype))
        free = jnp.where(self.scale > 0, image.astype(x.dtype), scale * gradient)
        return jnp.where(held, to_bound, -free)

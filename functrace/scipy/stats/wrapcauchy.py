"""The Cauchy distribution wrapped round the circle [0, 2 * pi]."""

import math

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.scipy.stats._family import exp_of, only, promoted

__all__ = ["logpdf", "pdf"]


@promoted
def logpdf(x: Array, c: Array) -> Array:
    """The logarithm of the density."""
    distance = (1 - c) ** 2 + 4 * c * jnp.sin(x / 2) ** 2
    inside = jnp.log((1 - c) * (1 + c) / (2 * math.pi * distance))
    return only(jnp.where((x < 0) | (x > 2 * math.pi), -math.inf, inside), (c > 0) & (c < 1))


pdf = exp_of(logpdf)

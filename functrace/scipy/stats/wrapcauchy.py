"""The Cauchy distribution wrapped round the circle [0, 2 * pi]."""

import math

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.scipy.stats._family import exp_of, only, promoted, restricted

__all__ = ["logpdf", "pdf"]


@promoted
def logpdf(x: Array, c: Array) -> Array:
    """The logarithm of the density."""
    distance = lambda x: (1 - c) ** 2 + 4 * c * jnp.sin(x / 2) ** 2
    form = lambda x: jnp.log((1 - c) * (1 + c) / (2 * math.pi * distance(x)))
    return only(restricted(form, x, (x < 0) | (x > 2 * math.pi), 0), (c > 0) & (c < 1))


pdf = exp_of(logpdf)

"""The von Mises distribution of angles, of density proportional to exp(kappa * cos(x))."""

import math

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.scipy import special
from functrace.scipy.stats._family import exp_of, only, promoted

__all__ = ["logpdf", "pdf"]


@promoted
def logpdf(x: Array, kappa: Array) -> Array:
    """The logarithm of the density."""
    scaled = -2 * kappa * jnp.sin(x / 2) ** 2 - jnp.log(2 * math.pi * special.i0e(kappa))
    return only(scaled, kappa >= 0)


pdf = exp_of(logpdf)

"""The von Mises distribution of angles, of density proportional to exp(kappa * cos(x))."""

import math

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.primitives.special import either
from functrace.scipy import special
from functrace.scipy.stats._family import exp_of, only, promoted

__all__ = ["logpdf", "pdf"]


@promoted
def logpdf(x: Array, kappa: Array) -> Array:
    """The logarithm of the density."""
    near = lambda kappa: special.i0(kappa) * jnp.exp(-kappa)  # i0e, without its kink at 0
    scaled = either(kappa < 0.25, kappa, near, special.i0e, 0.25)
    return only(-2 * kappa * jnp.sin(x / 2) ** 2 - jnp.log(2 * math.pi * scaled), kappa >= 0)


pdf = exp_of(logpdf)

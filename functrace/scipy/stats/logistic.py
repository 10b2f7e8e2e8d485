"""The logistic distribution, whose distribution function is the sigmoid."""

from functrace import nn
from functrace.core.array import Array
from functrace.scipy import special
from functrace.scipy.stats._family import exp_of, log_density, probability, quantile

__all__ = ["cdf", "isf", "logpdf", "pdf", "ppf", "sf"]


@log_density
def logpdf(x: Array) -> Array:
    """The logarithm of the density."""
    return nn.log_sigmoid(x) + nn.log_sigmoid(-x)


@probability
def cdf(x: Array) -> Array:
    """P(X <= x)."""
    return special.expit(x)


@probability
def sf(x: Array) -> Array:
    """P(X > x)."""
    return special.expit(-x)


@quantile
def ppf(x: Array) -> Array:
    """The inverse of `cdf`."""
    return special.logit(x)


@quantile
def isf(x: Array) -> Array:
    """The inverse of `sf`."""
    return -special.logit(x)


pdf = exp_of(logpdf)

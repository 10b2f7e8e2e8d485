"""The chi-squared distribution: the gamma distribution of shape df / 2 and scale 2."""

from functrace.core.array import Array
from functrace.scipy.stats import gamma
from functrace.scipy.stats._family import exp_of, log_density, tails

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "sf"]


def _tail(x: Array, df: Array, complement: bool, logarithm: bool) -> Array:
    return gamma.tail(x / 2, df / 2, complement, logarithm)


@log_density
def logpdf(x: Array, df: Array) -> Array:
    """The logarithm of the density."""
    return gamma.logpdf(x, df / 2, scale=2)


cdf, sf, logcdf, logsf = tails(_tail)
pdf = exp_of(logpdf)

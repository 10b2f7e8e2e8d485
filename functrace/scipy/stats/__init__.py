"""Probability distributions, one module each, and statistics of samples."""

# ruff: noqa: F401, F403
from functrace import _exports
from functrace.scipy.stats import (
    bernoulli,
    beta,
    betabinom,
    binom,
    cauchy,
    chi2,
    dirichlet,
    expon,
    gamma,
    gennorm,
    geom,
    gumbel_l,
    gumbel_r,
    laplace,
    logistic,
    multinomial,
    multivariate_normal,
    nbinom,
    norm,
    pareto,
    poisson,
    t,
    truncnorm,
    uniform,
    vonmises,
    wrapcauchy,
)
from functrace.scipy.stats._kernel_density import *
from functrace.scipy.stats._samples import *

_exports.list_public_names(globals())

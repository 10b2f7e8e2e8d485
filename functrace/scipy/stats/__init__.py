"""Probability distributions, one module each, and statistics of samples."""

# ruff: noqa: F403
from functrace import _exports
from functrace.scipy.stats import bernoulli as bernoulli
from functrace.scipy.stats import beta as beta
from functrace.scipy.stats import betabinom as betabinom
from functrace.scipy.stats import binom as binom
from functrace.scipy.stats import cauchy as cauchy
from functrace.scipy.stats import chi2 as chi2
from functrace.scipy.stats import dirichlet as dirichlet
from functrace.scipy.stats import expon as expon
from functrace.scipy.stats import gamma as gamma
from functrace.scipy.stats import gennorm as gennorm
from functrace.scipy.stats import geom as geom
from functrace.scipy.stats import gumbel_l as gumbel_l
from functrace.scipy.stats import gumbel_r as gumbel_r
from functrace.scipy.stats import laplace as laplace
from functrace.scipy.stats import logistic as logistic
from functrace.scipy.stats import multinomial as multinomial
from functrace.scipy.stats import multivariate_normal as multivariate_normal
from functrace.scipy.stats import nbinom as nbinom
from functrace.scipy.stats import norm as norm
from functrace.scipy.stats import pareto as pareto
from functrace.scipy.stats import poisson as poisson
from functrace.scipy.stats import t as t
from functrace.scipy.stats import truncnorm as truncnorm
from functrace.scipy.stats import uniform as uniform
from functrace.scipy.stats import vonmises as vonmises
from functrace.scipy.stats import wrapcauchy as wrapcauchy
from functrace.scipy.stats._kernel_density import *
from functrace.scipy.stats._samples import *

_exports.list_public_names(globals())

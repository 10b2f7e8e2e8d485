"""Random numbers from explicit keys. The same key gives the same bits as in JAX."""

# ruff: noqa: F403
from functrace import _exports
from functrace.core import constraints as _constraints
from functrace.core import replay as _replay
from functrace.random._basic import *
from functrace.random._continuous import *
from functrace.random._counts import *
from functrace.random._gamma import *
from functrace.random._keys import *
from functrace.random._selection import *

_exports.list_public_names(globals())
_constraints.add_out_sharding(
    globals(),
    "ball bernoulli beta bits categorical cauchy chisquare dirichlet exponential f gamma "
    "generalized_normal geometric gumbel laplace loggamma logistic lognormal maxwell "
    "multivariate_normal normal orthogonal pareto permutation poisson rademacher randint rayleigh "
    "t triangular truncated_normal uniform wald",
)
_replay.replay_public_functions(globals())

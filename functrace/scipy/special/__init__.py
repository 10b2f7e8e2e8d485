"""Special functions, all differentiable. Integer arguments are promoted to floats."""

# ruff: noqa: F403
from functrace import _exports
from functrace import lax as _lax
from functrace._numerics.softmax import logsumexp as logsumexp
from functrace.core import replay as _replay
from functrace.scipy.special._gamma import *
from functrace.scipy.special._gaussian import *
from functrace.scipy.special._hypergeometric import *
from functrace.scipy.special._integrals import *
from functrace.scipy.special._logarithms import *
from functrace.scipy.special._recurrences import *

betainc, digamma, erfinv = _lax.betainc, _lax.digamma, _lax.erf_inv
gammainc, gammaincc = _lax.igamma, _lax.igammac
i0e, i1e = _lax.bessel_i0e, _lax.bessel_i1e

_exports.list_public_names(globals())
_replay.replay_public_functions(globals())

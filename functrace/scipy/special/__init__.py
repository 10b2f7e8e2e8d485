"""Special functions, all differentiable. Integer arguments are promoted to floats."""

from functrace._numerics.softmax import logsumexp
from functrace.core import replay as _replay
from functrace.lax import bessel_i0e as i0e
from functrace.lax import bessel_i1e as i1e
from functrace.lax import betainc, digamma
from functrace.lax import erf_inv as erfinv
from functrace.lax import igamma as gammainc
from functrace.lax import igammac as gammaincc
from functrace.scipy.special._gamma import (
    bernoulli,
    beta,
    betaln,
    comb,
    factorial,
    gamma,
    gammaln,
    gammasgn,
    loggamma,
    multigammaln,
    poch,
    polygamma,
    zeta,
)
from functrace.scipy.special._gaussian import (
    dawsn,
    erf,
    erfc,
    erfcx,
    fresnel,
    log_ndtr,
    ndtr,
    ndtri,
    owens_t,
    wofz,
)
from functrace.scipy.special._hypergeometric import hyp1f1, hyp2f1
from functrace.scipy.special._integrals import exp1, expi, expn, sici, spence
from functrace.scipy.special._logarithms import (
    boxcox,
    boxcox1p,
    entr,
    expit,
    kl_div,
    log_softmax,
    logit,
    rel_entr,
    softmax,
    xlog1py,
    xlogy,
)
from functrace.scipy.special._recurrences import bessel_jn, i0, i1, sph_harm_y

__all__ = [
    "bernoulli",
    "bessel_jn",
    "beta",
    "betainc",
    "betaln",
    "boxcox",
    "boxcox1p",
    "comb",
    "dawsn",
    "digamma",
    "entr",
    "erf",
    "erfc",
    "erfcx",
    "erfinv",
    "exp1",
    "expi",
    "expit",
    "expn",
    "factorial",
    "fresnel",
    "gamma",
    "gammainc",
    "gammaincc",
    "gammaln",
    "gammasgn",
    "hyp1f1",
    "hyp2f1",
    "i0",
    "i0e",
    "i1",
    "i1e",
    "kl_div",
    "log_ndtr",
    "log_softmax",
    "loggamma",
    "logit",
    "logsumexp",
    "multigammaln",
    "ndtr",
    "ndtri",
    "owens_t",
    "poch",
    "polygamma",
    "rel_entr",
    "sici",
    "softmax",
    "spence",
    "sph_harm_y",
    "wofz",
    "xlog1py",
    "xlogy",
    "zeta",
]
_replay.replay_public_functions(globals())

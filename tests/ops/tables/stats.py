"""Distributions and sample statistics. A row checks all the functions of one distribution."""

import numpy as np
import scipy.stats

from functrace.scipy import stats
from tests.ops.spec import OpSpec

WIDE = (np.float32, np.float64)
LEVELS = np.array([0.03125, 0.375, 0.5, 0.96875], np.float32)
COUNTS = np.array([-1, 0, 1, 2, 7, 30], np.float32)


def functions(name):
    return [f for f in getattr(stats, name).__all__ if f != "entropy"]


def evaluate(library, name, x, *parameters):
    law = getattr(library, name)
    levels = LEVELS.astype(x.dtype)
    return [
        getattr(law, f)(levels if f in ("ppf", "isf") else x, *parameters) for f in functions(name)
    ]


def continuous(name, support, *shapes, moved=True):
    """`support` bounds the points to differentiate at; `shapes` are the shape parameters."""

    def samples(make):
        parameters = [np.asarray(p, make.dtype) for p in ((0.25, 1.5) if moved else ())]
        inside = make(5, low=support[0], high=support[1])
        anywhere = np.array([-6, -0.5, 0.5, 1, 1.875, 3, 6], make.dtype)
        return [(x, *parameters) for x in (inside, anywhere)]

    def call(library):
        return lambda x, *place: evaluate(library, name, x, *shapes, *place)

    return OpSpec(name, call(stats), call(scipy.stats), samples, WIDE)


def discrete(name, *fixed):
    """Differentiates in the last parameter."""

    def call(library):
        return lambda p: evaluate(library, name, COUNTS.astype(p.dtype), *fixed, p)

    samples = lambda make: [(make(3, 1, low=0.1, high=0.9),)]
    return OpSpec(name, call(stats), call(scipy.stats), samples, WIDE)


def both(name, call, samples, **options):
    return OpSpec(
        name, lambda *xs: call(stats, *xs), lambda *xs: call(scipy.stats, *xs), samples, **options
    )


def covariance(root):
    return root @ root.swapaxes(-1, -2) + np.eye(3, dtype=np.float32)


def estimate(library, data, weights, points):
    kde = library.gaussian_kde(data, "silverman", weights)
    spread = np.eye(2, dtype=np.float32)
    return kde(points), kde.integrate_gaussian(points[:, 0], spread), kde.integrate_kde(kde)


ties = lambda make: [(np.round(make(5, 7)),)]
METHODS = ("average", "min", "max", "dense", "ordinal")

SPECS = [
    *[continuous(name, (-2, 2)) for name in ("norm", "cauchy", "laplace", "logistic")],
    *[continuous(name, (-2, 2)) for name in ("gumbel_l", "gumbel_r")],
    continuous("expon", (0.5, 3)),
    continuous("gamma", (0.5, 5), 2.5),
    continuous("chi2", (0.5, 5), 3.0),
    continuous("beta", (0.4, 1.6), 2.5, 0.75),
    continuous("pareto", (2, 5), 2.5),
    continuous("t", (-2, 2), 4.0),
    continuous("uniform", (0.4, 1.6)),
    continuous("truncnorm", (-1, 2), -1.0, 1.5),
    continuous("gennorm", (0.2, 2), 1.5, moved=False),
    continuous("vonmises", (-2, 2), 1.5, moved=False),
    continuous("wrapcauchy", (0.2, 6), 0.25, moved=False),
    discrete("bernoulli"),
    discrete("binom", 7),
    discrete("betabinom", 7, 2.5),
    discrete("nbinom", 3),
    discrete("geom"),
    discrete("poisson"),
    both(
        "truncnorm_tail",
        lambda library, x, a: library.truncnorm.logpdf(x, a, np.inf),
        lambda make: [(make(5, low=9, high=10), make(5, low=7, high=8))],
    ),
    both(
        "poisson_entropy",
        lambda library, mu: library.poisson.entropy(mu),
        lambda make: [(make(3, low=0.5, high=40),), (np.array([0, 190, 210], make.dtype),)],
    ),
    both(
        "dirichlet",
        lambda library, x, alpha: library.dirichlet.logpdf(x, alpha),
        lambda make: [(make(2, 5, low=0.1, high=0.4), make(3, low=0.5, high=3))],
    ),
    both(
        "multinomial",
        lambda library, p: library.multinomial.logpmf(
            np.array([[1, 0, 4], [2, 2, 2]]), 5, p / p.sum()
        ),
        lambda make: [(make(3, low=0.2, high=1),)],
    ),
    both(
        "multivariate_normal",
        lambda library, x, mean, root: library.multivariate_normal.logpdf(
            x, mean, covariance(root)
        ),
        lambda make: [(make(5, 3), make(3), make(3, 3)), (make(3), make(3), make(3, 3))],
    ),
    OpSpec(
        "multivariate_normal_batched",
        lambda x, root: stats.multivariate_normal.logpdf(x, x[0, 0] * 0, covariance(root)),
        lambda x, root: np.stack(
            [
                scipy.stats.multivariate_normal.logpdf(x[:, 0], None, cov)
                for cov in covariance(root)
            ],
            1,
        ),
        lambda make: [(make(5, 1, 3), make(2, 3, 3))],
    ),
    both(
        "gaussian_kde",
        estimate,
        lambda make: [(make(2, 9), make(9, low=0.5), make(2, 5))],
    ),
    both(
        "rankdata",
        lambda library, x: [1.0 * library.rankdata(x, method, axis=0) for method in METHODS],
        ties,
        differentiable=False,
    ),
    both("mode", lambda library, x: tuple(library.mode(x, 1)), ties, differentiable=False),
    both("sem", lambda library, x: library.sem(x), lambda make: [(make(5, 3),)]),
]

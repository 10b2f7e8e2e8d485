"""Random streams against JAX's values, and distributions against scipy.stats."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

import functrace as ft
import functrace.numpy as jnp
from functrace import random
from tests.support.rotation import in_rotation

ROW = np.array([0.3, 1.0, 2.5, 9.0], np.float32)
LOGITS = np.random.default_rng(0).normal(size=(3, 5, 4)).astype(np.float32)
COVARIANCE = np.array([[2.0, 0.5], [0.5, 1.0]], np.float32)
QUICK = {"xla_backend_optimization_level": 0}

# Each is a function of a `random` module and a key. Integers must be equal, and floats close.
DRAWS = {
    "split": lambda r, k: [r.key_data(r.split(k)), r.key_data(r.split(k, (2, 3)))],
    "fold_in": lambda r, k: r.key_data(r.fold_in(k, 2**32 - 5)),
    "raw keys": lambda r, k: [r.split(r.key_data(k), 3), r.fold_in(r.key_data(k), 3)],
    "raw draw": lambda r, k: r.bits(r.key_data(k), (3,)),
    "bits": lambda r, k: [r.bits(k, (3, 5), t) for t in ("uint8", "uint16", "uint32")],
    "uniform": lambda r, k: r.uniform(k, (3, 4), minval=-1, maxval=ROW),
    "uniform halves": lambda r, k: [r.uniform(k, (50,), t) for t in ("float16", "bfloat16")],
    "normal halves": lambda r, k: [r.normal(k, (50,), t) for t in ("float16", "bfloat16")],
    "complex normal": lambda r, k: r.normal(k, (7,), "complex64"),
    "bernoulli": lambda r, k: [r.bernoulli(k, 0.3, (40,), mode) for mode in ("low", "high")],
    "randint": lambda r, k: r.randint(k, (9, 4), -3, np.array([-5, 2, 100_000, 2**31 - 1])),
    "randint int8": lambda r, k: r.randint(k, (40,), -200, 200, "int8"),
    "randint uint32": lambda r, k: r.randint(k, (40,), -5, 1000, "uint32"),
    "categorical": lambda r, k: r.categorical(k, LOGITS, 1, (2, 3, 4)),
    "categorical distinct": lambda r, k: r.categorical(k, LOGITS, -1, (2, 3, 5), replace=False),
    "permutation": lambda r, k: [r.permutation(k, 2000), r.permutation(k, LOGITS, 1)],
    "independent": lambda r, k: r.permutation(k, LOGITS, 1, independent=True),
    "choice": lambda r, k: [r.choice(k, LOGITS, (2, 2), replace, axis=1) for replace in (0, 1)],
    "weighted choice": lambda r, k: [r.choice(k, 4, (3,), replace, ROW) for replace in (0, 1)],
    "gumbel": lambda r, k: [r.gumbel(k, (40,), mode=m) for m in ("low", "high")],
    "gumbel highest": lambda r, k: r.gumbel(k, (40,), mode="highest"),
    **{
        name: lambda r, k, name=name: getattr(r, name)(k, (5, 4))
        for name in ["cauchy", "exponential", "laplace", "logistic", "maxwell", "rademacher"]
    },
    **{
        name: lambda r, k, name=name: getattr(r, name)(k, ROW, (50, 4))
        for name in ["gamma", "loggamma", "lognormal", "pareto", "poisson", "rayleigh", "t"]
    },
    "poisson large": lambda r, k: r.poisson(k, 30.0, (20,)),
    "binomial": lambda r, k: r.binomial(k, np.array([1, 5, 20, 100]), 0.3, (9, 4)),
    "fair binomial": lambda r, k: r.binomial(k, np.array([5, 100]), 0.5, (9, 2)),
    "multinomial": lambda r, k: r.multinomial(k, 10, ROW / ROW.sum()),
    "wald": lambda r, k: r.wald(k, 0.7, (20,)),
    "geometric": lambda r, k: r.geometric(k, 0.2, (20,)),
    "beta": lambda r, k: r.beta(k, ROW, 2.0, (5, 4)),
    "dirichlet": lambda r, k: r.dirichlet(k, ROW, (5,)),
    "triangular": lambda r, k: r.triangular(k, 0.0, ROW, 10.0, (5, 4)),
    "truncated_normal": lambda r, k: r.truncated_normal(k, -1.0, ROW, (5, 4)),
    "weibull_min": lambda r, k: r.weibull_min(k, 2.0, 1.5, (5,)),
    "double_sided_maxwell": lambda r, k: r.double_sided_maxwell(k, ROW, 2.0, (5,)),
    "multivariate_normal": lambda r, k: r.multivariate_normal(k, ROW[:2], COVARIANCE, (5,)),
    "orthogonal": lambda r, k: r.orthogonal(k, 3, (2,), m=5),
}


@pytest.fixture(scope="module")
def jax():
    return pytest.importorskip("jax")


@pytest.fixture
def reusing_keys():
    """Several of `DRAWS` use their key more than once."""
    with ft.config.override("warn_key_reuse", False):
        yield


def assert_same_draws(ours, theirs):
    for a, b in zip(ft.tree.leaves(ours), ft.tree.leaves(theirs), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if a.dtype.kind in "biu":
            np.testing.assert_array_equal(a, b)
        else:
            limit = {2: 1e-2, 8: 1e-11}.get(a.real.dtype.itemsize, 2e-5)
            np.testing.assert_allclose(a.astype(complex), b.astype(complex), limit, limit / 10)


def require_the_release_followed(jax):
    if jax.__version_info__[:2] != (0, 10):
        pytest.skip("these draws are those of JAX 0.10, and other releases differ from it")


# JAX takes seconds to compile each of these loops.
SLOW_DRAWS = "loggamma", "t", "beta", "dirichlet", "binomial", "fair binomial", "multinomial"


@pytest.mark.parametrize("name", in_rotation(DRAWS, SLOW_DRAWS, 4))
def test_draws_are_those_of_jax(jax, name, reusing_keys):
    if name in ("poisson large", "gumbel highest"):
        require_the_release_followed(jax)
    draw = DRAWS[name]
    expected = jax.jit(lambda key: draw(jax.random, key), compiler_options=QUICK)(
        jax.random.key(42)
    )
    assert_same_draws(draw(random, random.key(42)), expected)
    assert_same_draws(ft.jit(lambda key: draw(random, key))(random.key(42)), expected)


@pytest.mark.parametrize("mode", ["low", "high", "highest"])
def test_every_mode_of_gumbel_follows_the_law(mode):
    draws = np.asarray(random.gumbel(random.key(3), (COUNT,), mode=mode), float)
    assert stats.kstest(draws, stats.gumbel_r().cdf).pvalue > 1e-3


def test_normal_is_within_a_few_ulp_of_jax(jax):
    require_the_release_followed(jax)
    expected = np.asarray(jax.random.normal(jax.random.key(1), (200_000,)))
    draw = lambda key: random.normal(key, expected.shape)
    for sampler in draw, ft.jit(draw):
        np.testing.assert_array_max_ulp(np.asarray(sampler(random.key(1))), expected, 5)


@pytest.mark.parametrize("x64", [False, True])
def test_seeds_and_default_types_follow_jax(jax, x64):
    def draws(r):
        seeds = [0, -1, 2**32 + 5, np.int8(-3), np.uint32(2**32 - 1), np.int64(2**40)]
        key = r.key(3)
        others = r.bits(key, (4,)), r.normal(key, (4,)), r.randint(key, (4,), 0, 1000)
        return [r.PRNGKey(seed) for seed in seeds], others

    with jax.enable_x64(x64), ft.config.override("enable_x64", x64):
        assert_same_draws(draws(random), draws(jax.random))


def test_a_traced_seed_gives_the_same_key():
    np.testing.assert_array_equal(ft.jit(random.PRNGKey)(-7), random.PRNGKey(-7))


@pytest.mark.parametrize("name", ["split", "gamma", "poisson large", "weighted choice"])
def test_vmap_over_keys_equals_a_loop(name, reusing_keys):
    keys, draw = random.split(random.key(0), 3), lambda key: DRAWS[name](random, key)
    looped = ft.tree.map(lambda *same: np.stack(same), *map(ft.jit(draw), keys))
    assert_same_draws(ft.vmap(draw)(keys), looped)


stats, COUNT = scipy.stats, 20_000
CONTINUOUS = [
    ("gamma", (0.1,), stats.gamma(0.1)),
    ("gamma", (1e4,), stats.gamma(1e4)),
    ("loggamma", (0.05,), stats.loggamma(0.05)),
    ("beta", (0.4, 3.0), stats.beta(0.4, 3.0)),
    ("chisquare", (3.0,), stats.chi2(3)),
    ("f", (3.0, 7.0), stats.f(3, 7)),
    ("generalized_normal", (1.5,), stats.gennorm(1.5)),
    ("wald", (500.0,), stats.invgauss(500.0)),
    ("truncated_normal", (20.0, np.inf), stats.truncnorm(20, np.inf)),
    ("truncated_normal", (-12.1, -12.0), stats.truncnorm(-12.1, -12)),
    ("truncated_normal", (6.0, np.inf), stats.truncnorm(6, np.inf)),
    ("truncated_normal", (-9.0, -8.0), stats.truncnorm(-9, -8)),
]
DISCRETE = [
    *[("poisson", (mean,), stats.poisson(mean)) for mean in (0.2, 9.9, 10.0, 3e7)],
    *[("binomial", pair, stats.binom(*pair)) for pair in [(1, 0.5), (30, 0.8), (20, 0.5)]],
    *[("binomial", pair, stats.binom(*pair)) for pair in [(10**7, 0.3), (10**9, 4e-9)]],
]


@pytest.mark.parametrize("name, parameters, law", CONTINUOUS)
def test_continuous_laws(name, parameters, law):
    draws = np.asarray(getattr(random, name)(random.key(5), *parameters, (COUNT,)), float)
    assert stats.kstest(draws, law.cdf).pvalue > 1e-3


@pytest.mark.parametrize("name, parameters, law", DISCRETE)
def test_discrete_laws(name, parameters, law):
    draws = np.asarray(getattr(random, name)(random.key(5), *parameters, (COUNT,)), float)
    # A uniform point within each count's share of the distribution function is uniform.
    spread = law.cdf(draws - 1) + np.random.default_rng(0).random(COUNT) * law.pmf(draws)
    assert stats.kstest(spread, "uniform").pvalue > 1e-3


def test_ball_is_uniform():
    points = np.asarray(random.ball(random.key(0), 3, shape=(COUNT,)))
    assert stats.kstest(np.linalg.norm(points, axis=1) ** 3, "uniform").pvalue > 1e-3


def test_multinomial_counts_add_up_and_have_the_right_means():
    p = np.array([0.1, 0.0, 0.6, 0.3])
    counts = np.asarray(random.multinomial(random.key(0), 50, p, shape=(4000, 4)))
    assert (counts.sum(-1) == 50).all()
    np.testing.assert_allclose(counts.mean(0), 50 * p, atol=0.25)


def test_degenerate_parameters_end_the_loops():
    key, odd = random.key(0), np.array([0, np.nan, -1, np.inf])
    np.testing.assert_array_equal(random.gamma(key, odd), [0, np.nan, np.nan, np.inf])
    np.testing.assert_array_equal(random.poisson(key, odd), [0, -1, -1, 2**31 - 1])
    np.testing.assert_array_equal(random.binomial(key, odd, 0.5), [0, np.nan, np.nan, np.inf])
    np.testing.assert_array_equal(random.binomial(key, 7, np.array([0, 1, 2.0])), [0, 7, np.nan])


@pytest.mark.parametrize("compiled", [False, True])
def test_gamma_moves_with_its_quantile(compiled):
    a = np.repeat(np.array([0.2, 1, 2, 3.5, 400], np.float32), 20)
    pulled = lambda a: ft.vjp(lambda a: random.gamma(random.key(0), a), a)
    both = lambda a: (pulled(a)[0], *pulled(a)[1](jnp.ones_like(a)))
    x, slope = map(np.asarray, (ft.jit(both) if compiled else both)(a))
    a = a.astype(float)
    level = scipy.special.gammainc(a, x)
    moved = [scipy.special.gammaincinv(a * factor, level) for factor in (1 - 1e-6, 1 + 1e-6)]
    np.testing.assert_allclose(slope, (moved[1] - moved[0]) / (2e-6 * a), 1e-4)


def test_dirichlet_gradient_estimates_that_of_the_mean():
    alpha = np.array([0.01, 1.5, 3.0], np.float32)  # most of the first variates underflow
    mean = lambda alpha: random.dirichlet(random.key(0), alpha, (COUNT,))[:, 1].mean()
    exact = (np.eye(3)[1] - alpha[1] / alpha.sum()) / alpha.sum()
    np.testing.assert_allclose(ft.grad(mean)(alpha), exact, atol=0.02)


BAD_CALLS = [
    (lambda k: random.normal(0), TypeError, "must be a random key"),
    (lambda k: random.normal(random.split(k)), ValueError, "one key"),
    (lambda k: random.key(1.5), TypeError, "integer scalar"),
    (lambda k: random.key(0, impl="mersenne"), ValueError, "not available"),
    (lambda k: random.uniform(k, dtype=int), ValueError, "dtype of uniform"),
    (lambda k: random.gamma(k, ROW, (4, 1)), ValueError, "do not broadcast"),
    (lambda k: random.choice(k, 3, (4,), replace=False), ValueError, "Cannot draw 4 of 3"),
    (lambda k: random.choice(k, 3, p=ROW), ValueError, "`p` of choice"),
    (lambda k: random.gumbel(k, mode="best"), ValueError, "`mode` must be one of"),
]


@pytest.mark.parametrize("call, error, pattern", BAD_CALLS)
def test_bad_calls_are_refused(call, error, pattern):
    with pytest.raises(error, match=pattern):
        call(random.key(0))


@pytest.mark.parametrize("dtype, lower", [("float16", 5), ("float32", 11.5), ("float64", 40)])
def test_a_truncated_normal_reaches_tails_whose_mass_underflows(dtype, lower):
    u = np.asarray(random.uniform(random.key(0), (200,), dtype), float)
    found = random.truncated_normal(random.key(0), lower, np.inf, (200,), dtype)
    expected = stats.truncnorm(lower, np.inf).ppf(u)
    np.testing.assert_allclose(found, expected, max(2e-5, np.finfo(dtype).eps))


@pytest.mark.parametrize("dtype, count", [("float32", 300_000), ("float16", 4000)])
def test_a_truncated_normal_with_an_open_end_has_no_outliers(dtype, count):
    found = np.asarray(random.truncated_normal(random.key(0), 2.9, np.inf, (count,), dtype), float)
    assert found.max() < 6
    assert found.mean() == pytest.approx(stats.truncnorm(2.9, np.inf).mean(), abs=0.02)


def test_geometric_counts_further_than_float16():
    p = np.float16(1e-5)
    found = random.geometric(random.key(0), p, (4000,))
    assert float(found.mean()) == pytest.approx(1 / float(p), rel=0.05)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_probabilities_give_unbiased_draws(dtype):
    equal, p = jnp.ones(2000, dtype), jnp.array(2**-13, dtype)
    for picks in (
        random.categorical(random.key(0), equal, shape=(300,)),
        random.categorical(random.key(1), equal, shape=(300,), replace=False),
        random.choice(random.key(2), 2000, (300,), p=equal),
        random.choice(random.key(3), 2000, (300,), replace=False, p=equal),
    ):
        assert stats.kstest(np.asarray(picks), stats.uniform(0, 2000).cdf).pvalue > 1e-3
    hits = int(random.bernoulli(random.key(4), p, (100_000,)).sum())
    assert stats.binomtest(hits, 100_000, 2**-13).pvalue > 1e-3
    assert random.geometric(random.key(5), p, (100_000,)).max() > stats.geom.isf(1e-4, 2**-13)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "name, parameters, law",
    [
        ("gumbel", (), stats.gumbel_r()),
        ("exponential", (), stats.expon()),
        ("logistic", (), stats.logistic()),
        ("pareto", (3.0,), stats.pareto(3)),
        ("triangular", (-900.0, 0.0, 900.0), stats.triang(0.5, -900, 1800)),
        ("t", (1e5,), stats.t(1e5)),
        ("t", (2.0,), stats.t(2)),
    ],
)
def test_16_bit_draws_have_their_tails(name, parameters, law, dtype):
    draws = getattr(random, name)(random.key(5), *parameters, (COUNT,), dtype)
    assert draws.dtype == dtype
    values = np.asarray(draws.astype("float32"), float)
    assert 1e-7 < law.sf(values.max()) < 5e-4 and law.cdf(values.min() + 0.01) > 1e-7
    assert stats.kstest(values, law.cdf).statistic < 0.02

"""CMA-ES through `init`, `ask` and `tell`, against its formulas and its invariants."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax, optim

KEY = ft.random.key(0)
# What pycma 4.6 uses in 10 dimensions.
WEIGHTS = np.array([4563, 2708, 1622, 852, 255, -800, -2218, -3446, -4529, -5497]) / 1e4
PARENTS, C_1, C_MU, C_C, C_SIGMA, DAMPING = (
    3.167299,
    0.015284,
    0.023552,
    0.29499,
    0.319614,
    1.319614,
)


def test_generations_follow_the_formulas_with_pycmas_constants():
    strategy, mean, sigma, covariance = optim.cma_es(0.5), np.ones(10), 0.5, np.eye(10)
    state, sigma_path, path = strategy.init(mean, KEY), 0, 0
    chi = np.sqrt(10) * (1 - 1 / 40 + 1 / 2100)
    for generation in range(1, 9):
        candidates = np.asarray(strategy.ask(state), np.float64)
        values = candidates**2 @ np.logspace(0, 3, 10)
        state = strategy.tell(state, values)

        y = (candidates[values.argsort()] - mean) / sigma
        z, good = np.linalg.solve(np.linalg.cholesky(covariance), y.T).T, WEIGHTS.clip(0)
        mean = mean + sigma * good @ y
        follow = lambda old, c, new: (1 - c) * old + np.sqrt(c * (2 - c) * PARENTS) * new
        sigma_path = follow(sigma_path, C_SIGMA, good @ z)
        length = np.linalg.norm(sigma_path) / chi
        h = length / np.sqrt(1 - (1 - C_SIGMA) ** (2 * generation)) < 1.4 + 2 / 11
        path = follow(path, C_C, h * good @ y)
        active = np.where(WEIGHTS < 0, WEIGHTS * 10 / (z * z).sum(1), WEIGHTS)
        covariance *= 1 - C_1 - C_MU * WEIGHTS.sum() + (1 - h) * C_1 * C_C * (2 - C_C)
        covariance += C_1 * np.outer(path, path) + C_MU * (y.T * active) @ y
        sigma *= np.exp(C_SIGMA / DAMPING * (length - 1))
    np.testing.assert_allclose(state.mean, mean, atol=2e-3)
    np.testing.assert_allclose(state.sigma**2 * state.covariance, sigma**2 * covariance, atol=1e-3)


def test_only_the_order_matters_and_nan_comes_last():
    strategy = optim.cma_es(0.5)
    state = strategy.init(np.ones(10), KEY)
    ranked = strategy.tell(state, [8, 0, 7, 3, 1, 9, 2, 4, 6, 5])
    odd = strategy.tell(state, [np.nan, -1e30, np.inf, 3, -2, np.nan, 0, 4, 1e30, 5])
    for field in "centre", "sigma", "covariance", "best_params":
        np.testing.assert_array_equal(getattr(odd, field), getattr(ranked, field))
    np.testing.assert_allclose(odd.best_params, strategy.ask(state)[1], 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_covariance_stays_positive_definite_long_past_convergence(dtype):
    strategy = optim.cma_es()

    def run(case):
        def generation(state, key):
            x = strategy.ask(state)
            noise, ridge = ft.random.normal(key, (len(x),), dtype), (x.sum(1) - 1) ** 2
            cases = [(x**2).sum(1), ((x - 1) ** 2).sum(1), ridge, noise, x[:, 0], noise * np.nan]
            return strategy.tell(state, jnp.stack(cases)[case]), None

        start = strategy.init(jnp.full(3, 2, dtype), KEY)
        return lax.scan(generation, start, ft.random.split(ft.random.key(1), 10_000))[0]

    states = ft.jit(ft.vmap(run))(jnp.arange(6))
    assert (states.best_value[:3] < 1e-10).all() and states.covariance.dtype == dtype
    assert (states.sigma > 0).all() and jnp.isfinite(ft.vmap(strategy.ask)(states)).all()
    for covariance in np.asarray(states.covariance, np.float64):
        np.testing.assert_array_equal(covariance, covariance.T)
        deviations = np.sqrt(covariance.diagonal())
        assert np.linalg.eigvalsh(covariance / np.outer(deviations, deviations))[0] > 0


def test_an_objective_in_plain_python_with_a_pytree_and_bounds():
    bounds = {"a": 0.0, "b": None}, {"a": np.array([1.0, 0.0]), "b": 5e3}
    strategy = optim.cma_es({"a": 0.3, "b": 1e3}, population_size=12, bounds=bounds)
    state = strategy.init({"a": np.array([4, 4]), "b": 0}, KEY)
    for _ in range(80):
        asked = ft.device_get(strategy.ask(state))
        assert (asked["a"] >= 0).all() and (asked["a"] <= [1, 0]).all() and asked["b"].max() <= 5e3
        values = [(a[0] + 1) ** 2 + (b / 1e3 - 3) ** 2 for a, b in zip(asked["a"], asked["b"])]
        state = strategy.tell(state, values)
    np.testing.assert_allclose(state.mean["a"], 0, atol=1e-5)
    np.testing.assert_allclose(state.best_params["b"], 3e3, 1e-3)


def test_misuse():
    with pytest.raises(ValueError, match="population_size"):
        optim.cma_es(population_size=1)
    with pytest.raises(ValueError, match="sigma must be positive"):
        optim.cma_es(0.0).init(np.ones(2), KEY)
    strategy = optim.cma_es()
    with pytest.raises(ValueError, match=r"values must have the shape \(6,\)"):
        strategy.tell(strategy.init(np.ones(2), KEY), [1.0, 2.0])

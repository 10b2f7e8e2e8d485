"""`optim.minimize` and `scipy.optimize.minimize`, against SciPy and known minima."""

import logging

import numpy as np
import pytest
import scipy.optimize

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.optim import Status, minimize
from tests.support.rotation import in_rotation

START = np.array([-0.6, 0.5])
METHODS = ["lbfgs", "cma_es"]


pytestmark = pytest.mark.usefixtures("double_precision")


def rosenbrock(x, scale=1.0, stretch=1.0):
    x = x / stretch
    return scale * (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def test_lbfgs_needs_about_as_many_evaluations_as_scipy():
    result = minimize(rosenbrock, np.tile([-1.2, 1], 50), tol=1e-6)
    assert result.success and result.nit < result.nfev <= 1.15 * 621
    assert np.abs(scipy.optimize.rosen_der(np.asarray(result.x))).max() <= 1e-6


def test_cma_es_needs_about_as_many_evaluations_as_pycma():
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((10, 10)))[0]
    ellipsoid = lambda x: (np.logspace(0, 6, 10) * (rotation @ x) ** 2).sum()
    solve = lambda key: minimize(ellipsoid, np.ones(10), "cma_es", key=key, sigma=0.5, target=1e-9)
    results = [solve(ft.random.key(seed)) for seed in range(9)]
    assert all(r.status == Status.REACHED_TARGET for r in results)
    assert all(ellipsoid(np.asarray(r.x)) <= 1e-9 for r in results)
    assert np.median([r.nfev for r in results]) <= 1.15 * 4210


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("method", METHODS)
def test_the_scales_of_the_value_and_of_x_do_not_matter(method, dtype):
    for scale in 1e-8, 1.0, 1e8:
        for stretch in 1e-8, 1.0, 1e8:
            options = {"sigma": min(stretch, 1.0)} if method == "cma_es" else {}
            start = (START * stretch).astype(dtype)
            result = minimize(rosenbrock, start, method, args=(scale, stretch), **options)
            assert result.success and result.x.dtype == result.fun.dtype == dtype
            np.testing.assert_allclose(result.x, stretch, 1e-3 if dtype == np.float32 else 1e-7)


AWKWARD = [  # the function, the start, the minimum if there is one, and the status
    (lambda x: x - jnp.log(x), 30, 1, Status.CONVERGED),
    (lambda x: jnp.where(abs(x - 2) < 0.01, (x - 2.005) ** 2, jnp.nan), 2, 2.005, Status.CONVERGED),
    (lambda x: jnp.where(x > 0.9, (x - 1) ** 2, jnp.inf), 1.05, 1, Status.CONVERGED),
    (lambda x: jnp.exp(x) - 2 * x, 80, np.log(2), Status.CONVERGED),
    (lambda x: abs(x - 0.3), 2, 0.3, Status.CONVERGED),
    (lambda x: jnp.cos(x), np.pi, np.pi, Status.CONVERGED),
    (lambda x: 0 * x + 1, 4, 4, Status.CONVERGED),
    (lambda x: x * jnp.nan, 1, None, Status.NOT_FINITE),
    (lambda x: -x, 1, None, Status.NO_PROGRESS),
]


@pytest.mark.parametrize("method", METHODS)
def test_awkward_functions_of_one_variable_side_by_side_under_vmap(method):
    functions, starts, minima, statuses = zip(*AWKWARD)
    solve = lambda case, x: minimize(lambda x: lax.switch(case, functions, x), x, method)
    result = ft.vmap(solve)(np.arange(len(AWKWARD)), np.float32(starts))
    np.testing.assert_array_equal(result.status, statuses)
    np.testing.assert_array_equal(result.success, [x is not None for x in minima])
    np.testing.assert_allclose(result.x[:-2], minima[:-2], 1e-3)
    assert str(result.status[0]) == "converged" and "not finite" in str(result)


@pytest.mark.parametrize("method", METHODS)
def test_bounds_hold_for_every_evaluation_and_the_count_is_true(method):
    seen = []
    record = lambda x: seen.append(np.array(x))

    def function(x):
        ft.debug.callback(record, x)
        return rosenbrock(x)

    cases = [(-2, 0.5), (1.5, 3), ([0.3, -2], [0.3, 2]), (0.1, 0.1), (-0.6, np.inf), (-np.inf, -1)]
    for bounds in cases:
        seen.clear()
        result, box = (
            minimize(function, START, method, bounds=bounds),
            scipy.optimize.Bounds(*bounds),
        )
        assert (box.lb <= seen).all() and (seen <= box.ub).all() and len(seen) == result.nfev
        expected = scipy.optimize.minimize(
            scipy.optimize.rosen, START, jac=scipy.optimize.rosen_der, bounds=box, tol=1e-14
        )
        assert result.success
        np.testing.assert_allclose(result.x, expected.x, atol=1e-5)


def test_many_active_bounds():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((80, 50)) * np.logspace(0, -1, 50), rng.standard_normal(80)
    result = minimize(lambda x: ((a @ x - b) ** 2).sum(), np.ones(50), bounds=(0, None))
    expected = scipy.optimize.nnls(a, b)[0]
    np.testing.assert_allclose(result.x, expected, atol=1e-6)
    np.testing.assert_array_equal(result.x == 0, expected == 0)


def test_lbfgs_gets_past_kinks():
    rng = np.random.default_rng(0)
    a, b, slack = rng.standard_normal((30, 12)), rng.standard_normal(30), -np.eye(30)
    costs, rows = np.r_[np.zeros(12), np.ones(30)], np.block([[a, slack], [-a, slack]])
    bounds = [(-0.1, None)] * 12 + [(0, None)] * 30
    expected = scipy.optimize.linprog(costs, rows, np.r_[b, -b], bounds=bounds)
    result = minimize(lambda x: abs(a @ x - b).sum(), np.zeros(12), bounds=(-0.1, None))
    assert result.success
    np.testing.assert_allclose(result.x, expected.x[:12], atol=1e-8)


def test_lbfgs_claims_success_only_at_the_minimum():
    bowl = lambda x, turn, weights, centre: (weights * (turn @ (x - centre)) ** 2).sum()
    solve = lambda *args: minimize(bowl, np.zeros(8, "f4"), args=tuple(map(np.float32, args)))
    rng = np.random.default_rng(0)
    turn, centre = np.linalg.qr(rng.standard_normal((8, 8)))[0], rng.standard_normal(8)
    scaled = solve(np.eye(8), [1] * 7 + [1e-14], centre)
    assert scaled.success
    np.testing.assert_allclose(scaled.x, centre, 1e-4)
    turned = solve(turn, np.logspace(0, 10, 8), centre)
    assert turned.success
    np.testing.assert_allclose(turned.x, centre, atol=1e-2)
    aims = rng.standard_normal(1001).astype("f4")
    large = minimize(lambda x: ((x - aims) ** 2 + abs(x)).sum(), np.ones(1001, "f4"))
    assert large.status == Status.NO_PROGRESS


def test_lbfgs_is_not_stopped_by_elements_in_different_units():
    units = np.float32([1e-3, 1e9])
    result = minimize(lambda x: ((x / units - 1) ** 2).sum(), jnp.zeros(2))
    assert result.success
    np.testing.assert_allclose(result.x, units, 1e-5)
    many = np.tile(units, 600)  # too many for a dense matrix
    assert not minimize(lambda x: ((x / many - 1) ** 2).sum(), jnp.zeros(1200)).success


@pytest.mark.rotating(3)
def test_lbfgs_follows_meyers_valley_and_sees_no_minimum_on_a_slope():
    times, truth = 50 + 5 * np.arange(16.0), np.array([0.0056, 6181, 345])
    model = lambda xp, x: x[0] * xp.exp(x[1] / (times + x[2]))
    misfit = lambda x: ((model(jnp, x) - model(np, truth)) ** 2).sum()
    result = minimize(misfit, jnp.array([0.02, 4000, 250]))
    assert np.allclose(result.x, truth, 0.05) or not result.success
    assert not minimize(lambda x: x[0] + x[1] ** 2, jnp.array([1.0, 2.0])).success


def test_each_reason_for_stopping():
    solve = lambda x=START, **options: minimize(rosenbrock, x, args=(1.0, 1.0), **options)
    there = solve(np.array([1, 1]))
    assert (there.nit, there.nfev, f"{there.status}", there.x.dtype) == (0, 1, "converged", float)
    short = solve(max_steps=3)
    assert (short.nit, short.success, short.status) == (3, False, Status.MAX_STEPS)
    early = solve(target=0.5)
    assert early.status == Status.REACHED_TARGET and early.success and 0.01 < early.fun <= 0.5
    assert solve(target=-1.0).status == Status.ABOVE_TARGET
    assert minimize(jnp.cos, 3.0, tol=0.0).status == Status.PRECISION_LIMIT
    misleading = lambda x: lax.stop_gradient(2 * x * x) - x * x
    assert minimize(misleading, 1.0).status == Status.NO_PROGRESS
    crossed = ft.jit(lambda low: minimize(jnp.cos, 3.0, bounds=(low, 1.0)))(2.0)
    assert crossed.status == Status.CROSSED_BOUNDS and not crossed.success


def test_it_compiles_once_yet_sees_what_has_changed(caplog):
    centre, rule = np.zeros(2), [1.0]
    function = lambda p, size, name: size * ((p[name] - centre) ** 2).sum() + p["b"] ** 2
    start = {"a": np.ones(2), "b": 3}
    with ft.log_compiles(), caplog.at_level(logging.WARNING, "functrace"):
        minimize(function, start, args=(1.0, "a"), tol=1e-8)
        assert caplog.records
        caplog.clear()
        centre += 5
        result = minimize(function, start, args=(2.0, "a"), tol=1e-9, max_steps=50)
        assert not caplog.records
    np.testing.assert_allclose(result.x["a"], 5)

    square = ft.custom_jvp(lambda x: x * x)
    square.defjvp(lambda x, t: (x[0] * x[0], rule[0] * 2 * x[0] * t[0]))
    assert minimize(square, 1.0).success
    rule[0] = -1.0
    assert not minimize(square, 1.0).success


@pytest.mark.parametrize("method", in_rotation(METHODS, ["cma_es"], 8))
def test_the_derivative_is_that_of_the_exact_minimum(method):
    def outcome(inputs):
        function = lambda x: (
            (x[0] - inputs[0] ** 2) ** 2 + (x[1] - x[0]) ** 2 + (x[2] - x[0] - 9) ** 2
        )
        upper = jnp.array([np.inf, np.inf, inputs[1]])
        result = minimize(function, np.zeros(3), method, bounds=(None, upper))
        return jnp.append(result.x, result.fun)

    # With x2 at its bound u: x0 = x1 = (a² + u - 9) / 2, and the value is (a² - u + 9)² / 2.
    expected = [[2, 0.5], [2, 0.5], [0, 1], [48, -12]]
    np.testing.assert_allclose(ft.jit(ft.jacrev(outcome))(np.array([2.0, 1])), expected, atol=1e-4)


@pytest.mark.parametrize("method", in_rotation(METHODS, ["cma_es"], 8))
def test_whether_a_bound_holds_does_not_depend_on_other_elements(method):
    def solution(aim):
        function = lambda x: ((x - aim) ** 2).sum()
        return minimize(function, np.ones(2), method, bounds=(0.0, None)).x

    slopes = ft.jit(ft.jacfwd(solution))
    if method == "lbfgs":
        np.testing.assert_allclose(slopes(np.array([1e6, 1e-3])), np.eye(2), atol=1e-6)
    np.testing.assert_allclose(slopes(np.array([2.0, -1])), np.diag([1, 0]), atol=1e-6)
    np.testing.assert_allclose(slopes(np.array([-2.0, -1])), np.zeros((2, 2)), atol=1e-6)


def test_python_floats_keep_their_precision_when_defaults_are_32_bit():
    function = lambda x, where, a, n: ((x[where] - a * n) ** 2).sum()
    solve = lambda a, x: minimize(function, x, args=(np.arange(2), a, 3)).x[0]
    with ft.enable_x64(False):
        np.testing.assert_allclose(solve(0.1, jnp.zeros(2, jnp.float64)), 0.3, 1e-14)
        np.testing.assert_allclose(ft.grad(solve)(0.1, jnp.zeros(2)), 3, 1e-6)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"method": "newton"}, ValueError, "method must be"),
        ({"bounds": (1, 0)}, ValueError, "bounds are crossed"),
        ({"bounds": (np.nan, 0)}, ValueError, "bounds are crossed"),
        ({"bounds": [(0, 1), (0, 1)]}, TypeError, r"bounds must be a tuple \(lower, upper\)"),
        ({"bounds": (np.zeros(3), 1)}, ValueError, r"bounds\[0\] has shape \(3,\)"),
        ({"x0": {"a": 1}, "bounds": (0, {"b": 1})}, ValueError, r"bounds\[1\] must be a scalar or"),
        ({"sigma": 1.0}, ValueError, "sigma is for"),
        ({"method": "cma_es", "sigma": -1.0}, ValueError, "sigma must be positive"),
        ({"tol": -1.0}, ValueError, "tol must be"),
        ({"max_steps": -1}, ValueError, "max_steps must be"),
        ({"x0": np.zeros(0)}, ValueError, "x0 has no elements"),
        ({"x0": np.ones(2, complex)}, TypeError, "x0 must be float32 or float64"),
        ({"fun": lambda x: x}, TypeError, "fun must return one real number"),
    ],
)
def test_misuse(options, error, message):
    with pytest.raises(error, match=message):
        minimize(**{"fun": rosenbrock, "x0": START, **options})


def test_scipys_interface():
    solve, hessian = ft.scipy.optimize.minimize, scipy.optimize.rosen_hess([1.0, 1.0])
    result = solve(rosenbrock, START, (1.0,), method="BFGS", tol=1e-9)
    assert result.success and result.status == 0 and np.abs(result.jac).max() <= 1e-9
    np.testing.assert_allclose(result.x, 1)
    np.testing.assert_allclose(result.hess_inv, np.linalg.inv(hessian), 0.05)
    short = lambda x: solve(rosenbrock, x, method="BFGS", options={"maxiter": 2}).status
    assert ft.vmap(short)(np.array([START, [1, 1], [np.nan, 0]])).tolist() == [1, 0, -1]
    with pytest.raises(TypeError, match="disp"):
        solve(rosenbrock, START, method="BFGS", options={"disp": True})
    with pytest.raises(NotImplementedError, match="no derivative"):
        ft.grad(lambda a: solve(rosenbrock, START, (a,), method="BFGS").fun)(1.0)

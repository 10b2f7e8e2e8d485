"""The callback, history, inverse Hessian and black-box objectives of `minimize`."""

import pickle

import numpy as np
import pytest
import scipy.optimize

import functrace as ft
import functrace.numpy as jnp
from functrace.optim import Status, minimize
from functrace.optim._objective import compiled

pytestmark = pytest.mark.usefixtures("double_precision")
START = np.array([-1.2, 1.0, 0.5])
METHODS = ["lbfgs", "cma_es"]


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def stopping_after(count, seen):
    def callback(intermediate_result):
        seen.append(intermediate_result)
        if len(seen) == count:
            raise StopIteration

    return callback


@pytest.mark.parametrize("method", METHODS)
def test_a_callback_sees_each_iteration_and_stops_as_in_scipy(method):
    seen = []
    peer = scipy.optimize.minimize(
        rosenbrock, START, method="L-BFGS-B", callback=stopping_after(4, [])
    )
    result = minimize(rosenbrock, START, method, callback=stopping_after(4, seen))
    compilations = compiled.cache_info().misses
    assert (result.nit, result.success) == (peer.nit, peer.success)
    assert result.status == Status.STOPPED and [p.nit for p in seen] == [1, 2, 3, 4]
    np.testing.assert_allclose([p.fun for p in seen], [scipy.optimize.rosen(p.x) for p in seen])
    np.testing.assert_array_equal(result.x, seen[-1].x)

    assert minimize(rosenbrock, START, method, callback=lambda x: x[0] < 9).nit == 1
    assert compiled.cache_info().misses == compilations
    assert minimize(rosenbrock, START, method, callback=lambda x: 1).success
    with pytest.raises(ZeroDivisionError):
        minimize(rosenbrock, START, method, callback=lambda x: 1 / 0)

    whole = minimize(rosenbrock, START, method, history=True)
    _, fun, nit, nfev, success, _ = pickle.loads(pickle.dumps(whole))
    history = ft.device_get(whole).history
    np.testing.assert_array_equal(history.nit, np.arange(nit + 1))
    np.testing.assert_array_equal(history.x[:5], [START, *(p.x for p in seen)])
    assert success and history.fun[-1] == fun and history.nfev[-1] <= nfev
    assert not hasattr(result, "history") and not hasattr(whole, "hess_inv")


@pytest.mark.rotating(3)
def test_the_restarts_at_a_kink_are_reported_and_can_be_stopped():
    kinked = lambda x: 8 * abs(x[1] - x[0] ** 2) + (1 - x[0]) ** 2
    result = minimize(kinked, START[:2], history=True)
    history = ft.device_get(result.history)
    np.testing.assert_array_equal(history.nit, np.arange(result.nit + 1))
    np.testing.assert_allclose(history.fun, list(map(kinked, history.x)), atol=1e-14)
    assert result.fun < 1e-10 and np.diff(history.fun).max() < 1e-13
    for count in int(result.nit) // 2, int(result.nit) - 1:
        cut = minimize(kinked, START[:2], callback=stopping_after(count, []))
        assert (cut.nit, cut.fun, cut.status) == (count, history.fun[count], Status.STOPPED)


@pytest.mark.rotating(2)
def test_details_and_callbacks_under_transforms():
    seen = []

    def solve(a):
        fun = lambda p: jnp.exp(p["x"]) - a * p["x"]
        details = {"history": True, "hess_inv": True, "callback": seen.append}
        result = minimize(fun, {"x": 0.0}, tol=1e-9, max_steps=30, **details)
        return result.x["x"], result

    a = np.array([1.5, 40.0])
    slopes, results = ft.jit(ft.vmap(ft.grad(solve, has_aux=True)))(a)
    np.testing.assert_allclose(slopes, 1 / a, 1e-6)
    np.testing.assert_allclose(results.hess_inv.todense(), 1 / a[:, None, None], 1e-2)
    assert len(seen) == results.nit.sum() and results.nit[0] != results.nit[1]
    for path, nit, end in zip(results.history.x["x"], results.nit, np.log(a)):
        assert (
            path.shape == (31,) and np.isclose(path[nit], end) and (path[nit:] == path[nit]).all()
        )
    with pytest.raises(ValueError, match="known max_steps"):
        ft.jit(lambda x: minimize(rosenbrock, x, history=True))(START)


def test_the_inverse_hessian_is_scipys_for_the_same_steps():
    result = minimize(rosenbrock, START, tol=0.0, max_steps=14, history=True, hess_inv=True)
    path = np.asarray(result.history.x)[-11:]
    s, y = np.diff(path, axis=0), np.diff(list(map(scipy.optimize.rosen_der, path)), axis=0)
    scale = s[-1] @ y[-1] / (y[-1] @ y[-1])  # SciPy's starts from the identity
    expected = scale * scipy.optimize.LbfgsInvHessProduct(s, scale * y).todense()
    np.testing.assert_allclose(result.hess_inv.todense(), expected, 1e-8)
    np.testing.assert_allclose(result.hess_inv @ START, expected @ START, 1e-8)
    with pytest.raises(ValueError, match="cannot multiply"):
        result.hess_inv @ START[:2]

    # This goes on until rounding stops it, and the last steps show only noise.
    end = minimize(rosenbrock, START, tol=0.0, max_steps=999, history=True, hess_inv=True)
    exact = np.linalg.inv(scipy.optimize.rosen_hess(np.ones(3)))
    np.testing.assert_allclose(end.hess_inv.todense(), exact, 0.1)


def test_cma_es_calls_a_black_box_once_for_each_evaluation():
    def simulate(x, calls):
        calls.append(x.copy())
        x -= 2
        return float(x @ x) if x[0] > -2.5 else np.nan

    calls = []
    result = minimize(
        simulate, np.zeros(2), "cma_es", args=(calls,), bounds=(-1, 1), black_box=True
    )
    assert result.success and len(calls) == result.nfev and np.abs(calls).max() <= 1
    np.testing.assert_allclose(result.x, 1, 1e-6)

    solve = lambda fun, **more: minimize(fun, np.zeros(2), "cma_es", bounds=(-1, 2), **more)
    np.testing.assert_allclose(solve(lambda x: scipy.optimize.rosen(np.array(x))).x, 1, 1e-5)
    np.testing.assert_allclose(solve(lambda x: simulate(x, [])).x, 2, 1e-6)
    with pytest.raises(AttributeError, match=r"(?s)'at'.*tracing it raised"):
        solve(lambda x: float(x.at[0].get()))
    with pytest.raises(ft.errors.TracerArrayConversionError):
        solve(lambda x: np.array(x).sum(), black_box=False)
    with pytest.raises(TypeError, match="one real number, not None"):
        solve(lambda x: None, black_box=True)


@pytest.mark.rotating(3)
def test_a_black_box_takes_traced_arguments_and_has_no_derivative():
    root = lambda a: minimize(lambda x, a: abs(float(x) ** 3 - a), 1.0, "cma_es", args=(a,)).x
    np.testing.assert_allclose(ft.vmap(root)(jnp.array([8.0, 27.0])), [2, 3])
    with pytest.raises(NotImplementedError, match="no derivative"):
        ft.grad(root)(8.0)


@pytest.mark.parametrize("method, keyword", [("lbfgs", "black_box"), ("cma_es", "hess_inv")])
def test_a_keyword_of_the_other_method_is_refused(method, keyword):
    with pytest.raises(ValueError, match=f"{keyword} is for"):
        minimize(rosenbrock, START, method, **{keyword: True})

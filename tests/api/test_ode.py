"""Forward and higher derivatives of `odeint`, against closed forms."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.experimental.ode import odeint
from tests.support.rotation import in_rotation

pytestmark = pytest.mark.usefixtures("double_precision")


def solved(p):
    start, rate, drive, times = p[0], p[1], p[2], p[3:]
    field = lambda y, t, rate: {"x": -rate * y["x"], "z": drive * jnp.cos(t)}
    ys = odeint(field, {"x": start, "z": 0.0}, times, rate, rtol=1e-10, atol=1e-10)
    return ys["x"] + ys["z"]


def exact(p):
    start, rate, drive, times = p[0], p[1], p[2], p[3:]
    return start * jnp.exp(-rate * (times - times[0])) + drive * (jnp.sin(times) - jnp.sin(p[3]))


DERIVATIVES = {
    "forward": ft.jacfwd,
    "hessian": lambda f: ft.hessian(lambda p: ((f(p) - 1) ** 2).sum()),
    "reverse twice": lambda f: ft.jacrev(ft.grad(lambda p: ((f(p) - 1) ** 2).sum())),
}


@pytest.mark.parametrize("name", in_rotation(DERIVATIVES, ["forward", "reverse twice"], 4))
def test_derivatives_in_the_start_the_parameters_and_the_times(name):
    derivative = DERIVATIVES[name]
    found, expected = ft.jit(derivative(solved)), ft.jit(derivative(exact))
    # From 0 the solution is constant, so its own steps are far too long for its derivatives.
    for start in 1.5, 0.0:
        p = jnp.array([start, 1.3, start, 0.5, 0.6, 4.0])
        np.testing.assert_allclose(found(p), expected(p), 1e-7, 1e-8)


@pytest.mark.rotating(4)
def test_a_mapped_hessian_with_a_traced_integer_and_a_fixed_argument():
    def end(rate, power, zero):
        field = lambda y, t: -rate * power * y + jnp.sqrt(zero)
        return odeint(field, 1.0, jnp.array([0.0, 1.0]))[1]

    rates, powers = np.array([0.5, 1.0]), np.array([2, 3])
    twice = ft.jacfwd(ft.jacfwd(lambda rate: ft.vmap(end)(rate * rates, powers, 0 * rates)))
    np.testing.assert_allclose(twice(1.0), (rates * powers) ** 2 * np.exp(-rates * powers), 1e-6)

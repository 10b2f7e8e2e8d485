"""Complex functions near zero, on the axes and at overflow, one part at a time."""

import mpmath as mp
import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp

INF = np.inf
CASES = {
    "log1p": (jnp.log1p, mp.log1p, [3e-6, -2e-8 + 1e-8j, 1e-12 - 3e-12j, -3e38 - 3e38j]),
    "expm1": (jnp.expm1, mp.expm1, [1e-9 + 1e-9j, 200, 89.6 + 1.5j, -50 + 2j]),
    "sinh": (jnp.sinh, mp.sinh, [89.6 - 0.7j, -200, 2j]),
    "cos": (jnp.cos, mp.cos, [-0.7 + 89.6j, 200j]),
    "asin": (jnp.arcsin, mp.asin, [3e38 - 3e38j, 1e-20j]),
    "acosh": (jnp.arccosh, mp.acosh, [-3e38 + 3e38j]),
    "logistic": (ft.lax.logistic, lambda z: 1 / (1 + mp.exp(-z)), [-200 + 1j, 200 + 1j, -3 + 1j]),
    "fifth_power": (lambda z: z**5, lambda z: z**5, [1e20, 1e20j, 1e20 + 1e20j, 3 + 1j]),
    "inverse_cube": (lambda z: z**-3, lambda z: z**-3, [1e20 + 1e20j, 1e-20]),
}


def parts(z):
    return np.array([np.real(z), np.imag(z)])


@pytest.mark.parametrize("name", CASES)
def test_each_part_is_right_though_the_other_may_overflow(name):
    function, oracle, points = CASES[name]
    z = np.array(points, np.complex64)
    with mp.workdps(100), np.errstate(over="ignore"):
        expected = np.array([complex(oracle(mp.mpc(v))) for v in z.tolist()]).astype(np.complex64)
    for form in function, ft.jit(function):
        np.testing.assert_allclose(parts(np.asarray(form(jnp.asarray(z)))), parts(expected), 1e-5)


@pytest.mark.parametrize("name", ["arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh"])
def test_compiled_inverse_functions_at_infinity(name):
    z = np.array([complex(INF, 0), complex(-INF, 1), complex(1, INF), complex(INF, -INF)], "F")
    found = np.asarray(ft.jit(getattr(jnp, name))(z))
    np.testing.assert_allclose(parts(found), parts(getattr(np, name)(z)), 1e-6)

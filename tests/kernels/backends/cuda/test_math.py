"""A GPU's maths functions over the whole range of floats, against NumPy and SciPy in float64."""

import numpy as np
import pytest
import scipy.special

import functrace as ft
import functrace.numpy as jnp
from tests.support.backends import needs_gpu

pytestmark = needs_gpu

ELEMENTARY = "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh"
ELEMENTARY += " arcsin arccos arctan arcsinh arccosh arctanh"
SPECIAL = "erf erfc erfcx expit gammaln digamma ndtri i0e i1e"


def numbers(dtype):
    """Poles are left out, and so are subnormal numbers, whose error is not relative."""
    most = np.log10(np.finfo(dtype).max) - 2
    sizes = np.concatenate([np.logspace(-most, most, 90), np.geomspace(0.12, 1100.3, 90)])
    return np.concatenate([sizes, -sizes[sizes < 2000], [np.inf, np.nan]]).astype(dtype)


def assert_agrees(function, reference, compiled, *arguments, has_roots=False):
    dtype = arguments[0].dtype
    with np.errstate(all="ignore"):
        expected = reference(*(x.astype(np.float64) for x in arguments)).astype(dtype)
    with ft.config.override("enable_x64", True), ft.config.override("device", "cuda"):
        got = np.asarray((ft.jit(function) if compiled else function)(*map(jnp.array, arguments)))
    tolerance = 1e-4 if dtype == np.float32 else 1e-9
    floor = 10 * np.finfo(dtype).eps if has_roots else np.finfo(dtype).tiny
    close = np.isclose(got, expected, tolerance, floor, equal_nan=True)
    assert close.all(), np.stack([*arguments, got, expected], -1)[~close][:9]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
class TestMaths:
    @pytest.mark.parametrize("name", ELEMENTARY.split())
    def test_elementary(self, name, dtype, compiled):
        assert_agrees(getattr(jnp, name), getattr(np, name), compiled, numbers(dtype))

    @pytest.mark.parametrize("name", SPECIAL.split())
    def test_special(self, name, dtype, compiled):
        functions = (getattr(module, name) for module in (ft.scipy.special, scipy.special))
        assert_agrees(*functions, compiled, numbers(dtype), has_roots=name == "digamma")

    @pytest.mark.parametrize("name", ["gammainc", "gammaincc"])
    def test_incomplete_gamma(self, name, dtype, compiled):
        functions = (getattr(module, name) for module in (ft.scipy.special, scipy.special))
        grid = np.meshgrid(*[np.geomspace(1e-4, 3000, 25, dtype=dtype)] * 2)
        assert_agrees(*functions, compiled, *grid)

    def test_incomplete_beta(self, dtype, compiled):
        sizes, x = np.geomspace(1e-2, 300, 9), [0, 1e-9, 0.01, 0.3, 0.5, 0.99, 1]
        grid = [x.astype(dtype) for x in np.meshgrid(sizes, sizes, x)]
        assert_agrees(ft.scipy.special.betainc, scipy.special.betainc, compiled, *grid)

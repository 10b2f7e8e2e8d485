"""hyp1f1 and hyp2f1 where their series cancel or are long, against mpmath."""

import functools

import mpmath
import numpy as np
import pytest

import functrace as ft
from functrace.scipy import special

POINTS = {
    "hyp1f1": [
        (-60, 1, 30),
        (-60.5, 0.3, 100),
        (-20, 1, 200),
        (-3, 2, -40),  # its slope in a is a series that cancels
        (50.5, 2, -40),
        (4, 1, -100),
        (1.5, 2.7, -1e9),
        (-2, 2.7, -1e9),
        (-3.5, 300, -2e4),
        (-3000.5, 1, 1000),  # on its way down in b, the recurrence passes 1e-600
        (-300, -70.3, 30),
        (45.25, -37.125, -80.5),
        (-120.5, -90.25, -60),
    ],
    "hyp2f1": [
        (-20.5, 1.5, 40, -3),
        (-60, 30, 40, 0.3),
        (-4, 2.5, 1.5, -7),
        (0.5, 1, 4, 1),
        (1, 1, 2, 1 - 1e-12),
        (-0.9, -4.1, 12.3, 1 - 1e-11),  # its slope in x is a trace of its slope in log(1 - x)
        (0.3, 2.5, 1.7, -1e9),
        (200.5, -199.25, 1, 0.3),
        (31.5, 36.75, -16.25, -300),
        (42.125, -36.5, 17, 1 - 2**-10),
    ],
}


def reference(name, *point):
    with mpmath.workdps(max(mpmath.mp.dps, 60)):
        return getattr(mpmath, name)(*point)


@pytest.mark.parametrize("name", POINTS)
def test_values(name):
    with ft.enable_x64():
        values = ft.jit(getattr(special, name))(*np.array(POINTS[name], float).T)
    np.testing.assert_allclose(values, [float(reference(name, *p)) for p in POINTS[name]], 1e-9)


@pytest.mark.rotating(4)
@pytest.mark.parametrize("name", POINTS)
def test_all_slopes(name):
    points = np.array(POINTS[name], float)
    function = lambda point: getattr(special, name)(*point)
    with ft.enable_x64():
        slopes = ft.jit(ft.vmap(ft.grad(function)))(points)
    with mpmath.workdps(60):
        for point, found in zip(points, np.asarray(slopes)):
            # From below, since x may be 1.
            steps = np.eye(len(point), dtype=int) * mpmath.mpf(10) ** -25
            here = reference(name, *point)
            expected = [float((here - reference(name, *point - h)) / h.sum()) for h in steps]
            np.testing.assert_allclose(found, expected, 1e-8, err_msg=str(point))


@pytest.mark.rotating(4)
def test_second_derivatives_of_a_polynomial():
    point = np.array([-3.0, 2, -40])
    with ft.enable_x64():
        found = ft.jit(ft.jacfwd(ft.jacfwd(lambda p: special.hyp1f1(*p))))(point)
    unit, function = np.eye(3, dtype=int), functools.partial(reference, "hyp1f1")
    with mpmath.workdps(40):
        expected = [[float(mpmath.diff(function, point, i + j)) for i in unit] for j in unit]
    np.testing.assert_allclose(found, expected, 1e-9, 1e-20)


def test_terms_that_underflow_and_then_rise_again():
    a, b, x = map(mpmath.mpf, (0.5, -3000.5, 840))
    with mpmath.workdps(30):  # mpmath's own function stops where the terms are small
        ratios = [(a + k) * x / ((b + k) * (k + 1)) for k in range(6000)]
        expected = float(1 + np.cumprod(ratios).sum())
    with ft.enable_x64():
        assert special.hyp1f1(0.5, -3000.5, 840.0) == pytest.approx(expected, 1e-10)


def test_huge_parameters_roots_and_poles():
    cases = {
        (2.5, 1e12, -3e12): 4**-2.5,  # the limit for a large b
        (-1e12, 1, 1e-9): float(mpmath.besselj(0, 2 * mpmath.sqrt(1000))),  # and for a large a
        (1e300, 1, 1e300): np.inf,
        (1e8, 1e9, -1e9): 0,
        (-1, 1, 1): 0,
        (1, -3, 2): np.inf,
    }
    with ft.enable_x64():
        found = [special.hyp1f1(*map(float, point)) for point in cases]
        np.testing.assert_allclose(found, list(cases.values()), 1e-8)
        found = special.hyp2f1(np.array([1e3, 2]), np.array([1e3, 3]), np.array([5e3, 1e9]), 1.0)
        np.testing.assert_allclose(found, [float(mpmath.hyp2f1(1e3, 1e3, 5e3, 1)), 1 + 6e-9], 1e-10)
        with pytest.raises(NotImplementedError, match="would take minutes"):
            special.hyp1f1(-1e15, 1.0, 100.0).block_until_ready()

"""Derivatives of high order along a curve."""

import math

import numpy as np

import functrace as ft
import functrace.numpy as jnp
from functrace.experimental.jet import jet


def test_the_chain_rule_to_third_order():
    h = [0.5**3, 3 * 0.5**2, 6 * 0.5, 6.0]
    sine, cosine = math.sin(h[0]), math.cos(h[0])
    value, terms = jet(jnp.sin, (h[0],), (h[1:],))
    second = cosine * h[2] - sine * h[1] ** 2
    third = cosine * (h[3] - h[1] ** 3) - 3 * sine * h[1] * h[2]
    np.testing.assert_allclose([value, *terms], [sine, cosine * h[1], second, third], rtol=1e-5)


def test_taylor_coefficients_of_a_quotient_under_jit_and_grad():
    def coefficients(scale):  # of scale * t / (1 - t)
        series = [[1.0] + [0.0] * 5, [-1.0] + [0.0] * 5]
        return jnp.stack(jet(lambda x, y: scale * x / y, (0.0, 1.0), series, False)[1])

    np.testing.assert_allclose(ft.jit(coefficients)(2.0), np.full(6, 2), rtol=1e-6)
    np.testing.assert_allclose(ft.grad(lambda scale: coefficients(scale).sum())(2.0), 6, rtol=1e-6)

"""FMA contraction: equal products cancel exactly, and other products are still fused."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax


def _in_loop(a, b):
    outside = b * b
    return lax.scan(lambda c, s: (c, (a + s) * (a + s) - outside), 0.0, jnp.zeros(3))[1]


def _against_last_step(a, b):
    step = lambda last, x: (lax.stop_gradient(x) * 1.0 * x[::-1][::-1], x * x - last)
    return lax.scan(step, b * b, jnp.stack([a, b, a]))[1]


def _summed_in_loop(a, b):
    add = lambda total, pair: (total + pair[0] * pair[1], None)
    return lax.scan(add, jnp.zeros_like(a), (jnp.stack([a, b]), jnp.stack([a, -b])))[0]


def _spaced(x, y):
    return jnp.zeros((*x.shape, 65), x.dtype).at[..., 0].set(x).at[..., 64].set(y)


ZERO_FOR_EQUAL_OPERANDS = [
    lambda a, b: a * a - b * b,
    lambda a, b: a * a + (-b) * b,
    lambda a, b: -(a * a) + b**2,
    lambda a, b: (a - b) + a * a - b * b,
    lambda a, b: a * a - jnp.where(a > 0, b * b, b**2),
    lambda a, b: a * a - jnp.roll(jnp.roll(b * b, 1), -1),
    lambda a, b: a * a - lax.optimization_barrier(b * b),
    lambda a, b: a * a - lax.cond(b[0, 0] > 0, jnp.square, lambda x: x * x, b),
    lambda a, b: 0.1 * a - 0.1 * b,
    lambda a, b: 1e21 * a - jnp.floor(1e21 * b),
    lambda a, b: jnp.cross(a[:, :3], b[:, :3]),
    lambda a, b: (lax.complex(a, a[::-1]) * lax.complex(b, -b[::-1])).imag,
    lambda a, b: (a * a).sum(1) - (a * b).sum(1),
    lambda a, b: (a * a)[:, :3].mean(1) - (a * b)[:, :3].mean(1),
    lambda a, b: jnp.mean(jnp.stack([a, b]) ** 2, 0) - jnp.mean(jnp.stack([a, b]), 0) ** 2,
    lambda a, b: (_spaced(a, b) * _spaced(a, -b)).sum(-1),
    lambda a, b: (jnp.stack([a, a[::-1]], -1) * jnp.stack([b[::-1], -b], -1)).sum(-1),
    _in_loop,
    _against_last_step,
    _summed_in_loop,
]


def _check_cancellation(dtype):
    x = jnp.array(np.random.default_rng(0).normal(size=(6, 37)), dtype)
    # Alone, so that no product has a second reader.
    everything = lambda a, b: [f(*lax.optimization_barrier((a + n, b + n))) for n, f in cases]
    cases = list(enumerate(ZERO_FOR_EQUAL_OPERANDS))
    for run in everything, ft.jit(everything):
        assert [n for n, result in enumerate(run(x, x + 0)) if np.any(result)] == []


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_equal_products_cancel(dtype):
    _check_cancellation(dtype)


def test_equal_products_cancel_in_numba():
    x = np.random.default_rng(0).normal(size=(6, 37)).astype(np.float32)
    with ft.config.override("device", "cpu"), ft.config.override("cpu_code", "numba"):
        assert not np.any(ft.jit(_summed_in_loop)(x, x.copy()))


def test_an_argument_or_a_constant_may_be_an_equal_product():
    x = np.random.default_rng(0).normal(size=99).astype(np.float32)
    assert not np.any(ft.jit(lambda square, x: square - x * x)(x * x, x))
    assert ft.jit(lambda y: y * y - jnp.square(x[0]))(x[0]) == 0


def _listing(function, *arguments):
    plan = ft.jit(function).lower(*arguments).compile(device="cpu").executable.plan
    return "\n".join(kernel.text for kernel in plan.kernels)


def test_products_that_meet_no_other_are_fused():
    x = jnp.ones((4, 100))
    step = lambda _, y: jnp.sign(y) + 0.01 * y
    for function in (
        lambda a, b: (3 * a + 0.1) * a - 0.7,
        lambda a, b: jnp.sign(a) - b * b,
        lambda a, b: a * a + b * b,
        lambda a, b: lax.fori_loop(0, 9, step, a),
    ):
        assert "fma(" in _listing(function, x, x)
    for function in lambda a, b: ((a - b) ** 2).sum(1), lambda a, b: a @ b[0]:
        assert "mul(v" not in _listing(function, x, x)


def test_a_fused_product_rounds_once():
    a = np.full(9, 1 + 2.0**-12, np.float32)
    found = ft.jit(lambda a: (a * a - jnp.sign(a), jnp.sign(a) - a * a[::-1]))(a)
    assert found[0][0] == -found[1][0] == 2.0**-11 + 2.0**-24

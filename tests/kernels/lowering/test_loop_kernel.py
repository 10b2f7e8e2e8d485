"""How much code a loop may become inside one kernel."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.kernels.ir.parts import steps_with_parts
from functrace.kernels.ir.plan import Launch
from tests.support.backends import plan_of

normal = lambda *shape: np.random.default_rng(shape).standard_normal(shape, np.float32)


def kernel_texts(function, *arguments):
    steps = steps_with_parts(plan_of(function, *arguments, device="cpu").steps)
    return [step.kernel.text for step in steps if isinstance(step, Launch)]


@pytest.mark.parametrize(("width", "is_one_kernel"), [(3, True), (12, False)])
def test_maths_on_a_wide_state_keeps_real_loops(width, is_one_kernel):
    step = lambda xp, x: x + xp.sin(x[:, None] - x[:, :, None]).mean(2) / 8
    function = lambda x: lax.fori_loop(0, 9, lambda _, x: step(jnp, x), x)
    x = expected = normal(32, width)
    texts = kernel_texts(function, x)
    assert any("sequential" in text for text in texts) == is_one_kernel
    assert sum(text.count("\n") for text in texts) < 600
    for _ in range(9):
        expected = step(np, expected.astype(float))
    np.testing.assert_allclose(ft.jit(function)(x), expected, atol=1e-5)


def test_hundreds_of_hoisted_loads_are_right():
    step = lambda x, matrix: (matrix * x[:, None]).sum(2) / 3
    function = lambda x, matrix: lax.fori_loop(0, 5, lambda _, x: step(x, matrix), x)
    x, matrix = normal(17, 8), normal(17, 8, 8)
    expected = np.linalg.matrix_power(matrix.astype(float) / 3, 5) @ x[..., None]
    np.testing.assert_allclose(ft.jit(function)(x, matrix), expected[..., 0], atol=1e-5)

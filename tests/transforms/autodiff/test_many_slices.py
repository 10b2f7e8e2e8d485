"""Cutting an array into many parts costs time in proportion to their number."""

import cProfile

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.transforms.simplify.driver import simplify

CUTS = {
    "rows": [np.s_[i] for i in range(40)],
    "elements": [np.s_[i, j] for j in range(6) for i in range(0, 40, 3)],
    "windows": [np.s_[i : i + 3, 1:] for i in range(38)],
    "mixed": [np.s_[i % 7 :: 1 + i % 3, i % 6] for i in range(30)] + [np.s_[3:3], np.s_[5]] * 2,
}


@pytest.mark.parametrize("name", CUTS)
def test_gradient_of_many_slices(name):
    x, expected = np.arange(240, dtype=np.float32).reshape(40, 6), np.ones((40, 6))
    for weight, cut in enumerate(CUTS[name]):
        expected[cut] += 2 * weight * x[cut]
    loss = lambda x: x.sum() + sum(w * (x[cut] ** 2).sum() for w, cut in enumerate(CUTS[name]))
    np.testing.assert_array_equal(ft.grad(loss)(x), expected)
    if name != "mixed":
        program = ft.make_jaxpr(ft.grad(loss))(x)
        assert sum(e.results[0].type.size for e in program.equations) < 40 * x.size


def test_unstacking_a_stack_simplifies_in_linear_time():
    def calls(count):
        program = ft.make_jaxpr(lambda xs: jnp.unstack(jnp.stack(xs)))([jnp.ones(3)] * count)
        with cProfile.Profile() as profile:
            assert not simplify(program).equations
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(1000) < 12 * calls(100)

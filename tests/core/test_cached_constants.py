"""Code that fills a cache while it is being transformed."""

import functools

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.errors import LeakedTracerError


@pytest.mark.parametrize("transform", [ft.vmap, ft.jacfwd, lambda f: ft.vmap(ft.grad(f))])
def test_a_constant_that_was_cached_under_a_transform_stays_usable(transform):
    table = functools.cache(lambda: jnp.exp(np.arange(3.0)) + jnp.ones(3))
    transform(lambda x: (x * table()).sum())(jnp.ones(3))
    np.testing.assert_allclose(2 * table(), 2 * np.exp([0, 1, 2]) + 2, rtol=1e-6)
    assert ft.grad(lambda x: x * table()[0])(1.0) == 2


@pytest.mark.parametrize("value", [lambda x: x + 1, lambda x: lax.axis_index("i") + 1])
def test_what_varies_is_still_a_leak(value):
    kept = []
    ft.vmap(lambda x: kept.append(value(x)), axis_name="i")(jnp.ones(3))
    with pytest.raises(LeakedTracerError):
        kept[0] + 1


def test_a_scalar_made_while_tracing_is_a_constant_that_can_be_replaced():
    def replaced(later):
        count = jnp.array(0)
        closed = ft.make_jaxpr(lambda x: x * count.astype(float) + 0)(1.0)
        return ft.core.eval_jaxpr(closed.jaxpr, [later], 2.0)[0]

    assert ft.jit(replaced)(5) == 10


def test_a_python_float_among_the_constants_has_the_default_width():
    def closing(a):
        closed = ft.make_jaxpr(lambda x: (a + 1) * x)(jnp.float32(1))
        assert [x.dtype for x in closed.consts] == [np.float32]
        return ft.core.eval_jaxpr(closed.jaxpr, closed.consts, jnp.float32(3))[0]

    assert ft.value_and_grad(closing)(0.5) == (4.5, 3)

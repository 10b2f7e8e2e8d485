"""Transposes between convolutions cancel, and no value changes."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.core.tracing import interpret
from functrace.kernels.passes.layouts import with_convolution_layouts
from functrace.primitives import movement
from functrace.transforms.simplify.driver import simplify
from tests.support.arrays import normal


def batch_norm(x):
    return (x - x.mean((0, 2, 3), keepdims=True)) / x.std((0, 2, 3), keepdims=True)


def group_norm(x):
    groups = x.reshape(2, 2, 3, *x.shape[2:])
    return (groups / groups.std((2, 3, 4), keepdims=True)).reshape(x.shape)


BETWEEN = {
    "batch norm": batch_norm,
    "group norm": group_norm,
    "bias": lambda x: jnp.tanh(x + jnp.arange(6.0)[:, None, None]) * jnp.arange(7.0),
    "pool": lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 1, 3, 2), (1, 1, 2, 2), "SAME"),
    "upsample": lambda x: jnp.repeat(jnp.repeat(x, 2, 2), 2, 3),
    "skip": lambda x: jnp.concatenate([x[:, 2:] ** 2, jnp.flip(x[:, :2], 3)], 1),
    "gate": lambda x: x * x.reshape(2, 6, -1).max(-1)[..., None, None],
}
OBSTACLES = {
    "merged axes": lambda x: jnp.sin(x.reshape(2, -1) * jnp.arange(210.0)).reshape(x.shape),
    "regrouped axes": lambda x: (x.reshape(2, 2, 3, 7, 5) * jnp.arange(5.0)).reshape(2, 6, 1, 35),
    "two orders": lambda x: x[..., :5] * x[..., :5].swapaxes(2, 3),
    "running sum": lambda x: x + jnp.cumsum(x, 2),
}


@pytest.mark.parametrize("name", BETWEEN | OBSTACLES)
def test_work_between_convolutions(name):
    def loss(first, second, x):
        between = (BETWEEN | OBSTACLES)[name](lax.conv(x, first, (1, 1), "SAME"))
        return jnp.sin(lax.conv(between, second, (2, 1), "SAME")).sum()

    arguments = [jnp.asarray(normal(*s) / 4) for s in [(6, 3, 3, 3), (4, 6, 3, 1), (2, 3, 5, 7)]]
    gradient = ft.value_and_grad(loss, (0, 1, 2))
    program = with_convolution_layouts(simplify(ft.make_jaxpr(gradient)(*arguments).program))
    program.check()
    for got, expected in zip(interpret(program, arguments), ft.tree.leaves(gradient(*arguments))):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4 * np.abs(expected).max())
    if name in BETWEEN:
        forward = with_convolution_layouts(simplify(ft.make_jaxpr(loss)(*arguments).program))
        moved = [e.operands[0] for e in forward.equations if e.primitive is movement.transpose]
        assert set(moved) == set(forward.inputs)

"""A mapped loop with long reductions or matmuls inside is one kernel, whose threads share those."""

import random

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.kernels.backends.gpu import search
from functrace.kernels.ir.plan import Launch, Repeat
from tests.support.arrays import normal
from tests.support.backends import needs_gpu, plan_of
from tests.support.gpu_interpreter import simulating


def descent(starts, x):
    loss = lambda w: jnp.logaddexp(0, x @ w).mean() + w @ w
    step = lambda w, _: (w - 0.3 * ft.grad(loss)(w), loss(w))
    return ft.vmap(lambda w: lax.scan(step, w, None, 12))(starts)


def stepping_out(starts, x):
    is_inside = lambda w: jnp.exp((x * w).sum(1)).max() < 5000
    widen = lambda w, _: (lax.while_loop(is_inside, lambda w: 1.5 * w, w) / 7, None)
    return ft.vmap(lambda w: lax.scan(widen, w, None, 3)[0])(starts)


ARGUMENTS = normal(37, 5), normal(101, 5)


def check(function, device):
    with ft.config.override("device", "cpu"):
        expected = function(*ARGUMENTS)
    with ft.config.override("device", device):
        got = ft.jit(lambda *arrays: function(*arrays))(*ARGUMENTS)
    for x, y in zip(ft.tree.leaves(got), ft.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, 1e-4, 1e-5)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("function", [descent, stepping_out])
def test_in_the_interpreter(function, seed):
    with simulating(random.Random(seed)):
        plan = plan_of(function, *ARGUMENTS, device="simulated")
        assert all(isinstance(step, Launch) for step in plan.steps)
        check(function, "simulated")


@pytest.mark.parametrize(("layers", "width"), [(250, 12), (12, 40)])
def test_a_chain_of_matmuls_keeps_its_steps_without_a_search(layers, width, monkeypatch):
    def chain(x, first, w):
        def step(x, _):
            h = x @ first
            for _ in range(layers):
                h = h @ w
            return h @ first.T, None

        return lax.scan(step, x, None, 9)[0]

    searched, best = [], search.Search.best
    monkeypatch.setattr(search.Search, "best", lambda x: searched.append(x) or best(x))
    with simulating():
        arguments = normal(100, 12), normal(12, width), normal(width, width)
        plan = plan_of(chain, *arguments, device="simulated")
    assert any(isinstance(step, Repeat) for step in plan.steps)
    assert all(len(space.summary.loops) < layers for x in searched for space in x.spaces.values())


@needs_gpu
@pytest.mark.parametrize("function", [descent, stepping_out])
def test_on_the_gpu(function):
    check(function, "cuda")

"""Shifts, pads and windows along a split axis send only their edges."""

import random

import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import P, lax
from tests.support.lockstep import checked, sent


def convolved(x, w, stride=1, dilation=1, padding="SAME"):
    axes = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, (stride, 1), padding, None, (dilation, 1), axes)


def random_step(chance):
    a, b, axis = chance.randint(0, 3), chance.randint(0, 3), chance.choice([0, 0, 1])
    along = lambda f: lambda x: f(x.swapaxes(0, axis)).swapaxes(0, axis)
    widths, mode = ((a, b), (0, 0)), chance.choice(["constant", "edge", "wrap"])
    kernel = lambda x: jnp.arange(1.0, a + 2).reshape(-1, 1, 1, 1)
    steps = [
        lambda x: x[a : len(x) - b],
        lambda x: x[a::2],
        lambda x: jnp.pad(x, widths, mode),
        lambda x: lax.pad(x, 0.0, [(a, b, 1), (0, 0, 0)]),
        lambda x: jnp.roll(x, a - b, 0),
        lambda x: jnp.concatenate([x[:a] + 1, x, x[-1:] * 2]),
        lambda x: x[1:] - x[:-1],
        lambda x: jnp.sin(x) + jnp.arange(len(x))[:, None],
        lambda x: x - x.mean(0) + x.max(0) + x[-1],
        lambda x: x + (x.T @ x).sum(0) / 99,
        lambda x: x.at[1:-1].set(x[2:] + x[:-2]),
        lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (a + 1, 1), (1 + b % 2, 1), "SAME"),
        lambda x: convolved(x[None, ..., None], kernel(x), 1 + b % 2, 1 + b // 2)[0, ..., 0],
        lambda x: lax.fori_loop(0, 2, lambda _, y: jnp.roll(y, 1, 0) + x, x),
    ]
    step = along(chance.choice(steps))
    return lambda x: step(x) if min(x.shape) > 7 else x


def check_chain(seed):
    chance = random.Random(seed)
    steps = [random_step(chance) for _ in range(chance.randint(1, 4))]

    def chain(x):
        for step in steps:
            x = step(x)
        return x

    sizes, spec = chance.choice([((2,), P("x")), ((4,), P("x")), ((3, 2), P("x", "y"))])
    with_slope = lambda x: (chain(x), ft.grad(lambda x: (chain(x) ** 2).sum())(x))
    checked(with_slope if seed % 2 else chain, sizes, ((48, 16), spec), tolerance=1e-4)


def test_random_chains(rotation):
    for seed in rotation.sample("halos", range(1000), 30):
        check_chain(seed)


@pytest.mark.parametrize("devices", [2, 8])
def test_a_stencil_sends_one_row_each_way(devices):
    def laplacian(u):
        wide = jnp.pad(u, 1)
        return wide[2:, 1:-1] + wide[:-2, 1:-1] + wide[1:-1, 2:] + wide[1:-1, :-2] - 4 * u

    partitioned = checked(laplacian, (devices,), ((64, 10), P("x")))
    assert sent(partitioned) == {"permute": 2 * 10 * 4} and partitioned.outputs == (P("x"),)


@pytest.mark.parametrize("stride", [1, 2])
def test_convolutions_of_split_images_gather_nothing(stride):
    loss = lambda w, x: (convolved(jnp.tanh(convolved(x, w)), w, stride) ** 2).sum()
    partitioned = checked(ft.grad(loss), (4,), ((3, 3, 2, 2), P()), ((2, 32, 8, 2), P(None, "x")))
    assert sent(partitioned).keys() == {"permute", "all-reduce"}

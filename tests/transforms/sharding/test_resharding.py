"""From any layout to any other, against NumPy's own selection of each device's elements."""

import random

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import P
from functrace.core.meshes import AbstractMesh
from functrace.core.tracing import trace_closed
from functrace.primitives.indexed import gather
from functrace.primitives.movement import reshaped
from functrace.transforms.sharding.layouts import SUM, Grid, Split
from functrace.transforms.sharding.partition import Partitioned
from functrace.transforms.sharding.resharding import resharded
from tests.support.lockstep import checked, run_in_lockstep, sent


def random_layout(chance, grid, shape):
    def options(size):
        yield from (None, SUM)
        for dim, length in enumerate(shape):
            for stride in range(1, length + 3):
                if length % (stride * size) == 0:
                    yield Split(dim, stride)
                elif abs(length - stride * size) <= 3 or stride == length + 1:
                    yield Split(dim, stride, ragged=True)

    while not grid.is_consistent(layout := tuple(chance.choice([*options(n)]) for n in grid.sizes)):
        pass
    return layout


def held(whole, grid, layout, place):
    """Sums have all their value on member 1. What lies beyond the end is NaN."""
    indices = [np.arange(length) for length in whole.shape]
    for x, size, member in zip(layout, grid.sizes, place):
        if x == SUM:
            whole = whole * (member == 1)
        elif x and x.ragged:
            count = grid.local_shape(whole.shape, layout)[x.dim]
            indices[x.dim] = np.minimum(member * x.stride + np.arange(count), whole.shape[x.dim])
        elif x:
            indices[x.dim] = indices[x.dim][indices[x.dim] // x.stride % size == member]
    return np.pad(whole, (0, 1), constant_values=np.nan)[np.ix_(*indices)]


def check_route(seed):
    chance = random.Random(seed)
    sizes = chance.choice([(2,), (3,), (4,), (2, 2), (2, 3), (4, 2), (2, 2, 2)])
    grid, shape = (
        Grid(tuple("xyz"[: len(sizes)]), sizes),
        chance.choice([(24,), (12, 8), (8, 1, 6)]),
    )
    source, target = (random_layout(chance, grid, shape) for _ in range(2))
    whole = np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
    parts = lambda layout: np.stack([held(whole, grid, layout, k) for k in np.ndindex(sizes)])

    def convert(stack):
        x = resharded(gather(stack, grid.member(range(len(sizes)))), grid, shape, source, target)
        return [reshaped(x, (1, *x.shape))]

    stack = jnp.asarray(parts(source))
    program = Partitioned(trace_closed(convert, [stack.type]), (P(),), (P(grid.names),), ())
    (found,) = run_in_lockstep(program, AbstractMesh(sizes, grid.names), [stack])
    summed = tuple(axis for axis, x in enumerate(target) if x == SUM)
    total = lambda x: np.reshape(np.asarray(x), sizes + x.shape[1:]).sum(summed)
    found, expected = total(found), total(parts(target))
    assert (found == expected)[~np.isnan(expected)].all(), (grid, shape, source, target)


def test_random_layouts(rotation):
    with ft.config.override("device", "cpu"):
        for seed in rotation.sample("routes", range(3000), 150):
            check_route(seed)


@pytest.mark.parametrize(
    ("sizes", "source", "target", "expected"),
    [
        ((4,), P(), P("x"), {}),
        ((4,), P("x"), P(), {"all-gather": 192}),
        ((4,), P("x"), P(None, "x"), {"all-to-all": 48}),
        ((2, 2), P("x", "y"), P("y", "x"), {"permute": 64}),
        ((2, 2), P(("x", "y")), P("x"), {"all-gather": 64}),
        ((2, 2), P("x"), P(None, "y"), {"all-gather": 64}),
    ],
)
def test_each_change_takes_its_own_collective(sizes, source, target, expected):
    assert sent(checked(lambda x: x, sizes, ((8, 8), source), outputs=[target])) == expected

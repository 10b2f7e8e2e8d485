"""Chains of pads, concats, gathers and views, in rows long enough for peeling and for tails.

The arguments lie against unreadable pages, so a load that has wrongly lost its mask crashes.
"""

import random

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from tests.fuzz.checks import fenced


def moved(xp, x, other, seed):
    """The same steps in NumPy and in ours. None rounds, since the values are small integers."""
    chance = random.Random(seed)
    for _ in range(chance.randint(2, 5)):
        axis = chance.randrange(x.ndim)
        length, before = x.shape[axis], (slice(None),) * axis
        widths = [(chance.randint(0, 3), chance.randint(0, 3)) for _ in x.shape]
        places = np.array([chance.randrange(length) for _ in range(chance.randint(1, 40))])
        first, step = chance.randrange(min(length, 3)), chance.choice([1, 1, 2, 3, 7])
        match chance.randrange(9):
            case 0 | 1:
                x = xp.pad(x, widths)
            case 2:
                x = x + xp.roll(x, chance.randint(-3, 3), axis)
            case 3:
                x = xp.concatenate([x[(*before, slice(first + 1))] * 2, -x], axis)
            case 4:
                x = x[(*before, slice(first, None, step))]
            case 5:
                x = x[(*before, places)]
            case 6:
                x = xp.swapaxes(xp.flip(x, axis), axis, -1)
            case 7:
                x = xp.where(x.sum(axis, keepdims=True, dtype=x.dtype) > 0, x, x * other[0])
            case 8:
                both = xp.stack([x, x * other[1]], axis + 1)
                x = both.reshape(*x.shape[:axis], 2 * length, *x.shape[axis + 1 :])
    return x, x.max(-1)


@pytest.mark.parametrize("seed", range(24))
def test_chains_of_movements(seed):
    chance, rng = random.Random(seed), np.random.default_rng(seed)
    shape = [chance.choice([1, 2, 5, 9, 21]) for _ in range(chance.randint(0, 2))]
    dtype = chance.choice([np.float32, np.float32, np.float64, np.int16, np.int32, np.uint8])
    x = rng.integers(-3, 4, (*shape, chance.choice([3, 6, 12, 20, 45, 103, 150]))).astype(dtype)
    other = np.array([2, 3], dtype)
    with ft.config.override("device", "cpu"), ft.config.override("enable_x64", True):
        run = ft.jit(lambda x, other: moved(jnp, x, other, seed))
        for at_end in False, True:
            found = run(fenced(jnp.asarray(x), at_end), other)
            for ours, expected in zip(found, moved(np, x, other, seed)):
                np.testing.assert_array_equal(ours, expected)

"""Sums over a batch that move into loops, against the same Python loops in float64 NumPy."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.transforms.simplify.driver import simplify
from tests.support.arrays import normal

WIDTH, BATCH = 16, 3


def python_loop(start, stop, body, state):
    for i in range(start, stop):
        state = body(i, state)
    return state


def sums(xp, loop, branch, step, total, xs, count):
    outer = lambda x: x[:, :, None] @ x[:, None, :]

    def inner(x):
        return loop(0, count, lambda i, t: t + outer(x + i), xp.zeros_like(total))

    steps = {
        "adds": lambda i, t, x: t + outer(x),
        "nests": lambda i, t, x: branch(i % 2 == 0, lambda: t + inner(x), lambda: t),
        "transposes": lambda i, t, x: t.transpose(0, 2, 1) + outer(x)[:, ::-1],
        "multiplies": lambda i, t, x: t * x[:, None] + outer(x),
        "adds a row": lambda i, t, x: t + outer(x) + x[0],
    }
    advance = lambda i, state: (steps[step](i, *state), xp.sin(state[1]))
    return loop(0, count, advance, (total, xs))[0].sum(0)


@pytest.mark.parametrize(
    "step, moves",
    [("adds", True), ("nests", True), ("transposes", True)]
    + [("multiplies", False), ("adds a row", False)],
)
def test_a_carry_holds_the_sum_only_if_the_loop_just_adds_to_it(step, moves):
    total, xs = normal(BATCH, WIDTH, WIDTH), normal(BATCH, WIDTH)
    choose = lambda holds, yes, no: yes() if holds else no()
    expected = sums(np, python_loop, choose, step, total.astype(float), xs.astype(float), 3)
    by_while = lambda *args: sums(jnp, lax.fori_loop, lax.cond, step, *args)
    for function in by_while, lambda total, xs, _: by_while(total, xs, 3):
        program = simplify(ft.jit(function).lower(total, xs, 3).staged.program)
        (loop,) = (e for e in program.equations if e.primitive.name in ("while", "scan"))
        assert any(x.type.shape == (1, WIDTH, WIDTH) for x in loop.results) == moves
        np.testing.assert_allclose(ft.jit(function)(total, xs, 3), expected, rtol=1e-5, atol=1e-4)


def test_a_carry_that_is_also_returned_or_tested_stays_whole():
    def both(xs):
        step = lambda t: t + xs[:, :, None] @ xs[:, None, :]
        blank = jnp.zeros((BATCH, WIDTH, WIDTH))
        tested = lax.while_loop(lambda t: t[0, 0, 0] < 3, step, blank)
        returned = lax.fori_loop(0, 2, lambda _, t: step(t), blank)
        return tested.sum(0), returned.sum(0), returned

    found = ft.jit(both)(jnp.ones((BATCH, WIDTH)))
    assert [np.unique(x).tolist() for x in found] == [[3 * BATCH], [2 * BATCH], [2]]

"""Matmuls that run before a scan, for all its steps at once."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.primitives.control import scan
from functrace.primitives.matmul import matmul
from functrace.transforms.simplify.driver import simplify
from tests.support.arrays import normal

STEPS, BATCH, INPUTS, WIDTH = 5, 9, 40, 33
W, XS = normal(INPUTS + WIDTH, WIDTH) / 8, normal(STEPS, BATCH, INPUTS)

CELLS = {
    "apart": lambda xp, w, h, x: xp.tanh(x @ w[:INPUTS] + h @ w[INPUTS:]),
    "joined": lambda xp, w, h, x: xp.tanh(xp.concatenate([x, h], -1) @ w),
    "state first": lambda xp, w, h, x: xp.tanh(xp.concatenate([h, x[:, :7], -x[:, 7:]], -1) @ w),
    "normalized": lambda xp, w, h, x: xp.tanh(
        (x - x.mean(-1, keepdims=True)) @ w[:INPUTS] + h @ w[INPUTS:]
    ),
}


def terms_in_the_loop(function, *arguments):
    program = simplify(ft.make_jaxpr(function)(*arguments).program)
    (loop,) = (e for e in program.equations if e.primitive is scan)
    inside = loop.params["body"].equations
    return [e.operands[0].type.shape[-1] for e in inside if e.primitive is matmul]


def run(cell, w, xs, reverse=False):
    step = lambda h, x: (cell(jnp, w, h, x),) * 2
    return lax.scan(step, jnp.ones((BATCH, WIDTH), xs.dtype), xs, reverse=reverse)[1]


@pytest.mark.parametrize("name", CELLS)
def test_only_the_recurrent_product_stays(name):
    cell, reverse = CELLS[name], name == "joined"
    function = lambda w, xs: run(cell, w, xs, reverse)
    assert terms_in_the_loop(function, W, XS) == [WIDTH]
    h, expected = np.ones((BATCH, WIDTH)), np.zeros((STEPS, BATCH, WIDTH))
    for t in range(STEPS)[:: -1 if reverse else 1]:
        expected[t] = h = cell(np, W.astype(np.float64), h, XS[t].astype(np.float64))
    np.testing.assert_allclose(ft.jit(function)(W, XS), expected, atol=1e-5)


def test_effects_stay_in_the_loop():
    seen = []

    def cell(xp, w, h, x):
        for name, value in ("x", x), ("h", h):
            note = lambda y, name=name: seen.append((name, float(y)))
            ft.debug.callback(note, value[0, 0], ordered=True)
        return CELLS["apart"](xp, w, h, x)

    function = lambda w, xs: run(cell, w, xs)
    assert terms_in_the_loop(function, W, XS) == [WIDTH]
    states = np.asarray(ft.jit(function)(W, XS))[:-1, 0, 0]
    ft.effects_barrier()
    assert seen == [x for a, b in zip(XS[:, 0, 0], [1, *states]) for x in (("x", a), ("h", b))]


def test_a_half_product_is_not_rounded_in_two_parts():
    function = lambda w, xs: run(CELLS["joined"], w, xs)
    assert terms_in_the_loop(function, W.astype("float16"), XS.astype("float16")) == [len(W)]


def test_a_loop_that_bounds_memory_keeps_its_products():
    total = lambda w, xs: lax.scan(lambda c, x: (c + (x @ w[:INPUTS]).sum(), None), 0.0, xs)[0]
    assert terms_in_the_loop(total, W, XS) == [INPUTS]
    long = ft.ShapeDtypeStruct((1 << 20, BATCH, INPUTS), XS.dtype)
    assert terms_in_the_loop(lambda w, xs: run(CELLS["apart"], w, xs), W, long) == [INPUTS, WIDTH]

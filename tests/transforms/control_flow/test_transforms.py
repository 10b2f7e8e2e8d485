"""Each construct under stacks of transforms, against the same function with Python's own."""

import types

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.core.tracing import interpret
from functrace.transforms.staging import stage


def python_scan(f, carry, xs=None, length=None, reverse=False):
    direction, ys = -1 if reverse else 1, []
    for i in range(len(xs) if length is None else length)[::direction]:
        carry, y = f(carry, None if xs is None else xs[i])
        ys.append(y)
    return carry, None if ys[0] is None else jnp.stack(ys[::direction])


def python_while(going, step, carry, max_steps=10**6, truncate=True):
    for _ in range(max_steps):
        if not going(carry):
            break
        carry = step(carry)
    return carry


def python_fori(lower, upper, step, carry):
    for i in range(int(lower), int(upper)):
        carry = step(i, carry)
    return carry


PYTHON = types.SimpleNamespace(
    scan=python_scan,
    while_loop=python_while,
    fori_loop=python_fori,
    cond=lambda flag, yes, no, *operands: (yes if flag else no)(*operands),
    switch=lambda i, branches, *operands: branches[min(int(i), len(branches) - 1)](*operands),
    checkpoint=lambda f, **options: f,
)
STAGED = types.SimpleNamespace(
    **{name: getattr(lax, name, ft.checkpoint) for name in vars(PYTHON)},
)


@ft.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (cube(x), x), lambda x, g: (3 * x * x * g,))


# Each takes a lane's own `x`, of shape (2,), and a `w` of shape (2,) that lanes may share.
def scan_with_everything(c, x, w):
    def step(carry, row):
        state, count, idle = carry
        state = jnp.sin(state * jnp.exp(w) + row * idle) * (count + 1)
        return (state, count + 1, idle), state * row

    (state, _, idle), ys = c.scan(step, (x, 0, w[0]), jnp.stack([x, w, x * w]), reverse=True)
    return state * idle + ys[0] * ys[2]


def scan_whose_carries_rotate(c, x, w):
    step = lambda s, _: ((s[1], s[2] * 1.5, jnp.cos(s[0] * w)), None)
    return c.scan(step, (x, jnp.ones(2), jnp.ones(2)), length=5)[0][0]


def recurrent_network(c, x, w):
    grid = jnp.arange(256.0).reshape(16, 16)
    weights = jnp.sin(grid * w[0]) / 4
    fixed = jnp.cos(grid[0])
    bias = lambda h: c.cond(True, jnp.sin, jnp.cos, h) @ weights.T + weights @ fixed
    step = lambda h, row: (jnp.tanh(h @ weights + weights @ (h * row[0]) + row[1] * bias(h)), None)
    return c.scan(step, jnp.ones(16), jnp.stack([x, w, x]))[0][:2]


def nested_scans(c, x, w):
    def outer(state, scale):
        inner = lambda s, v: (ft.jit(lambda s: jnp.tanh(s * w * v + scale))(s), s)
        state, seen = c.scan(inner, state, x)
        return state, seen.sum()

    state, sums = c.scan(outer, x, w)
    return state * sums


def while_loop(c, x, w):
    step = lambda s: (s[0] + 0.3, jnp.sin(s[1]) * w + s[0])
    return c.while_loop(lambda s: s[0] < 2, step, (x[0], x))[1]


def while_loop_that_is_nan_once_done(c, x, w):
    step = lambda s: s + 0.3 + 0.1 * w * jnp.sqrt(1.7 - s[0])
    return c.while_loop(lambda s: s[0] < 1.7, step, x)


def bounded_while_loop(c, x, w):
    step = lambda s: s + 0.3 + 0.1 * w * jnp.sqrt(1.7 - s[0])
    return c.while_loop(lambda s: s[0] < 1.7, step, x, max_steps=4, truncate=True)


def fori_loop_with_traced_bounds(c, x, w):
    step = lambda i, s: s.at[i % 2].set(jnp.cos(s[0] * s[1]) * w[i % 2])
    return c.fori_loop(1, (x[0] * 3).astype(int) + 1, step, x)


def cond_with_nan_on_the_other_side(c, x, w):
    above, below = lambda v: jnp.sqrt(v[0] - 1) * w, lambda v: jnp.log((1 - v[0]) * w) * v
    return c.cond(x[0] > 1, above, below, x)


def cond_with_a_large_shared_operand(c, x, w):
    table = jnp.outer(w, jnp.arange(1.0, 11.0))
    above = lambda v: jnp.sqrt((v[0] - 1) * table).sum(1)
    return c.cond(x[0] > 1, above, lambda v: v * v, x)


def switch_in_scan(c, x, w):
    branches = [lambda s: jnp.exp(s * w / 4), lambda s: jnp.ones(2), lambda s: s * s[::-1]]
    step = lambda s, v: (c.switch((v * 2).astype(int), branches, s), s)
    state, seen = c.scan(step, x, jnp.concatenate([x, w]))
    return state + seen.sum(0)


def endless_loop_in_the_other_branch(c, x, w):
    grow = lambda v: c.while_loop(lambda s: s < 2, lambda s: s * (2 + w[0]), v[0] - 1) * v
    return c.cond(x[0] > 1, grow, jnp.sin, x)


def checkpoints_in_scan(c, x, w):
    inner = c.checkpoint(lambda s: jnp.sin(s * w))
    policy = ft.checkpoint_policies.dots_saveable
    step = c.checkpoint(lambda s, v: (inner(jnp.cos(s @ w) * s + v), s), policy=policy)
    return c.checkpoint(lambda x: c.scan(step, x, x * w)[0])(x)


def custom_rules_inside(c, x, w):
    def step(s, v):
        @ft.custom_jvp
        def scaled(y):
            return jnp.sin(y * v)

        scaled.defjvp(lambda ys, ts: (scaled(*ys), jnp.cos(ys[0] * v) * v * ts[0]))
        s = c.cond(s[0] > 1, lambda s: cube(s) / 4, scaled, s)
        return c.while_loop(lambda t: t[0] < 1, lambda t: t + cube(w) + 0.5, s), None

    return c.scan(step, x, w)[0]


CASES = [
    scan_with_everything,
    scan_whose_carries_rotate,
    recurrent_network,
    nested_scans,
    while_loop,
    while_loop_that_is_nan_once_done,
    bounded_while_loop,
    fori_loop_with_traced_bounds,
    cond_with_nan_on_the_other_side,
    cond_with_a_large_shared_operand,
    switch_in_scan,
    endless_loop_in_the_other_branch,
    checkpoints_in_scan,
    custom_rules_inside,
]
XS = np.array([[1.23, 0.4], [0.21, 1.1], [1.91, 0.7], [0.87, 0.3]])
W = np.array([0.6, 0.9])


def looped(f):
    """`vmap(f, (0, None))`, by a Python loop."""
    return lambda xs, w: ft.tree.map(lambda *ys: jnp.stack(ys), *(f(x, w) for x in xs))


def mapped(f):
    return ft.vmap(f, (0, None))


def gradient(f):
    """The gradient of a nonlinear summary of whatever `f` returns."""
    summary = lambda *args: sum(jnp.sin(y).sum() for y in ft.tree.leaves(f(*args)))
    return ft.grad(summary, (0, 1))


def tangent(f):
    return lambda x, w: ft.jvp(f, (x, w), (jnp.cos(x), w[::-1]))


def in_pairs(each):
    return lambda f: lambda xs, w: each(each(f))(xs.reshape(2, 2, 2), w)


# Outermost first. "vmap" is a Python loop for the reference.
STACKS = [
    "vmap",
    "jvp",
    "grad",
    "jvp grad",
    "grad jvp",
    "grad grad",
    "vmap grad",
    "grad vmap",
    "jvp vmap",
    "grad vmap2",
    "grad vmap grad",
]


def transformed(f, stack, each):
    transforms = {"vmap": each, "vmap2": in_pairs(each), "jvp": tangent, "grad": gradient}
    for name in reversed(stack.split()):
        f = transforms[name](f)
    return f


def interpreted(f, arguments):
    program, captures, _ = stage(f, [x.type for x in arguments], "the test")
    with ft.disable_jit():
        return interpret(program, [*captures, *arguments])


pytestmark = pytest.mark.usefixtures("double_precision")


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("case", CASES)
def test_agrees_with_python_control_flow(case, stack, rotation):
    arguments = jnp.asarray(XS if "vmap" in stack else XS[0]), jnp.asarray(W)
    with ft.config.override("warn_recompiles", False):  # Python loops make a jit at each step
        expected = transformed(lambda x, w: case(PYTHON, x, w), stack, looped)(*arguments)
    staged = transformed(lambda x, w: case(STAGED, x, w), stack, mapped)
    if rotation.takes(f"{case.__name__} {stack}", 1 if stack == "grad" else 8):
        found = ft.jit(staged)(*arguments)
    else:  # the same rules, without the time that compiling takes
        found = interpreted(staged, arguments)
    for a, b in zip(ft.tree.leaves(found), ft.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), 1e-9, 1e-11, equal_nan=False)


def test_a_while_loop_mapped_over_no_lanes():
    halve = lambda x: lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)
    assert ft.jit(ft.vmap(halve))(np.ones(0)).shape == (0,)

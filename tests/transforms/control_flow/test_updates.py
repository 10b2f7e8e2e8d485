"""Loops that update a few elements of a large array at each step: their values and their costs."""

import functools
import types

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.errors import CheckError
from functrace.kernels.ir.plan import Repeat, While, all_steps
from functrace.kernels.schedule.totals import total_cost

PYTHON = types.SimpleNamespace(
    cond=lambda flag, yes, no: yes() if flag else no(),
    switch=lambda number, branches: branches[number](),
    fori_loop=lambda a, b, step, x: functools.reduce(lambda x, i: step(i, x), range(a, b), x),
    where=np.where,
    checkpoint=lambda f: f,
    # Analytic functions only, so that a step along the imaginary axis gives the derivative.
    sin=np.sin,
    sqrt=np.sqrt,
    level=lambda x, count: int(x.real * count),
    put=lambda x, index, value: _put(x, index, value),
)
STAGED = types.SimpleNamespace(
    cond=lax.cond,
    switch=lax.switch,
    fori_loop=lax.fori_loop,
    where=jnp.where,
    checkpoint=ft.checkpoint,
    sin=jnp.sin,
    sqrt=jnp.sqrt,
    level=lambda x, count: (x * count).astype(int),
    put=lambda x, index, value: x.at[index].set(value),
)
WEIGHTS = np.linspace(0.1, 1, 25).reshape(5, 5)


def _put(x, index, value):
    x = x.copy()
    x[index] = value
    return x


# Each is step `i` of a loop that carries `y` and closes over `x`, whose elements are in [0, 1).
def branch_that_is_nan_elsewhere(c, i, y, x):
    above = lambda: c.put(y, i, c.sqrt(x[i] - 0.5) * y[i - 1])
    return c.cond(c.level(x[i], 2), above, lambda: c.put(y, i - 1, y[i] * x[0]))


def nested_branches_with_shared_weights(c, i, y, x):
    mixed = lambda: c.put(y, i, c.sqrt(((x[i] - 0.5) * y[i - 1] * WEIGHTS).sum()) / 4)
    inner = lambda: c.cond(c.level(x[i], 2), mixed, lambda: y)
    return c.switch(c.level(x[i + 1], 3), [inner, lambda: y, inner])


def reading_in_a_branch_and_a_loop(c, i, y, x):
    window = lambda: c.fori_loop(0, 3, lambda j, s: s * y[0] + c.sin(y[i + j] * x[i - 1]), x[i])
    return c.put(y, i, c.cond(c.level(x[i], 2), window, lambda: y[i - 1]))


def where_and_a_pair(c, i, y, x):
    pair = i + np.arange(2) * c.level(x[i], 3)  # whose indices may repeat
    return c.where(c.level(x[i + 1], 2), c.put(y, pair, c.sin(y[pair - 1]) * WEIGHTS[0, :2]), y)


def column_under_checkpoint(c, i, y, x):
    column = lambda m: c.put(m, (slice(None), i), c.sin(m[:, i - 1]) * x[i])
    return c.cond(
        c.level(x[i], 2), lambda: c.checkpoint(column)(y.reshape(2, -1)).ravel(), lambda: y
    )


def inner_loop_of_varying_length(c, i, y, x):
    step = lambda j, y: c.put(y, i + j, c.sin(y[i + j - 1] + y[i]) * x[i + j])
    return c.cond(
        c.level(x[i - 1], 2), lambda: c.fori_loop(0, c.level(x[i], 4), step, y), lambda: y
    )


STEPS = [
    branch_that_is_nan_elsewhere,
    nested_branches_with_shared_weights,
    reading_in_a_branch_and_a_loop,
    where_and_a_pair,
    column_under_checkpoint,
    inner_loop_of_varying_length,
]


def loss(c, step, steps, varying, x):
    count = steps - c.level(x[1], 8) if varying else steps
    return (c.fori_loop(0, count, lambda i, y: step(c, i % 500 + 1, y, x), x) ** 2).sum()


@pytest.mark.parametrize("gradient_inside", [False, True])
@pytest.mark.parametrize(
    ("step", "steps", "varying"),
    [*((step, 300, False) for step in STEPS), (STEPS[0], 9000, True)],  # the last is many blocks
)
def test_mapped_gradients_are_right_and_no_step_pays_for_the_array(
    step, steps, varying, gradient_inside
):
    xs, directions = np.random.default_rng(0).random((2, 2, 2048))
    f = functools.partial(loss, STAGED, step, steps, varying)
    gradient = ft.vmap(ft.grad(f)) if gradient_inside else ft.grad(lambda xs: ft.vmap(f)(xs).sum())
    with ft.enable_x64():
        compiled = ft.jit(gradient).lower(xs).compile()
        found = np.asarray(compiled(xs))
    expected = [loss(PYTHON, step, steps, varying, x).imag * 1e20 for x in xs + 1e-20j * directions]
    np.testing.assert_allclose((found * directions).sum(1), expected, 1e-10)

    plan = compiled.executable.plan
    assert plan.scratch_size < 100 * xs.nbytes
    # The loops around these run once for each block of steps.
    loops = [step for step in all_steps(plan.steps) if isinstance(step, (Repeat, While))]
    is_innermost = lambda loop: not any(isinstance(step, While) for step in all_steps(loop.body))
    assert all(total_cost(loop.body).bytes < xs.nbytes / 4 for loop in filter(is_innermost, loops))


@pytest.mark.parametrize(
    "update",
    [
        lambda i, y: y.at[i].divide(1 + y[i - 1]),
        lambda i, y: y.at[jnp.array([i, 2, i])].multiply(y[i - 1]).at[jnp.array([i, 1])].max(y[0]),
        lambda i, y: jnp.where(i % 2, y.at[i].set(y[0]), jnp.where(i % 3, y.at[i].add(y[1]), y)),
        ft.checkpoint(lambda i, y: jnp.where(i % 2, y.at[i].set(y[i - 1] ** 2), y)),
    ],
)
def test_gradients_of_other_updates_touch_only_their_places(update):
    f = lambda x, steps: (lax.fori_loop(1, steps, update, x)[:4] ** 2).sum()
    compiled = ft.jit(ft.grad(lambda x: f(x, x.size))).lower(np.ones(10_000)).compile()
    assert compiled.cost_analysis()["bytes accessed"] < 5000 * 10_000
    with ft.enable_x64():
        x, direction = np.random.default_rng(0).random((2, 100))
        slope = (f(x + 1e-6 * direction, 4) - f(x - 1e-6 * direction, 4)) / 2e-6
        np.testing.assert_allclose(ft.grad(f)(x, 4) @ direction, slope, 1e-6)


def test_nested_custom_rules_do_not_rehearse_those_inside_them():
    runs = []

    def nest(f, _):
        outer = ft.custom_jvp(lambda x: jnp.sin(f(x)))
        outer.defjvp(lambda xs, ts: runs.append(1) or (outer(*xs), ts[0]))
        return outer

    ft.make_jaxpr(functools.reduce(nest, range(12), jnp.sin))(1.0)
    assert len(runs) == 12


class TestMaxSteps:
    @staticmethod
    def doubled(x, **options):
        return lax.while_loop(lambda y: y < 8, lambda y: 2 * y, x, max_steps=3, **options)

    @pytest.mark.parametrize(
        "transform", [lambda f: f, ft.jit, ft.grad, lambda f: ft.jit(ft.grad(f))]
    )
    def test_a_loop_that_needs_more_raises(self, transform):
        assert transform(self.doubled)(1.0) == 8
        with pytest.raises(CheckError, match="max_steps=3"):
            transform(self.doubled)(0.5)

    def test_a_carry_may_hold_float0(self):
        start = 1, np.zeros(2, ft.dtypes.float0)
        end = lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1]), start, max_steps=3)
        assert end[0] == 3 and end[1].dtype == ft.dtypes.float0

    def test_truncation(self):
        assert self.doubled(0.5, truncate=True) == 4
        with pytest.raises(ValueError, match="without max_steps"):
            lax.while_loop(lambda y: y < 8, lambda y: 2 * y, 1, truncate=True)

    def test_only_lanes_that_run_the_loop_can_fail(self):
        mapped = ft.vmap(lambda x: lax.cond(x > 0.25, self.doubled, jnp.negative, x))
        assert "length=2" not in str(ft.make_jaxpr(mapped)(jnp.ones(2))), "the lanes run in turn"
        np.testing.assert_array_equal(ft.jit(mapped)(jnp.array([0.125, 3])), [-0.125, 12])
        with pytest.raises(CheckError, match="max_steps=3"):
            ft.jit(mapped)(jnp.array([0.5, 3]))


def test_nested_checkpoints_of_small_arrays_compile_to_linear_code():
    def gradient(depth, wrap):
        nest = lambda f, _: wrap(lambda x: jnp.sin(f(x * 1.01)) + x)
        return ft.jit(ft.grad(functools.reduce(nest, range(depth), jnp.sin)))

    flops = lambda depth: (
        gradient(depth, ft.checkpoint).lower(1.0).compile().cost_analysis()["flops"]
    )
    assert flops(16) < 2.2 * flops(8)
    np.testing.assert_allclose(gradient(8, ft.checkpoint)(1.0), gradient(8, lambda f: f)(1.0), 1e-5)


def test_debug_nans_ignores_a_branch_that_a_lane_does_not_take():
    root = ft.vmap(lambda x: lax.cond(x > -2, jnp.sqrt, jnp.negative, x))
    with ft.config.override("debug_nans", True):
        np.testing.assert_array_equal(root(jnp.array([4.0, -3])), [2, 3])
        np.testing.assert_array_equal(
            ft.grad(lambda x: root(x).sum())(jnp.array([4.0, -3])), [0.25, -1]
        )
        with pytest.raises(FloatingPointError, match="sqrt"):
            root(jnp.array([-1.0, -3]))


@pytest.mark.parametrize("shape", [(3, 1, 1), (2, 1), (3, 2, 1), (1, 1, 1), (2000,)])
@pytest.mark.parametrize("combine", ["set", "add"])
def test_choosing_by_rows_between_an_array_and_its_update(shape, combine):
    rng = np.random.default_rng(1)
    x, values = rng.random((3, 2, 2000), np.float32), rng.random(6, np.float32)
    places = np.array([[0, 1, 2, 2, 0, 7], [0, 1, 1, 0, 1, 0], [5, 9, 9, 1999, 0, 3]], np.uint16)
    new = x.copy()
    new[tuple(places[:, :5])] = values[:5] + (x[tuple(places[:, :5])] if combine == "add" else 0)

    @ft.jit
    def choose(flags, x, places):
        return jnp.where(flags, getattr(x.at[tuple(places)], combine)(values, mode="drop"), x)

    flags = rng.random(shape) < 0.5
    for chosen in flags, ~flags:
        np.testing.assert_array_equal(choose(chosen, x, places), np.where(chosen, new, x))


def test_a_batched_loop_that_keeps_finished_rows_touches_only_their_places():
    def fill(counts, x):
        def step(i, x):
            new = ft.vmap(lambda row, place: row.at[place].set(1))(x, counts - 1 - i)
            return jnp.where((i < counts)[:, None], new, x)

        return lax.fori_loop(0, 1000, step, x)

    counts, x = np.array([3, 700]), np.zeros((2, 5000), np.float32)
    compiled = ft.jit(fill).lower(counts, x).compile()
    assert compiled.cost_analysis()["bytes accessed"] < 50 * x.nbytes
    np.testing.assert_array_equal(compiled(counts, x), np.arange(5000) < counts[:, None])

"""Long arguments, arguments that broadcast beside an axis, and arguments that must be refused."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp

RNG = np.random.default_rng(0)
MASKED = np.ma.array([1, 2, 3], mask=[False, True, False])

ALONG_THE_FIRST_AXIS = {
    "polyval": lambda xp, x: xp.polyval(x[:, 0], x[0] / 2),
    "polydiv": lambda xp, x: xp.polydiv(x[:, 0], xp.array([2, 0.5, 0.25]))[0],
    "poly": lambda xp, x: xp.poly(x[:, 0] / 100)[:4],
    "unique": lambda xp, x: xp.unique(x > 0, axis=1, **({"size": 2} if xp is jnp else {})),
    "lexsort": lambda xp, x: xp.lexsort(x > 0),
    "choose": lambda xp, x: xp.choose(
        xp.array([[3], [0]]), x[: 30 if xp is np else None], mode="clip"
    ),
    "select": lambda xp, x: xp.select(x > 0.9, x, 7),
    "stacks": lambda xp, x: xp.stack(
        [f(x).ravel() for f in (xp.vstack, xp.hstack, xp.dstack, xp.column_stack)]
        + [xp.concatenate(x, None)]
    ),
}


@pytest.mark.parametrize("name", ALONG_THE_FIRST_AXIS)
def test_a_program_does_not_grow_with_an_array(name):
    function = lambda x: ALONG_THE_FIRST_AXIS[name](jnp, x)
    x = RNG.uniform(-1, 1, (300, 2)).astype(np.float32)
    for form in function, ft.jit(function):
        expected = ALONG_THE_FIRST_AXIS[name](np, x.astype(float))
        np.testing.assert_allclose(form(jnp.asarray(x)), expected, atol=1e-5)
    lines = [str(ft.make_jaxpr(function)(jnp.ones((n, 2)))).count("\n") for n in (300, 3500)]
    assert lines[0] == lines[1]


def test_gradient_of_a_long_polynomial():
    p = RNG.normal(size=300)
    by_p, by_x = ft.jit(ft.grad(jnp.polyval, (0, 1)))(p, 0.99)
    np.testing.assert_allclose(by_p, 0.99 ** np.arange(300)[::-1], rtol=1e-4)
    np.testing.assert_allclose(by_x, np.polyval(np.polyder(p), 0.99), rtol=1e-3)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_side_arguments_broadcast_against_the_array_as_given(axis):
    y, steps = RNG.normal(size=(4, 4, 4)), np.array([1.0, 10, 100, 1000])
    dx = steps[: 3 if axis == -1 else 4]
    for call in (
        lambda xp: xp.trapezoid(y, dx=dx, axis=axis),
        lambda xp: xp.trapezoid(y, steps, axis=axis),
        lambda xp: xp.trapezoid(y, y[0], axis=-1 - axis % 2),
        lambda xp: xp.logspace(0, steps / 1000, 4, base=steps, axis=axis),
        lambda xp: xp.logspace(0, 1, 4, base=steps, axis=axis),
    ):
        np.testing.assert_allclose(call(jnp), call(np), rtol=1e-4, atol=1e-3)


def test_one_hot_mode_counts_from_the_end_and_reads_zero_beyond():
    found = jnp.take_along_axis(jnp.arange(1.0, 6), np.array([-1, 2, -5, 7]), 0, mode="one_hot")
    assert found.tolist() == [5, 3, 1, 0]


@pytest.mark.parametrize("name", ["union1d", "setxor1d"])
def test_sets_of_integers_do_not_wrap(name):
    for x, y in (np.int32([-1, 5]), np.uint32([5, 2**32 - 1])), (np.int8([44, 5]), 300):
        np.testing.assert_array_equal(getattr(jnp, name)(x, y), getattr(np, name)(x, np.int64(y)))


@pytest.mark.parametrize(
    "use",
    [
        jnp.asarray,
        jnp.sum,
        ft.device_put,
        ft.jit(lambda x: x),
        ft.vmap(lambda x: x),
        lambda x: jnp.array(x, float),
        lambda x: jnp.array([x, x]),
        lambda x: jnp.ones(3) + x,
        lambda x: jnp.ones(5)[x],
        lambda x: jnp.repeat(jnp.ones(3), x),
    ],
)
def test_a_mask_is_never_dropped(use):
    np.testing.assert_array_equal(use(np.ma.array(MASKED.data)), use(MASKED.data))
    with pytest.raises(ValueError, match="masked arrays"):
        use(MASKED)


@pytest.mark.parametrize("bounds", [(0, 5, 1 + 1j), (3j,), (1j, 4), (0, np.complex64(2j))])
def test_arange_refuses_complex_numbers(bounds):
    with pytest.raises(ValueError, match="real bounds"):
        jnp.arange(*bounds)


def test_a_long_kernel_is_applied_in_a_loop(monkeypatch):
    monkeypatch.setattr("functrace.numpy._signals._MAX_UNFOLDED", 1000)
    a, v = RNG.normal(size=200), RNG.normal(size=101)
    for form in jnp.convolve, ft.jit(jnp.convolve):
        np.testing.assert_allclose(form(a, v), np.convolve(a, v), atol=1e-4)
    assert len(ft.make_jaxpr(jnp.convolve)(a, v).equations) < 30


def test_an_index_that_repeats_often_is_applied_in_a_loop():
    count = lambda x: x.at[np.zeros(500, int)].apply(lambda y: y + 1)
    assert ft.jit(count)(jnp.zeros(2)).tolist() == [500, 0]
    assert len(ft.make_jaxpr(count)(jnp.zeros(2)).equations) < 100


@pytest.mark.parametrize(
    "call",
    [
        lambda: jnp.full(2, 1j, float),
        lambda: jnp.pad(jnp.ones(2), 1, constant_values=1j),
        lambda: jnp.insert(jnp.ones(2), 1, 1j),
        lambda: jnp.mean(jnp.ones(2, complex), dtype=float),
        lambda: jnp.array([jnp.ones(2, complex)], float),
    ],
)
def test_an_imaginary_part_is_never_dropped_silently(call):
    with pytest.warns(np.exceptions.ComplexWarning):
        call()

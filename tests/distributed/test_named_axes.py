"""Collectives over the axes of vmap, against JAX and NumPy."""

import functools

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from tests.distributed import cases

X, W = cases.arguments(3)


def mapped(library, function):
    return library.vmap(function, (0, None), axis_name="i")


@pytest.mark.parametrize("case", cases.CASES)
def test_values_and_derivatives_match_jax(case, pytestconfig):
    jax = pytest.importorskip("jax")

    def everything(library, x, w):
        whole = mapped(library, functools.partial(case, library, "i"))
        if case is cases.in_a_while_loop:  # JAX has no reverse mode for it
            return library.jvp(whole, (x, w), (x, w))
        inside = mapped(library, cases.with_gradients(library, case, "i"))(x, w)
        if case is cases.in_custom_rules:  # see the next test
            return inside
        return inside, library.grad(lambda *a: cases.loss_of(library, whole(*a)), (0, 1))(x, w)

    expected = jax.jit(functools.partial(everything, jax))(X, W)
    cases.assert_same(ft, everything(ft, X, W), expected)
    if pytestconfig.getoption("thorough"):
        cases.assert_same(ft, ft.jit(functools.partial(everything, ft))(X, W), expected)


@pytest.mark.parametrize("case", [cases.in_custom_rules, cases.in_a_while_loop, cases.in_a_scan])
def test_the_gradient_of_all_losses_is_what_the_members_find(case):
    def total(x, w):
        loss = lambda *a: cases.loss_of(ft, case(ft, "i", *a)) * (1 + lax.axis_index("i"))
        return mapped(ft, loss)(x, w).sum()

    (by_x, by_w), _ = mapped(ft, cases.with_gradients(ft, case, "i"))(X, W)
    cases.assert_same(ft, ft.grad(total, (0, 1))(X, W), (by_x, by_w.sum(0)))


def test_a_loop_whose_lanes_stop_at_different_times():
    step = lambda x: x + lax.psum(x, "i")
    result = ft.vmap(lambda x: lax.while_loop(lambda x: x < 9, step, x), axis_name="i")
    assert result(jnp.array([1.0, 5.0])).tolist() == [25, 11]


def test_a_branch_that_one_lane_takes_reads_them_all():
    def member(x):
        return lax.cond(lax.axis_index("i") == 1, lambda: lax.psum(x * x, "i"), lambda: x)

    function, x = ft.vmap(member, axis_name="i"), jnp.array([1.0, 2.0, 3.0])
    assert function(x).tolist() == [1, 14, 3]
    assert ft.grad(lambda x: function(x).sum())(x).tolist() == [3, 4, 7]


def test_all_to_all_over_two_axes_numbers_the_members_row_by_row():
    x = np.arange(2 * 3 * 4 * 6.0, dtype=np.float32).reshape(2, 3, 4, 6)
    inner = ft.vmap(lambda x: lax.pswapaxes(x, ("i", "j"), 1), axis_name="j")
    expected = x.reshape(6, 4, 6).swapaxes(0, 2).reshape(x.shape)
    np.testing.assert_array_equal(ft.vmap(inner, axis_name="i")(x), expected)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
def test_an_integer_is_one_of_the_operands_own_axes(name):
    x = np.sin(np.arange(24, dtype=np.float32)).reshape(2, 3, 4)
    ours = ft.vmap(lambda x: getattr(lax, f"p{name}")(x, ("i", -1)), axis_name="i", out_axes=None)
    np.testing.assert_allclose(ours(x), getattr(x, name)((0, 2)), atol=1e-6)


def test_all_to_all_moves_the_axis():
    swap = ft.vmap(lambda x: lax.all_to_all(x, "i", 1, 0), axis_name="i")
    result, pull_back = ft.vjp(swap, X)
    np.testing.assert_array_equal(result, X.transpose(2, 0, 1))
    np.testing.assert_array_equal(pull_back(result)[0], X)


def test_two_names_at_once():
    x = np.arange(36.0, dtype=np.float32).reshape(2, 3, 6)

    def member(y):
        names = ("b", "a")
        return lax.all_gather(y, names), lax.psum_scatter(y, names), lax.axis_index(names)

    gathered, scattered, index = ft.vmap(ft.vmap(member, axis_name="b"), axis_name="a")(x)
    np.testing.assert_array_equal(index, [[0, 2, 4], [1, 3, 5]])
    np.testing.assert_array_equal(gathered[1, 2], x.swapaxes(0, 1).reshape(6, 6))
    np.testing.assert_array_equal(scattered, x.sum((0, 1))[np.asarray(index)])


def test_no_names_at_all():
    for collective in lax.psum, lax.pmean, lax.all_gather, lax.psum_scatter:
        np.testing.assert_array_equal(collective(X, ()), X, strict=True)
    assert (lax.axis_index(()), lax.axis_size(())) == (0, 1)


def test_groups_and_partial_permutations():
    x, groups = np.arange(8.0, dtype=np.float32).reshape(4, 2), [[3, 0], [1, 2]]

    def member(y):
        grouped = [f(y, "i", axis_index_groups=groups) for f in (lax.pmean, lax.psum_scatter)]
        gathered = lax.all_gather(y, "i", axis_index_groups=groups)
        swapped = lax.all_to_all(y, "i", 0, 0, axis_index_groups=groups)
        return *grouped, gathered, swapped, lax.ppermute(y, "i", [(0, 2), (2, -1)])

    mean, scattered, gathered, swapped, moved = ft.vmap(member, axis_name="i")(x)
    assert mean.tolist() == [[3, 4]] * 4 and scattered.tolist() == [8, 6, 8, 6]
    np.testing.assert_array_equal(gathered, x[[[3, 0], [1, 2], [1, 2], [3, 0]],])
    assert swapped.tolist() == [[7, 1], [2, 4], [3, 5], [6, 0]]
    assert moved.tolist() == [[0, 0], [0, 0], [0, 1], [4, 5]]


def test_the_innermost_binding_counts_and_jit_sees_its_size():
    mean = ft.jit(lambda x: lax.psum(x, "i") / lax.psum(1, "i"))
    for count in 2, 5:
        assert ft.vmap(mean, axis_name="i", out_axes=None)(jnp.arange(count)) == (count - 1) / 2
    nested = ft.vmap(ft.vmap(mean, axis_name="i", out_axes=None), axis_name="i")
    np.testing.assert_allclose(nested(X[:, 0]), X[:, 0].mean(1), 1e-5)


def test_members_that_tie_share_the_derivative_of_a_maximum():
    largest = ft.vmap(lambda x: lax.pmax(x, "i"), axis_name="i", out_axes=None)
    assert ft.grad(largest)(jnp.array([4.0, 1.0, 4.0])).tolist() == [0.5, 0, 0.5]


def test_a_mean_in_half_precision_does_not_overflow():
    mean = ft.vmap(lambda x: lax.pmean(x, "i"), axis_name="i")(jnp.full(4, 60_000, jnp.float16))
    assert mean.dtype == jnp.float16 and mean.tolist() == [60_000] * 4


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: lax.psum(x, "j"), NameError, r"(?s)'j'.*\['i'\].*vmap\(..., axis_name='j'\)"),
        (lambda x: lax.axis_index("processes"), NameError, r"distributed.initialize\(\) first"),
        (lambda x: lax.psum_scatter(x, "i"), TypeError, "length must be 3"),
        (lambda x: lax.all_gather(x, "i", axis=2, tiled=True), TypeError, "out of range"),
        (lambda x: lax.ppermute(x, "i", [(0, 1), (2, 1)]), ValueError, "repeats"),
        (lambda x: lax.psum(x, "i", axis_index_groups=[[0], [1, 2]]), ValueError, "one size"),
        (lambda x: lax.pmax(x * 1j, "i"), TypeError, "does not accept complex64"),
        (lambda x: x if lax.axis_index("i") else -x, ft.errors.TracedValueError, "one slice"),
    ],
)
def test_faults(function, error, message):
    with pytest.raises(error, match=message):
        ft.vmap(function, axis_name="i")(X)

"""Gradients of loops and branches: long sums, and batch elements that do not take a branch."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax


@pytest.mark.parametrize(
    ("dtype", "steps", "size"),
    [("float32", 200_000, 2), ("float32", 20_000, 1100), ("bfloat16", 2000, 100)],
)
@pytest.mark.parametrize("is_while", [False, True])
def test_a_shared_operand_keeps_its_gradient_over_many_steps(dtype, steps, size, is_while):
    tenth = jnp.asarray(0.1, dtype)

    def total(w, count):
        step = lambda i, s: s + (w * tenth).astype("float32").sum()
        return lax.fori_loop(0, count if is_while else steps, step, jnp.float32(0))

    gradient = ft.jit(ft.grad(total))(jnp.ones(size, dtype), steps)
    assert gradient.dtype == dtype
    found, tolerance = gradient.astype("float32"), float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(found, steps * float(tenth), tolerance)


@pytest.mark.parametrize(
    ("shared", "value", "slopes"),
    [
        (lambda x: lax.psum(x, "i"), 19, [3, 2]),
        (lambda x: lax.axis_index("i"), 16, [2, 1]),
    ],
)
def test_a_branch_with_a_collective_does_not_fail_where_it_is_not_taken(shared, value, slopes):
    doubled = lambda x: lax.while_loop(lambda y: y < 10, lambda y: 2 * y, x, max_steps=3)
    taken = lambda x: doubled(jnp.sqrt(x)) + shared(x)
    mapped = ft.vmap(lambda x: lax.cond(x > 0, taken, lambda x: x, x), axis_name="i")
    x = jnp.array([4.0, -1])
    np.testing.assert_array_equal(ft.jit(mapped)(x), [value, -1])
    np.testing.assert_array_equal(ft.grad(lambda x: mapped(x).sum())(x), slopes)


def test_a_table_that_a_loop_reads_keeps_its_gradient():
    total = lambda table, rows: lax.map(lambda row: 0.1 * table[row], rows).sum()
    gradient = ft.grad(total)(jnp.ones(1000), jnp.full(200_000, 7))
    np.testing.assert_allclose(gradient, 20_000 * (np.arange(1000) == 7), 1e-6)


@pytest.mark.parametrize(("dtype", "count"), [("float32", 200_000), ("bfloat16", 2000)])
@pytest.mark.parametrize("form", ["branch", "inner loop", "inner loop and whole", "while"])
def test_so_does_one_that_a_branch_or_an_inner_loop_reads(form, dtype, count):
    tenth = jnp.asarray(0.1, dtype)

    def total(table, rows):
        read = lambda row: (tenth * table[row]).astype("float32")
        maybe = lambda row: lax.cond(row >= 0, read, lambda _: jnp.float32(0), row)
        if form == "while":
            return lax.fori_loop(0, (rows >= 0).sum(), lambda i, s: s + maybe(rows[i]), 0.0)
        if form == "branch":
            return lax.map(maybe, rows).sum()
        whole = lambda some: (table * (some[0] < 0)).sum() if "whole" in form else 0
        return lax.map(lambda some: whole(some) + lax.map(read, some), rows.reshape(-1, 100)).sum()

    gradient = ft.jit(ft.grad(total))(jnp.ones(1000, dtype), jnp.full(count, 7))
    expected = count * float(tenth) * (np.arange(1000) == 7)
    # Beside a term as large as the table, each inner loop sums its own 100 terms in float32.
    tolerance = max(float(jnp.finfo(dtype).eps), 100 * 2.0**-24 if "whole" in form else 0)
    np.testing.assert_allclose(gradient.astype("float32"), expected, tolerance)

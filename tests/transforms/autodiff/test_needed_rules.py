"""Backward rules that are not linear run as often as in JAX, and with the same cotangents."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax

X = np.array([1.0, 2.0], np.float32)

# The "gradient" of the second argument is the number of times that the backward rule ran.
counted = ft.custom_vjp(lambda x, count: x)
counted.defvjp(lambda x, count: (x, None), lambda _, t: (t, jnp.float32(1)))
blocked = ft.custom_vjp(lambda x: x)
blocked.defvjp(lambda x: (x, None), lambda _, t: (None,))

CALLS = {
    "jit": ft.jit,
    "checkpoint": ft.checkpoint,
    "cond": lambda f: lambda x, *rest: lax.cond(x[0] > 0, f, f, x, *rest),
    "nested": lambda f: ft.jit(ft.checkpoint(f)),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def runs(f):
    return ft.grad(lambda x, count: f(x, count).sum() + x.sum(), (0, 1))(X, 0.0)[1]


@each_call
def test_a_rule_runs_if_a_later_one_in_a_body_gave_it_nothing(call):
    assert runs(lambda x, n: call(blocked)(counted(x, n))) == 1
    second = call(lambda a, b: (blocked(a), blocked(b)))
    assert runs(lambda x, n: second(counted(x, n), x)[1]) == 0


@each_call
def test_a_rule_in_a_body_runs_if_its_result_is_used_and_the_body_has_a_cotangent(call):
    pair = call(lambda x, n: (counted(x, n), 3 * x))
    assert runs(lambda x, n: (lambda a, b: blocked(a) + b)(*pair(x, n))) == 1
    assert runs(lambda x, n: pair(x, n)[1]) == 0
    assert runs(lambda x, n: blocked(pair(x, n)[0])) == 0


@each_call
def test_reaching_a_rule_multiplies_no_infinite_derivative_by_zero(call):
    pair = call(lambda x, n: (jnp.sqrt(counted(x, n) - 1), 3 * x))
    loss = lambda x, n: (lambda a, b: blocked(a) + b)(*pair(x, n)).sum()
    np.testing.assert_array_equal(ft.grad(loss, (0, 1))(X, 0.0)[0], [3, 3])


def test_a_branch_may_give_a_constant_where_another_has_a_rule():
    def f(x, n):
        a, b = lax.cond(x[0] > 0, lambda: (counted(x, n), 2 * x), lambda: (jnp.ones(2), x))
        return (blocked(a) + b).sum()

    _, gradients = ft.vmap(ft.grad(f, (0, 1)), (0, None))(np.stack([X, -X]), 0.0)
    np.testing.assert_array_equal(gradients, [1, 0])


def test_a_rule_that_leads_to_a_used_carry_runs_at_each_step():
    loop = lambda x, n: lax.scan(lambda c, _: (counted(c, n), 2 * c), x, length=3)
    assert runs(lambda x, n: blocked(loop(x, n)[0])) == 3
    assert runs(lambda x, n: blocked(loop(x, n)[1].sum(0))) == 3
    assert runs(lambda x, n: lax.stop_gradient(loop(x, n)[0])) == 0


@pytest.mark.parametrize("call", [lambda f: f, ft.checkpoint], ids=["plain", "checkpoint"])
def test_the_rule_of_a_loop_invariant_value_sees_the_cotangent_of_each_step(call):
    clipped = ft.custom_vjp(lambda w: w)
    clipped.defvjp(lambda w: (w, None), lambda _, t: (jnp.clip(t, -1, 1),))
    xs = np.array([0.5, 3.0, 4.0], np.float32)
    loss = lambda w: lax.scan(lambda c, x: (c + call(clipped)(w) * x, None), 0.0, xs)[0]
    assert ft.grad(loss)(2.0) == np.clip(xs, -1, 1).sum()


@each_call
@pytest.mark.parametrize("step", [blocked, lambda x: 2 * x], ids=["inside", "after"])
def test_a_scan_gives_its_operands_zeros_and_so_the_rules_before_it_run(call, step):
    shared = lambda x: lax.scan(lambda c, _: (c, step(x)), 0, length=2)[1]
    sliced = lambda x: lax.scan(lambda c, y: (c, step(y)), 0, x)[1]
    for loop in shared, sliced:
        last = (lambda x: x) if step is blocked else blocked
        assert runs(lambda x, n, loop=loop, last=last: last(loop(call(counted)(x, n)))) == 1

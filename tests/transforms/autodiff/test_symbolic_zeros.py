"""Custom rules that are told which tangents and cotangents are zero."""

import types

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values


def test_a_jvp_rule_runs_only_for_a_derivative_and_sees_the_zeros():
    f, seen = ft.custom_jvp(lambda x, y, n: (x * y, y * 1)), []

    def rule(primals, tangents):
        seen.append([t.dtype if isinstance(t, SymbolicZero) else None for t in tangents])
        x, y, _ = primals
        return (x * y, y), (10 * y * tangents[0], tangents[1])

    f.defjvp(rule, symbolic_zeros=True)
    ft.eval_shape(f, 2.0, 3.0, 1)
    assert not seen
    assert ft.grad(lambda x: sum(f(x, 3.0, 1)))(2.0) == 30
    assert seen == [[None, np.float32, ft.float0]]


def test_a_vjp_rule_sees_what_is_perturbed_and_what_is_used():
    f, seen = ft.custom_vjp(lambda x, y: (x * y, x + y)), []

    def forward(*arguments):
        seen.append([x.perturbed for x in arguments])
        x, y = custom_vjp_primal_tree_values(arguments)
        return f(x, y), x

    def backward(x, cotangents):
        seen.append([isinstance(t, SymbolicZero) for t in cotangents])
        return cotangents[1], 10 * x * cotangents[0]

    f.defvjp(forward, backward, symbolic_zeros=True)
    assert ft.grad(lambda y: f(2.0, y)[0])(3.0) == 20
    assert seen == [[False, True], [False, True]]


@pytest.mark.parametrize("inner", [lambda f: f, ft.checkpoint])
def test_a_rule_may_close_over_tracers(inner):
    def scaled(x, scale):
        held = types.SimpleNamespace(items=[{"slope": jnp.exp(scale)}])
        f = ft.custom_jvp(lambda x: x)
        f.defjvp(lambda xs, ts: (xs[0], held.items[0]["slope"] * ts[0]), symbolic_zeros=True)
        return f(x)

    scales = jnp.arange(3.0)
    total = lambda x: ft.vmap(inner(scaled))(x, scales).sum()
    np.testing.assert_allclose(ft.grad(total)(scales), np.exp(scales), rtol=1e-6)


def test_vmap_leaves_a_shared_integer_result_unmapped():
    f = ft.custom_jvp(lambda x, n: (x, n + 1))
    f.defjvp(lambda xs, ts: (f(*xs), (3 * ts[0], ts[1])))
    mapped = lambda x: ft.vmap(f, (0, None), (0, None))(x, 1)
    _, tangent, count = ft.jvp(mapped, (jnp.ones(2),), (jnp.ones(2),), has_aux=True)
    assert count == 2 and tangent.tolist() == [3, 3]


def test_a_jitted_function_keeps_its_rules_when_another_rule_calls_it_first():
    inner = ft.custom_jvp(lambda x: x)
    inner.defjvp(lambda xs, ts: (xs[0], 10 * ts[0]))
    jitted, outer = ft.jit(lambda x: inner(x)), ft.custom_jvp(lambda x: x)
    outer.defjvp(lambda xs, ts: (jitted(xs[0]), ts[0]))
    x = jnp.float32(1)
    ft.eval_shape(outer, x)
    assert ft.grad(jitted)(x) == 10


def test_a_rule_runs_under_the_settings_of_its_call():
    f = ft.custom_jvp(lambda x: x)
    f.defjvp(lambda xs, ts: (xs[0], ts[0] * jnp.int32(3)))

    with ft.numpy_dtype_promotion("strict"):
        lenient = ft.numpy_dtype_promotion("standard")(f)
        assert ft.grad(lenient)(jnp.float32(1)) == 3

"""Custom derivative rules, above all those that close over traced values.

The rules here are wrong on purpose, by a factor of ten, so that a result shows which was used.
"""

import functools
import itertools
import weakref

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.errors import NotLinearError
from functrace.transforms.autodiff.reachable import reachable_tracers
from tests.support.arrays import trees_close
from tests.support.transforms import WRAPPERS


def with_jvp(value, slope):
    f = ft.custom_jvp(value)
    f.defjvp(lambda xs, ts: (f(*xs), slope(*xs) * ts[0]))
    return f


def with_vjp(value, slope):
    f = ft.custom_vjp(value)
    f.defvjp(lambda x: (f(x), x), lambda x, cotangent: (slope(x) * cotangent,))
    return f


def with_gradient(value, slope):
    return ft.custom_gradient(lambda x: (value(x), lambda cotangent: slope(x) * cotangent))


each_kind = pytest.mark.parametrize("custom", [with_jvp, with_vjp, with_gradient])


@each_kind
@pytest.mark.parametrize("names", list(itertools.product(WRAPPERS, repeat=2)), ids="-".join)
def test_the_rule_survives_any_two_transforms(custom, names):
    f, order = custom(lambda x: x**3, lambda x: 30 * x**2), 0
    for name in names:
        f, order = WRAPPERS[name][0](f), order + WRAPPERS[name][1]
    trees_close(f(jnp.asarray(3.0)), [27.0, 270.0, 180.0][order])


@each_kind
@pytest.mark.parametrize("inner", [lambda f: f, ft.jit], ids=["plain", "jitted"])
def test_rules_close_over_mapped_and_jitted_values(custom, inner):
    def f(gain, x):
        only_in_the_rule = 10 * gain
        return inner(custom(lambda u: gain * u, lambda u: only_in_the_rule))(x)

    gains, xs = jnp.array([1.0, 2.0, 4.0]), jnp.array([5.0, 6.0, 7.0])
    trees_close(ft.grad(ft.jit(f), 1)(2.0, 3.0), 20.0)
    trees_close(ft.jit(ft.grad(f, 1))(2.0, 3.0), 20.0)
    trees_close(ft.vmap(ft.grad(f, 1))(gains, xs), 10 * gains)
    trees_close(ft.grad(lambda xs: ft.vmap(f)(gains, xs).sum())(xs), 10 * gains)
    trees_close(ft.grad(lambda x: ft.vmap(ft.jit(f), (0, None))(gains, x).sum())(3.0), 70.0)
    trees_close(ft.jvp(lambda xs: ft.vmap(f)(gains, xs), (xs,), (xs,))[1], 10 * gains * xs)


@each_kind
def test_an_outer_derivative_sees_what_the_rule_closes_over(custom):
    f = lambda gain, x: custom(lambda u: gain * u, lambda u: 10 * gain**2)(x)
    trees_close(ft.grad(ft.grad(f, 1))(2.0, 3.0), 40.0)
    trees_close(ft.grad(ft.grad(ft.jit(f), 1))(2.0, 3.0), 40.0)
    trees_close(ft.grad(f, (0, 1))(2.0, 3.0), (3.0, 40.0))


@each_kind
def test_rules_close_over_the_slices_of_a_scan(custom):
    def f(x):
        step = lambda carry, gain: (custom(lambda u: gain * u, lambda u: 10 * gain)(carry), None)
        return ft.lax.scan(step, x, jnp.array([2.0, 3.0]))[0]

    trees_close(ft.value_and_grad(f)(1.0), (6.0, 600.0))
    trees_close(ft.jit(ft.vmap(ft.grad(f)))(jnp.ones(2)), np.full(2, 600.0))


@pytest.mark.parametrize("outer", [with_jvp, with_vjp])
@pytest.mark.parametrize("inner", [with_jvp, with_vjp])
def test_a_rule_calls_another_that_closes_over_a_tracer(outer, inner):
    def f(gain, x):
        hidden = 10 * gain
        slope = inner(lambda u: gain * u, lambda u: hidden)
        return outer(lambda u: u, slope)(x)

    trees_close(ft.grad(ft.jit(f), 1)(2.0, 3.0), 6.0)
    trees_close(ft.grad(ft.grad(ft.jit(f), 1), 1)(2.0, 3.0), 20.0)


def test_a_rule_branches_on_its_primal():
    f = with_jvp(jnp.abs, lambda x: 10.0 if x > 0 else -10.0)
    trees_close([ft.grad(f)(x) for x in (2.0, -2.0)], [10.0, -10.0])


def test_a_rule_that_fails_matters_only_when_it_is_needed():
    f = with_jvp(jnp.sin, lambda x: 1 // 0)
    trees_close(ft.jit(f)(0.0), 0.0)
    with pytest.raises(ZeroDivisionError):
        ft.grad(f)(0.0)


def test_nondiff_arguments_keywords_and_pytrees():
    @functools.partial(ft.custom_vjp, nondiff_argnums=(0,))
    def apply(function, point, scale=2.0):
        return {"y": scale * function(point["x"])}

    def backward(function, residuals, cotangent):
        return {"x": function(cotangent["y"]), "unused": None}, residuals

    apply.defvjp(lambda function, *rest: (apply(function, *rest), rest[0]["x"]), backward)
    loss = lambda point, scale: apply(lambda x: 10 * x, point, scale=scale)["y"]
    found = ft.grad(loss, (0, 1))({"x": 3.0, "unused": 1.0}, 5.0)
    trees_close(found, ({"x": 10.0, "unused": 0.0}, 3.0))


def test_defjvps():
    f = ft.custom_jvp(lambda x, y: x * y)
    f.defjvps(lambda tangent, result, x, y: 10 * tangent * result, None)
    trees_close(ft.grad(f, (0, 1))(2.0, 3.0), (60.0, 0.0))


def test_a_nonlinear_backward_rule_has_no_forward_mode():
    clipped = ft.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -1, 1),))
    trees_close(ft.grad(lambda x: 5 * clipped(x))(1.0), 1.0)
    with pytest.raises(NotLinearError, match="linear in its cotangent"):
        ft.jvp(clipped, (1.0,), (1.0,))


@pytest.mark.parametrize(
    "returned, message",
    [((1.0, 2.0), "structure"), ((np.ones(2),), r"must have type float32\[3\]")],
)
def test_a_backward_rule_must_match_the_arguments(returned, message):
    f = ft.custom_vjp(lambda x: x.sum())
    f.defvjp(lambda x: (x.sum(), None), lambda _, cotangent: returned)
    with pytest.raises(TypeError, match=message):
        ft.grad(lambda x: f(x))(jnp.ones(3))


def test_a_rule_may_close_over_a_proxy_of_a_dead_object():
    dead = weakref.proxy(lambda: None)
    assert reachable_tracers(lambda: dead) == []


def test_closure_convert_makes_closed_over_values_arguments():
    @functools.partial(ft.custom_vjp, nondiff_argnums=(0,))
    def call(function, *args):
        return function(*args)

    call.defvjp(ft.vjp, lambda function, pull_back, cotangent: pull_back(10 * cotangent))

    def f(gain, x):
        converted, values = ft.closure_convert(lambda u: (gain * u * np.ones(2)).sum(), x)
        assert len(values) == 1
        with pytest.raises(TypeError, match="must be called with"):
            converted(jnp.ones(2), *values)
        return call(converted, x, *values)

    trees_close(ft.jit(ft.grad(f, (0, 1)))(2.0, 3.0), (60.0, 40.0))


def test_nondiff_argnums_may_count_from_the_end():
    scaled = ft.custom_jvp(lambda a, x, b: a * x + b, nondiff_argnums=(0, -1))
    scaled.defjvp(lambda a, b, primals, tangents: (scaled(a, *primals, b), (a - b) * tangents[0]))
    assert ft.value_and_grad(scaled, 1)(5, 2.0, 1) == (11, 4)


@pytest.mark.parametrize(
    "transform",
    [
        ft.jit,
        ft.grad,
        lambda f: ft.jit(ft.grad(f)),
        lambda f: ft.grad(lambda x: ft.vmap(f)(x[None])[0]),
    ],
    ids=["jit", "grad", "jit of grad", "grad of vmap"],
)
def test_one_of_a_function_and_its_forward_rule_runs_and_in_program_order(transform):
    draws = iter([2.0, 30.0, 400.0, 5000.0])

    def forward(x):
        return (draw := next(draws)) * x, draw

    noisy = ft.custom_vjp(lambda x: forward(x)[0])
    noisy.defvjp(forward, lambda draw, cotangent: (draw * cotangent,))
    assert transform(lambda x: noisy(x) - noisy(x) + next(draws) * x)(jnp.float32(1)) == 372


_SLOPES = {}


def test_a_backward_rule_may_read_a_traced_value_from_a_global():
    scaled = ft.custom_vjp(lambda x: x)
    scaled.defvjp(lambda x: (x, None), lambda _, cotangent: (_SLOPES["x"] * cotangent,))

    def f(x, slope):
        _SLOPES["x"] = 2 * slope
        return scaled(x)

    assert ft.grad(f)(1.0, jnp.float32(3)) == ft.grad(ft.jit(f))(1.0, 3.0) == 6

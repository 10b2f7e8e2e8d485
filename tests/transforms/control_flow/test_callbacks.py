"""Callbacks, their effects under transforms, and custom_vmap."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.custom_batching import custom_vmap, sequential_vmap
from functrace.experimental import io_callback


def in_scan(step, x):
    return lax.fori_loop(0, 3, lambda i, y: step(y), x)


def in_while(step, x):
    return lax.while_loop(lambda y: y < 8, step, x)


def in_cond(step, x):
    return in_scan(lambda y: lax.cond(y > 0, step, lambda y: step(-y), y), x)


def in_checkpoint(step, x):
    return ft.checkpoint(lambda x: in_scan(ft.checkpoint(ft.jit(step)), x))(x)


def under_python_if(step, x):
    y = in_scan(step, x)
    return y if y > 0 else -y


TRANSFORMS = {
    "plain": lambda f: f,
    "jit of grad": lambda f: ft.jit(ft.grad(f)),
    "hessian": ft.hessian,
    "unused": lambda f: ft.jit(lambda x: (f(x), x)[1]),
}


def doubling_into(log):
    def step(y):
        ft.debug.callback(lambda label, y: log.append((label, float(y))), "before", y)
        y = jnp.exp2(jnp.log2(y) + 1)
        ft.debug.callback(lambda y: log.append(("after", float(y))), y=y)
        return y

    return step


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("construct", [in_scan, in_while, in_cond, in_checkpoint])
def test_effects_happen_once_and_in_order(construct, transform):
    log = []
    TRANSFORMS[transform](lambda x: construct(doubling_into(log), x))(1.01)
    assert [label for label, _ in log] == ["before", "after"] * 3
    assert_allclose([y for _, y in log], 1.01 * np.array([1, 2, 2, 4, 4, 8]), rtol=1e-5)


def test_branching_on_a_loop_does_not_repeat_its_effects():
    log = []
    ft.grad(lambda x: under_python_if(doubling_into(log), x))(1.0)
    assert len(log) == 6


def test_effects_under_vmap_happen_only_in_active_lanes():
    log = []

    def step(y):
        ft.debug.callback(lambda y: log.append(int(y)), y)
        return 2 * y

    def f(x):
        return in_while(step, x) + lax.cond(x > 2, lambda: step(-x), lambda: x)

    assert_array_equal(ft.jit(ft.vmap(ft.grad(f)))(jnp.array([2.0, 5.0, 9.0])), [5, 0, -1])
    assert log == [2, 4, 5, -5, -9]


def test_an_effect_in_a_backward_rule_runs_backwards():
    log = []
    watched = ft.custom_vjp(lambda x: x)
    watched.defvjp(lambda x: (x, x), lambda x, g: ft.debug.callback(log.append, x) or (g,))
    for construct in (in_scan, in_while):
        ft.jit(ft.grad(lambda x, loop=construct: loop(lambda y: 2 * watched(y), x)))(1.0)
    assert list(map(float, log)) == [4, 2, 1] * 2


def test_print(capsys):
    show = lambda x: ft.debug.print("{:.1f} {pair}", x, pair=jnp.stack([x, x]), ordered=True)
    ft.jit(ft.vmap(show))(jnp.array([1.0, 2.0]))
    assert capsys.readouterr().out == "1.0 [1. 1.]\n2.0 [2. 2.]\n"
    with pytest.raises(ValueError, match="f-string"):
        ft.debug.print("no field", 1.0)


def test_an_exception_in_a_callback_reaches_the_caller():
    def check(y):
        if y > 2:
            raise KeyError("too large")

    run = ft.jit(lambda x: in_scan(lambda y: ft.debug.callback(check, y) or 2 * y, x))
    with pytest.raises(KeyError, match="too large"):
        run(1.0)
    assert run(0.25) == 2


def test_pure_callback_in_a_loop_with_a_custom_derivative():
    @ft.custom_jvp
    def sine(x):
        return ft.pure_callback(np.sin, x, x, vmap_method="expand_dims")

    sine.defjvp(lambda xs, ts: (sine(*xs), sine(xs[0] + np.pi / 2) * ts[0]))
    both = lambda step: ft.vmap(ft.value_and_grad(lambda x: in_scan(step, x)))(jnp.arange(3.0))
    assert_allclose(ft.jit(lambda: both(sine))(), both(jnp.sin), atol=1e-6)


@pytest.mark.parametrize(
    ("method", "shapes"),
    [
        ("sequential", [((2,), (2,))] * 3),
        ("expand_dims", [((3, 2), (1, 2))]),
        ("broadcast_all", [((3, 2), (3, 2))]),
    ],
)
def test_vmap_methods(method, shapes):
    seen, xs = [], np.arange(6.0).reshape(3, 2)

    def add(x, *, y):
        seen.append((x.shape, y.shape))
        return {"sum": np.add(x, y, dtype=np.float64)}

    f = lambda x: ft.pure_callback(add, {"sum": x}, x, y=jnp.ones(2), vmap_method=method)
    assert_array_equal(ft.vmap(f)(xs)["sum"], xs + 1)
    assert seen == shapes


def test_pure_callback_errors():
    f = lambda x: ft.pure_callback(np.sum, x, x)
    with pytest.raises(ValueError, match=r"returned float32\[\] .* promised float32\[2\]"):
        ft.jit(f)(jnp.ones(2))
    with pytest.raises(NotImplementedError, match="vmap_method"):
        ft.vmap(f)(jnp.ones(2))
    with pytest.raises(NotImplementedError, match="custom_jvp"):
        ft.grad(f)(1.0)
    with pytest.raises(ValueError, match="has the structure"):
        ft.pure_callback(lambda: {"b": 1.0, "c": 2.0}, {"a": jnp.ones(()), "b": jnp.ones(())})
    assert ft.pure_callback(lambda: [1.0, 2.0], (jnp.ones(()), jnp.ones(()))) == (1, 2)


def test_checkpoint_refuses_a_name_that_no_argument_has():
    with pytest.raises(ValueError, match="'trainig'"):
        ft.checkpoint(lambda x, training: x, static_argnames="trainig")


def test_custom_vmap_uses_its_rule_under_other_transforms():
    f = custom_vmap(lambda x, y: jnp.sin(x) * y)
    f.def_vmap(lambda size, batched, x, y: (jnp.cos(x) * y + size * batched[1], True))
    xs, g = np.array([0.5, 1.0]), lambda x: f(x, 2.0)
    assert_allclose(g(0.5), 2 * np.sin(0.5), rtol=1e-6)
    assert_allclose(ft.vmap(ft.jit(f))(xs, xs), np.cos(xs) * xs + 2, rtol=1e-6)
    assert_allclose(ft.vmap(lambda x: lax.map(g, x[None])[0])(xs), 2 * np.cos(xs), rtol=1e-6)
    assert_allclose(ft.vmap(lambda x: ft.jvp(g, (x,), (1.0,))[1])(xs), -2 * np.sin(xs), rtol=1e-6)
    assert_allclose(ft.grad(lambda x: ft.vmap(g)(x).sum())(xs), -2 * np.sin(xs), rtol=1e-6)
    assert_allclose([ft.grad(g)(0.5), ft.jacfwd(g)(0.5)], 2 * np.cos(0.5), rtol=1e-6)
    with pytest.raises(ValueError, match="For each slice"):
        ft.vmap(f, (None, 0))(jnp.ones((3, 1)), xs)


def test_custom_vmap_drops_no_keyword():
    f = sequential_vmap(lambda x, a=2.0, b=3.0, *, c=1.0: x * a + b * c)
    assert f(1.0, b=5.0) == 7
    assert_array_equal(ft.vmap(lambda x: f(x, b=x))(jnp.arange(3.0)), [0, 3, 6])
    with pytest.raises(TypeError, match=r"\['c'\]"):
        f(1.0, c=5.0)


def test_sequential_vmap_maps_what_has_no_rule():
    f = sequential_vmap(lambda x, y: ft.pure_callback(lambda a, b: float(a) - float(b), x, x, y))
    table = ft.vmap(ft.vmap(f, (0, None)), (None, 0))(jnp.arange(3.0), jnp.arange(2.0))
    assert_array_equal(table, [[0, 1, 2], [-1, 0, 1]])


def drawing():
    """A function that multiplies by 2 when first run, then by 3, and so on."""
    factors = iter(np.arange(2, 100, dtype=np.float32))
    return lambda x: x * io_callback(factors.__next__, np.float32(0))


@pytest.mark.parametrize(
    "repeated",
    [in_checkpoint, lambda step, x: lax.while_loop(lambda y: y < 8, step, x, max_steps=5)],
)
def test_reverse_mode_sees_the_values_that_an_io_callback_gave(repeated):
    step = drawing()
    assert ft.value_and_grad(lambda x: repeated(step, x))(1.0) == (2 * 3 * 4, 2 * 3 * 4)
    assert step(1.0) == 5


def test_reverse_mode_refuses_to_repeat_an_io_callback():
    with pytest.raises(NotImplementedError, match="max_steps"):
        ft.grad(lambda x: in_while(drawing(), x))(1.0)

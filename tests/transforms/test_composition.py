"""The transforms nest, decorate, and follow JAX's conventions."""

import functools
import itertools
import math

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.test_util import check_grads
from tests.support.arrays import normal_stream, trees_close
from tests.support.transforms import WRAPPERS

normal = normal_stream()


@pytest.mark.parametrize("names", list(itertools.product(WRAPPERS, repeat=3)), ids="-".join)
def test_transforms_nest_in_any_order(names):
    f, order = lambda x: x * jnp.exp(x), 0
    for name in names:
        f, order = WRAPPERS[name][0](f), order + WRAPPERS[name][1]
    trees_close(f(jnp.asarray(0.5)), (0.5 + order) * math.exp(0.5))


def test_sixth_derivative():
    f = jnp.sin
    for _ in range(6):
        f = ft.grad(f)
    trees_close(f(0.7), -math.sin(0.7))


def test_decorators_stack_and_keep_names():
    @ft.jit(static_argnums=1)
    @functools.partial(ft.vmap, in_axes=(0, None))
    @ft.grad
    def slope(x, power):
        """The slope of a power."""
        return x**power

    assert (slope.__name__, slope.__doc__) == ("slope", "The slope of a power.")
    trees_close(slope(jnp.arange(3.0), 3), np.array([0.0, 3.0, 12.0]))


def test_decorators_on_methods():
    @ft.tree_util.register_pytree_node_class
    class Line:
        def __init__(self, slope):
            self.slope = slope

        def tree_flatten(self):
            return [self.slope], None

        @classmethod
        def tree_unflatten(cls, data, children):
            return cls(*children)

        @ft.jit
        def at(self, x):
            return self.slope * x

        @ft.grad
        def gradient(self, x):
            return self.at(x) ** 2

        @ft.vmap
        def each(self, x):
            return self.at(x)

    trees_close(Line(2.0).at(3.0), 6.0)
    trees_close(Line(2.0).gradient(3.0).slope, 36.0)
    trees_close(Line(jnp.arange(3.0)).each(jnp.arange(3.0)), np.array([0.0, 1.0, 4.0]))


def test_python_control_flow_under_eager_derivatives():
    def f(x):
        while x > 1:
            x = x / 2
        return x**3 if x > 0 else -x

    trees_close(ft.grad(f)(3.0), 3 * 0.75**2 / 4)
    trees_close(ft.grad(ft.grad(ft.grad(f)))(3.0), 6 / 64)
    trees_close(ft.grad(f)(-2.0), -1.0)
    trees_close(ft.hessian(f)(0.5), 3.0)
    trees_close(ft.grad(lambda a: ft.grad(lambda b: a * b if a > 0 else b)(1.0))(2.0), 1.0)


def test_argnums_aux_and_pytrees():
    def f(params, scale, x):
        return scale * (params["w"] * x + params["b"][0]).sum(), {"x": 2 * x, "label": "text"}

    params, x = {"w": normal(3), "b": [1.0, 5.0]}, normal(3)
    (value, aux), grads = ft.value_and_grad(f, (0, -1), has_aux=True)(params, 2.0, x)
    trees_close(value, 2 * (params["w"] @ x + 3))
    trees_close(grads, ({"w": 2 * x, "b": [6.0, 0.0]}, 2 * params["w"]))
    trees_close(aux["x"], 2 * x)
    assert aux["label"] == "text"


def test_integers_have_no_gradient():
    slope, nothing = ft.grad(lambda x, n: x * n, (0, 1), allow_int=True)(2.0, 3)
    assert slope == 3 and nothing.dtype == ft.float0


def test_complex_gradients_are_not_conjugated():
    trees_close(ft.grad(lambda z: jnp.abs(z) ** 2)(3 + 4j), 6 - 8j)
    trees_close(ft.grad(lambda z: z**2, holomorphic=True)(3 + 4j), 6 + 8j)


@pytest.mark.parametrize("jacobian", [ft.jacfwd, ft.jacrev])
def test_jacobians_of_pytrees(jacobian):
    a, x = normal(2, 3), normal(3)
    found = jacobian(lambda p: {"y": p["a"] @ p["x"], "z": p["x"].sum()})({"a": a, "x": x})
    by_a = np.einsum("ij,k->ijk", np.eye(2), x)
    trees_close(found, {"y": {"a": by_a, "x": a}, "z": {"a": np.zeros((2, 3)), "x": np.ones(3)}})


def test_hessian_of_a_quadratic():
    a = normal(4, 4)
    trees_close(ft.jit(ft.hessian(lambda x: x @ a @ x))(normal(4)), a + a.T)


def test_pullbacks_and_transposes_cross_jit():
    a, x, w = normal(2, 3), normal(3), normal(2)
    _, pull_back = ft.jit(lambda x: ft.vjp(lambda x: jnp.tanh(a @ x), x))(x)
    trees_close(ft.jit(lambda f, w: f(w))(pull_back, w), (w / np.cosh(a @ x) ** 2 @ a,))
    trees_close(ft.linear_transpose(lambda x: a @ x, ft.ShapeDtypeStruct((3,), "f4"))(w), (w @ a,))


def test_vmap_axes_are_pytree_prefixes():
    a, b, c = normal(2, 5), normal(2), normal(5)
    f = lambda p, *, c: {"sum": p["a"] + p["rest"][0] + c, "shared": p["rest"][0]}
    mapped = ft.vmap(f, ({"a": 1, "rest": None},), {"sum": -1, "shared": None})
    trees_close(mapped({"a": a, "rest": [b]}, c=c), {"sum": a + b[:, None] + c, "shared": b})
    trees_close(ft.vmap(lambda: 1.0, axis_size=3)(), np.ones(3))
    assert ft.vmap(jnp.sum)(np.zeros((0, 4))).shape == (0,)


def test_jit_traces_once_for_each_signature():
    seen = []
    f = ft.jit(lambda x, n: seen.append(n) or x * n, static_argnames="n")
    for x, n in [(normal(2), 2), (normal(2), 2), (normal(3), 2), (normal(2), 3), (normal(2), 2)]:
        trees_close(f(x, n), x * n)
    assert seen == [2, 2, 3]


def test_jit_that_closes_over_a_tracer_is_not_reused():
    box = {}
    inner = ft.jit(lambda y: box["x"] * y)

    def outer(x):
        box["x"] = x * x
        return inner(3.0)

    trees_close([ft.grad(outer)(x) for x in (1.0, 2.0)], [6.0, 12.0])


@pytest.mark.parametrize("transform", [ft.jit, ft.vmap])
def test_dictionaries_arrive_in_sorted_order(transform):
    f = transform(lambda d: {"z": functools.reduce(lambda a, b: a - b, d.values()), "a": d["a"]})
    for given in {"b": np.ones(1), "a": np.full(1, 3.0)}, {"a": np.full(1, 3.0), "b": np.ones(1)}:
        assert f(given)["z"] == 2 and list(f(given)) == ["a", "z"]


def test_eval_shape_computes_nothing():
    huge = ft.ShapeDtypeStruct((10**6, 10**6), jnp.bfloat16)
    found = ft.eval_shape(lambda x: {"rows": (x @ x).sum(0)}, huge)
    assert found == {"rows": ft.ShapeDtypeStruct((10**6,), jnp.bfloat16)}


def test_programs_print():
    lines = str(ft.make_jaxpr(lambda x: jnp.sin(x) * 2)(normal(3))).splitlines()
    assert lines[1:4] == [
        "  v1: float32[3] = sin(v0)",
        "  v2: float32[3] = mul(v1, 2.0)",
        "  return v2",
    ]


def test_depth_needs_no_recursion():
    chain = lambda x: functools.reduce(lambda y, _: y + x, range(5000), x)
    trees_close(ft.grad(chain)(1.0), 5001.0)


def test_check_grads_notices_a_wrong_second_derivative():
    f = ft.custom_jvp(jnp.exp)
    f.defjvp(lambda xs, ts: (f(*xs), ft.lax.stop_gradient(f(*xs)) * ts[0]))
    check_grads(jnp.exp, (normal(3),), order=2)
    check_grads(f, (normal(3),), order=1)
    for mode in "fwd", "rev":
        with pytest.raises(AssertionError):
            check_grads(f, (normal(3),), order=2, modes=[mode])


def test_jacfwd_of_an_integer_result_has_no_data():
    slopes, none = ft.jacfwd(lambda x: (2 * x, x.argsort()[:2]))(jnp.ones(3))
    assert (slopes == 2 * np.eye(3)).all() and (none.shape, none.dtype) == ((2, 3), ft.float0)

"""A user's primitive is of the same class as the library's, and its rules use the same tables."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.core.primitive import EAGER_RULES
from functrace.extend.core import Primitive
from functrace.primitives import control, pointwise


def scaling(name="by"):
    scaled = Primitive("scaled")
    impl = scaled.def_impl(lambda x, **params: x * params[name])
    scaled.def_abstract_eval(lambda x, **params: ft.eval_shape(lambda x: impl(x, **params), x))
    scaled.def_jvp(lambda xs, ts, **params: [scaled.bind(*v, **params) for v in (xs, ts)])
    scaled.def_transpose(lambda t, x, **params: [scaled.bind(t, **params)])
    scaled.def_vmap(lambda xs, axes, **params: (scaled.bind(*xs, **params), 0))
    return scaled


def test_an_equation_holds_the_users_primitive_and_its_parameters():
    scaled = scaling()
    (equation,) = ft.make_jaxpr(lambda x: scaled.bind(x, by=3))(1.0).eqns
    assert equation.primitive is scaled and equation.params == {"by": 3}
    assert type(pointwise.add) is Primitive and pointwise.add.bind(1, np.int32(2)) == 3


@pytest.mark.parametrize("name", ["by", "rule", "axis", "xp", "self", "body", "tangents"])
def test_a_parameter_may_have_any_name(name):
    scaled = scaling(name)
    for by in 2.0, 3.0:  # a loop's code is cached by its equations
        step = lambda _, x, by=by: scaled.bind(x, **{name: by})
        assert lax.fori_loop(0, 2, step, jnp.float32(1)) == by**2
    slopes = ft.jit(ft.vmap(ft.grad(lambda x: scaled.bind(x, **{name: 4.0}))))(jnp.ones(2))
    assert slopes.tolist() == [4, 4]
    assert ft.jit(lambda z: scaled.bind(z, **{name: 2.0}))(jnp.complex64(1j)) == 2j


def test_equal_parameters_stay_apart_in_cached_loops():
    scaled = scaling()
    for by in 0.0, -0.0:
        found = lax.fori_loop(0, 3, lambda _, x, by=by: scaled.bind(x, by=by), jnp.float32(1))
        assert np.signbit(found) == np.signbit(by)


@pytest.mark.parametrize("symbolic", [False, True])
def test_rules_get_symbolic_zeros_if_they_ask(symbolic):
    swap, seen = Primitive("swap"), []
    swap.multiple_results = True
    swap.def_impl(lambda x, y: [y, x])
    swap.def_abstract_eval(lambda x, y: [y, x])

    def jvp(xs, ts):
        seen.append(ts[1] is None)
        return swap.bind(*xs), [None, swap.bind(ts[0], ts[0])[1]]

    def transpose(cotangents, x, y):
        seen.append(cotangents[0] is None)
        return cotangents[::-1]

    swap.def_jvp(jvp, symbolic_zeros=symbolic)
    swap.def_transpose(transpose, symbolic_zeros=symbolic)
    assert ft.grad(lambda x: 3 * sum(swap.bind(x, 5.0)))(2.0) == 3
    assert seen == [symbolic] * 2


def test_compiling_eager_control_flow_leaves_the_implementations_alone():
    assert control.scan.impl is control.run_scan and control.scan in EAGER_RULES

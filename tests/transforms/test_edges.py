"""Derivatives of integers and of rounding, and evaluation inside a lowering rule."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.extend.core import Primitive
from tests.support.transforms import eager_and_jit

SLOPES = ft.grad(lambda tree: (tree["w"][tree["at"]] ** 2).sum(), allow_int=True)
TREE = {"w": jnp.array([1.0, 3.0]), "at": jnp.array([1, 1, 0])}


def doubled(slopes):
    assert slopes["at"].dtype == ft.float0 and slopes["at"].shape == (3,)
    return {"w": 2 * slopes["w"], "at": slopes["at"]}


def twice(tree):
    return ft.tree.map(lambda x: jnp.stack([x, x]), tree)


CROSSINGS = {
    "jit result": lambda: doubled(ft.jit(SLOPES)(TREE)),
    "jit argument": lambda: ft.jit(doubled, donate_argnums=0)(SLOPES(TREE)),
    "nested jit": lambda: ft.jit(lambda tree: ft.jit(doubled)(ft.jit(SLOPES)(tree)))(TREE),
    "compiled": lambda: ft.jit(doubled).lower(SLOPES(TREE)).compile()(SLOPES(TREE)),
    "checkpoint": lambda: ft.checkpoint(doubled)(SLOPES(TREE)),
    "cond": lambda: lax.cond(jnp.array(True), doubled, lambda same: same, SLOPES(TREE)),
    "fori_loop": lambda: lax.fori_loop(0, 1, lambda _, x: doubled(x), SLOPES(TREE)),
    "while_loop": lambda: lax.while_loop(lambda x: x["w"][0] < 3, doubled, SLOPES(TREE)),
    "vmap": lambda: ft.vmap(doubled)(ft.vmap(SLOPES)(twice(TREE))),
    "map": lambda: lax.map(doubled, lax.map(SLOPES, twice(TREE))),
}


@pytest.mark.parametrize("disabled", [False, True])
@pytest.mark.parametrize("name", CROSSINGS)
def test_the_slope_in_an_integer_crosses_transforms(name, disabled):
    with ft.disable_jit(disabled):
        found = CROSSINGS[name]()
    batch = (2,) if "map" in name else ()
    assert (found["at"].dtype, found["at"].shape) == (ft.float0, (*batch, 3))
    np.testing.assert_array_equal(found["w"], np.broadcast_to([4, 24], (*batch, 2)))


def test_the_slope_in_an_integer_follows_axes_and_shapes():
    assert ft.vmap(SLOPES, out_axes={"w": 0, "at": 1})(twice(TREE))["at"].shape == (3, 2)
    assert ft.eval_shape(doubled, SLOPES(TREE))["at"].dtype == ft.float0
    tangents = SLOPES(TREE)
    product = ft.jit(lambda t: ft.jvp(SLOPES, (TREE,), (t,))[1])(tangents)
    assert product["w"].tolist() == [4, 48] and product["at"].dtype == ft.float0


@eager_and_jit
def test_reduce_precision_rounds_derivatives(wrap):
    rounded = lambda x: lax.reduce_precision(x, 8, 7)
    assert wrap(ft.grad(lambda x: 1.2345 * rounded(x)))(2.0) == 1.234375
    assert wrap(lambda x: ft.jvp(rounded, (x,), (1.2345,))[1])(2.0) == 1.234375
    assert wrap(ft.vmap(rounded))(jnp.array([1.2345, jnp.inf])).tolist() == [1.234375, np.inf]


def test_a_lowering_rule_may_evaluate_at_compile_time():
    def lowering(x):
        with ft.ensure_compile_time_eval():
            steps = jnp.arange(3.0)
            return (x * float(steps.sum()) + steps).reshape(3, 1).reshape(3)

    ramp = Primitive("ramp")
    ramp.def_abstract_eval(lambda x: x)
    ramp.def_lowering(lowering)
    assert ft.jit(ramp.bind)(jnp.ones(3)).tolist() == [3, 4, 5]
    looped = lambda x: lax.fori_loop(0, 2, lambda _, y: ramp.bind(y), x)
    assert ft.jit(looped)(jnp.ones(3)).tolist() == [9, 13, 17]

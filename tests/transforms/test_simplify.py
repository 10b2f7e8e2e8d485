"""Passes keep the equations that they do not change, and `simplify` revisits only the others."""

import numpy as np

import functrace as ft
import functrace.numpy as jnp
from functrace.core.rewriting import Rewriter, RuleSet
from functrace.core.tracing import interpret
from functrace.primitives.elementary import exp, tanh
from functrace.primitives.pointwise import neg
from functrace.transforms.simplify.driver import simplify


def test_what_a_pass_exposes_is_simplified_and_the_rest_is_kept():
    x = jnp.linspace(-1, 1, 5)
    function = lambda x: (-jnp.exp(x), jnp.tanh(jnp.tanh(jnp.tanh(x))))
    simple, rules = simplify(ft.make_jaxpr(function)(x).program), RuleSet()
    rules(exp)(neg)  # so that two negations meet
    rules(tanh)(lambda x: None)
    result = simplify(Rewriter(rules, sparse=True).apply(simple), since=simple)
    assert [equation.primitive for equation in result.equations] == [tanh] * 3
    assert result.equations[-1] is simple.equations[-1]
    np.testing.assert_allclose(interpret(result, [x]), [x, np.tanh(np.tanh(np.tanh(x)))], 1e-6)

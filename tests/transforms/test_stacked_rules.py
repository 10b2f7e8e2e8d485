"""A function with both a derivative rule and a vmap rule."""

import numpy as np

import functrace as ft
from functrace.custom_batching import custom_vmap


def test_each_rule_is_set_on_the_outermost_function():
    function = custom_vmap(ft.custom_jvp(lambda x: x * x))
    function.defjvps(lambda tangent, out, x: 7 * tangent)
    function.def_vmap(lambda size, batched, x: (x + size, True))
    assert ft.grad(function)(2.0) == 7
    assert ft.vmap(function)(np.float32([1, 2])).tolist() == [3, 4]
    assert not hasattr(function, "defvjp")

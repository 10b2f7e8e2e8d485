"""The ways in which a test runs a function: eagerly, compiled, or under other transforms."""

import pytest

import functrace as ft
import functrace.numpy as jnp

eager_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, ft.jit], ids=["eager", "jit"])


def both(function):
    """The function itself, and its compiled form."""
    return function, ft.jit(function)


# Each maps a scalar function to a scalar function, and takes this many derivatives of it.
WRAPPERS = {
    "grad": (ft.grad, 1),
    "jvp": (lambda f: lambda x: ft.jvp(f, (x,), (jnp.ones_like(x),))[1], 1),
    "linearize": (lambda f: lambda x: ft.linearize(f, x)[1](jnp.ones_like(x)), 1),
    "vmap": (lambda f: lambda x: ft.vmap(f)(jnp.stack([2 * x, x]))[1], 0),
    "jit": (ft.jit, 0),
}

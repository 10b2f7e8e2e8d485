"""Under a derivative outside jit, values can be shown, and had where no tangent is lost."""

import weakref

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import debug, errors, lax

X = np.array([1.0, 2.0], np.float32)
DERIVATIVES = {
    "grad": ft.grad,
    "jvp": lambda f: lambda x: ft.jvp(f, (x,), (x,)),
    "jacrev": ft.jacrev,
    "grad of grad": lambda f: ft.grad(lambda x: ft.grad(f)(x).sum()),
}


def seen_under(transform, look):
    seen = []

    def function(x):
        h = x * x
        seen.append(look(h))
        return h.sum()

    transform(function)(jnp.array(X))
    return seen[0]


@pytest.mark.parametrize("transform", DERIVATIVES.values(), ids=DERIVATIVES)
def test_a_value_is_shown(transform):
    shown = seen_under(transform, lambda h: (str(h), repr(h), f"{h.sum():.2f}"))
    assert shown == ("[1. 4.]", "Traced<float32[2]>([1., 4.])", "5.00")


@pytest.mark.parametrize("transform", [ft.jit, ft.vmap, lambda f: ft.jit(ft.grad(f))])
def test_without_values_only_the_type_is_shown(transform):
    look = lambda h: (str(h.sum()), h.to_concrete_value(), ft.core.is_concrete(h))
    assert seen_under(transform, look) == ("Traced<float32[]>", None, False)
    with pytest.raises(errors.TracedValueError, match="the size"):
        seen_under(transform, lambda h: ft.core.concrete_or_error(None, h, "the size"))


def test_the_value_can_be_asked_for_and_the_gradient_stays():
    def function(x):
        h = x * x
        assert ft.core.is_concrete(h) and ft.core.concrete_or_error(float, h.sum()) == 5
        return (h * h.to_concrete_value()).sum()

    np.testing.assert_array_equal(ft.grad(function)(X), 2 * X**3)


def test_showing_runs_no_effect_and_does_not_stop_at_a_nan():
    calls, shown = [], []

    @ft.jit
    def noisy(x):
        debug.callback(calls.append, x)
        return x + 1

    def function(x):
        read = ft.experimental.io_callback(lambda: calls.append(0) or X, X)
        shown.extend(map(str, [noisy(x), read, jnp.log(-x)]))
        assert not calls
        raise KeyError

    with ft.debug_nans(), pytest.raises(KeyError):
        ft.grad(function)(X)
    assert shown == ["[2. 3.]", "Traced<float32[2]>", "[nan nan]"]


@pytest.mark.parametrize("transform", DERIVATIVES.values(), ids=DERIVATIVES)
def test_what_has_no_tangent_can_be_stored(transform):
    look = lambda h: (lax.stop_gradient(h), lax.stop_gradient(h).mean(), h.argmax(), h)
    *stored, leaked = seen_under(transform, look)
    assert [(x + 1).tolist() for x in stored] == [[2, 5], 3.5, 2]
    assert str(stored[0]) == "[1. 4.]" and repr(leaked) == "Traced<float32[2]>"
    with pytest.raises(errors.LeakedTracerError):
        leaked + 1


def test_a_stored_value_does_not_keep_the_arguments_alive():
    stored, x = [], jnp.ones(5000)
    ft.grad(lambda x: stored.append(lax.stop_gradient(x.sum())) or x.sum())(x)
    reference = weakref.ref(x)
    del x
    assert reference() is None and float(stored[0]) == 5000


def test_a_stored_value_never_drops_an_enclosing_gradient():
    def outer(w):
        stored = []
        ft.grad(lambda x: stored.append(lax.stop_gradient(x) * w) or x)(2.0)
        return stored[0]

    with pytest.raises(errors.LeakedTracerError):
        ft.grad(outer)(3.0)

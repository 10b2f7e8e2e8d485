"""debug_nans names the argument, the step of a loop and the element of vmap."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax


def message(function, *args, **kwargs):
    with ft.debug_nans(), pytest.raises(FloatingPointError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def loss(w, batch):
    return (w * batch["x"] + batch["y"]).sum()


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.parametrize(
    "function",
    [ft.jit(loss), ft.grad(loss), ft.jit(ft.grad(loss)), ft.grad(ft.jit(loss)), ft.vmap(loss)],
)
def test_it_names_the_argument(function, convert):
    batch = {"x": convert([[1, 2], [np.nan, 3]]), "y": convert([1.0, 2.0])}
    text = message(function, jnp.ones(2), batch)
    assert text.endswith("constant.\n  The argument batch['x'] has one at index [1, 0].")


def test_it_names_an_argument_that_is_only_returned_and_none_for_a_nan_that_was_made():
    assert message(ft.jit(lambda rate: rate), rate=np.nan).endswith("The argument rate is one.")
    text = message(ft.jit(lambda x, unused: jnp.log(x)), -1.0, np.nan)
    assert text.endswith("It was log(-1.0).")


def down(x):
    return x - 1 + 0 * jnp.sqrt(x)


@pytest.mark.parametrize("outer", [lambda f: f, ft.jit])
@pytest.mark.parametrize(
    "loop, step",
    [
        (lambda x: lax.scan(lambda c, _: (down(c), None), x, length=6)[0], 3),
        (lambda x: lax.scan(lambda c, _: (down(c), None), x, length=6, reverse=True)[0], 2),
        (lambda x: lax.fori_loop(0, 6, lambda _, c: down(c), x), 3),
        (lambda x: lax.while_loop(lambda c: c > -5, down, x), 3),
    ],
)
def test_it_names_the_step(outer, loop, step):
    place = f"{__file__}:{loop.__code__.co_firstlineno}"
    assert f"in step {step} of the loop at {place}" in message(outer(loop), 2.5)


def test_the_backward_pass_counts_steps_as_the_forward_one_does():
    total = lambda xs: lax.scan(lambda c, x: (c + jnp.sqrt(x * x), None), 0.0, xs)[0]
    text = message(ft.grad(total), jnp.array([1.0, 0.0, 2.0, 3.0, 4.0]))
    assert "backward pass" in text and "in step 1 of" in text


@pytest.mark.parametrize("outer", [lambda f: f, ft.jit])
def test_it_names_the_element(outer):
    x = jnp.ones((3, 3, 3)).at[0, 2, 1].set(-1)
    assert "vmap" not in message(outer(jnp.log), x)
    assert "in element 2 of vmap" in message(outer(ft.vmap(jnp.log, 1)), x)
    assert "in element [1, 0] of vmap" in message(outer(ft.vmap(ft.vmap(jnp.log), 2)), x)
    shared = ft.vmap(lambda y, x: y + jnp.log(x), (0, None))
    assert "vmap" not in message(outer(shared), jnp.ones(3), x).split("\n", 2)[2]
    slopes = ft.vmap(ft.grad(lambda x: jnp.sqrt(x * x)))
    assert "in element 1 of vmap" in message(outer(slopes), jnp.array([1.0, 0.0]))
    loop = ft.vmap(lambda x: lax.fori_loop(0, 3, lambda _, c: down(c), x))
    text = message(outer(loop), jnp.array([9.0, 1.5]))
    assert "in element 1 of vmap" in text and "in step 2 of" in text

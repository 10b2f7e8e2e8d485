"""Padded matmuls give the values of the plain ones, whatever the padding comes to hold."""

import dataclasses

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.core.tracing import interpret
from functrace.kernels.backends.cuda.backend import target
from functrace.kernels.passes.alignment import with_aligned_matmuls
from functrace.primitives import movement
from functrace.primitives.matmul import matmul
from functrace.transforms.simplify.driver import simplify
from tests.support.arrays import normal


def attention(q, k, v):
    scores = jnp.einsum("bhte,bse->bhts", q, k)
    scores = jnp.where(jnp.arange(13)[:, None] >= jnp.arange(13), scores, -1e30)
    return (jnp.einsum("bhts,bse->bhte", ft.nn.softmax(scores), v) ** 2).sum()


def classifier(x, w, bias):
    logits = ft.nn.log_softmax(x @ w + bias)
    return jnp.take_along_axis(logits, jnp.arange(len(x))[:, None] % 11, 1).mean()


def hostile(x, w, v):
    """Zeros become NaN, and zero is the greatest element of a row."""
    h = x @ w
    h = h / jnp.sqrt(h * h) * jnp.abs(h)
    return (
        (h @ v).sum() + (-jnp.abs(h)).max(1).sum() + (h.T @ h).reshape(-1)[5:].sum() + h.sum(0)[-1]
    )


def chain(x, w, v):
    return jnp.tanh((x @ w) @ v).sum() + (x @ w).reshape(-1, 9).std(0).sum()


CASES = {
    attention: [(2, 3, 13, 16), (2, 13, 16), (2, 13, 16)],
    classifier: [(20, 16), (16, 11), (11,)],
    hostile: [(18, 14), (14, 11), (11, 13)],
    chain: [(18, 14), (14, 11), (11, 13)],
}


def both_programs(function, arguments, cost):
    program = simplify(ft.make_jaxpr(function)(*arguments).program)
    costs = dataclasses.replace(target(), misalignment_cost=lambda product: cost)
    return program, with_aligned_matmuls(program, costs, 0)


@pytest.mark.parametrize("function", CASES)
def test_values_and_gradients_are_kept(function):
    arguments = [jnp.asarray(normal(*shape) / (2 + n)) for n, shape in enumerate(CASES[function])]
    gradient = ft.value_and_grad(function, (0, 1, 2))
    _, aligned = both_programs(gradient, arguments, 1 << 40)
    aligned.check()
    widths = [e.results[0].type.shape[-1] for e in aligned.equations if e.primitive is matmul]
    assert widths and not any(width % 4 for width in widths)
    for got, expected in zip(interpret(aligned, arguments), ft.tree.leaves(gradient(*arguments))):
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


def test_the_scores_of_attention_are_never_copied_to_be_padded():
    _, aligned = both_programs(
        ft.grad(attention, (0, 1, 2)), [normal(*s) for s in CASES[attention]], 1 << 40
    )
    pads = [e.operands[0].type.size for e in aligned.equations if e.primitive is movement.pad]
    assert max(pads) < 2 * 3 * 13 * 13


def test_arguments_are_not_copied_for_a_small_gain():
    _, aligned = both_programs(jnp.matmul, [normal(18, 14), normal(14, 11)], 1000)
    assert [e.primitive for e in aligned.equations] == [matmul]

"""Attention in blocks: values, derivatives of every order, vmap, and the memory it takes."""

import functools
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import nn
from functrace.primitives.attention import attention, attention_backward
from tests.support.attention_cases import (
    assert_all_close,
    operands,
    reference,
    variants,
    with_gradients,
)

VARIANTS = variants(2, 11, 7, 4)


@pytest.mark.parametrize("block_size", [None, 3])
@pytest.mark.parametrize("name", VARIANTS)
def test_values_and_gradients(name, block_size):
    arrays = operands(2, 11, 7, 4, 2, 5)
    found = with_gradients(*arrays, block_size=block_size, **VARIANTS[name])
    assert_all_close(found, reference(*arrays, **VARIANTS[name]), 1e-6)


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [("mask and bias", np.float32, 1e-6), ("lengths", ml_dtypes.bfloat16, 1e-2)],
)
def test_compiled_blocks(name, dtype, tolerance):
    arrays = operands(2, 11, 7, 4, 2, 5, dtype)
    found = ft.jit(functools.partial(with_gradients, block_size=4, **VARIANTS[name]))(*arrays)
    assert {x.dtype for x in found} == {np.dtype(dtype)}
    assert_all_close(found, reference(*arrays, **VARIANTS[name]), tolerance)


def test_the_widest_compiled_heads_fit_in_the_workspace():
    arrays = operands(1, 260, 100, 1, 1, 256, np.float64)
    with ft.enable_x64():
        assert_all_close(ft.jit(with_gradients)(*arrays), reference(*arrays), 1e-12)


@pytest.mark.parametrize("lowest", [-1e9, np.finfo(np.float32).min])
def test_a_bias_that_swamps_the_scores_gives_equal_weights_in_the_gradient_too(lowest):
    q, k, v, dy = operands(1, 3, 8, 1, 1, 4)
    output, _, _, dv, _ = with_gradients(q, k, v, dy, np.full((3, 8), lowest, np.float32))
    np.testing.assert_allclose(output, np.broadcast_to(v.mean(1), q.shape), 1e-5)
    np.testing.assert_allclose(dv, np.broadcast_to(dy.sum(1) / 8, v.shape), 1e-5)


def test_a_nan_spreads_only_to_the_queries_that_see_it():
    q, k, v, _ = operands(1, 6, 6, 1, 1, 2)
    k[0, 4] = np.nan
    output = nn.flash_attention(q, k, v, is_causal=True, block_size=4)
    assert np.isnan(output).all((0, 2, 3)).tolist() == [False] * 4 + [True] * 2


@pytest.mark.parametrize("sizes", [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_axes(sizes):
    arrays = operands(*sizes, 2, 1, 4)
    for found in with_gradients(*arrays), ft.jit(with_gradients)(*arrays):
        assert_all_close(found, [np.zeros(arrays[i].shape) for i in (0, 0, 1, 2)], 0)


def dense(q, k, v, bias):
    k, v = (jnp.repeat(x, 2, 2) for x in (k, v))
    scores = jnp.einsum("btnh,bsnh->bnts", q, k) / 3**0.5 + bias
    weights = nn.softmax(jnp.where(jnp.tri(5, dtype=bool), scores, -jnp.inf))
    return jnp.einsum("bnts,bsnh->btnh", weights, v)


def forward_mode(function):
    return lambda *xs: ft.jvp(function, xs, tuple(map(jnp.cos, xs)))[1]


def reverse_mode(function):
    gradients = ft.grad(lambda *xs: jnp.sin(function(*xs)).sum(), (0, 1, 2, 3))
    return lambda *xs: jnp.concatenate([x.ravel() for x in gradients(*xs)])


@pytest.mark.parametrize("modes", ["f", "ff", "fr", "rf", "rr"])
def test_derivatives_of_derivatives(modes):
    arrays = [*operands(2, 5, 5, 2, 1, 3)[:3], np.linspace(-1, 2, 25, dtype="f").reshape(5, 5)]
    functions = [functools.partial(nn.flash_attention, is_causal=True, block_size=3), dense]
    for mode in modes:
        functions = list(map({"f": forward_mode, "r": reverse_mode}[mode], functions))
    found, expected = (np.asarray(function(*arrays)) for function in functions)
    assert_all_close([found], [expected], 1e-5)


def test_transposing_the_gradient_gives_the_tangent():
    q, k, v, dy = operands(1, 5, 5, 2, 1, 3)
    pull_back = ft.vjp(lambda *xs: nn.dot_product_attention(*xs, is_causal=True), q, k, v)[1]
    expected = ft.jvp(lambda *xs: dense(*xs, 0), (q, k, v), (dy, v, k))[1]
    assert_all_close(ft.linear_transpose(pull_back, dy)((dy, v, k)), [np.asarray(expected)], 1e-6)


@pytest.mark.parametrize("mapped", [(0,), (1, 2), (3,), (4,), (0, 1, 2, 3, 4)])
def test_vmap_keeps_the_composites(mapped):
    arrays = [*operands(2, 11, 7, 4, 2, 5), VARIANTS["mask and bias"]["bias"]]
    options = {"mask": VARIANTS["mask and bias"]["mask"], **VARIANTS["lengths"]}
    items = [[x * c if i in mapped else x for i, x in enumerate(arrays)] for c in (1, -0.5, 0.25)]
    stacked = [np.stack(xs) if i in mapped else xs[0] for i, xs in enumerate(zip(*items))]
    axes = [0 if i in mapped else None for i in range(5)]
    function = ft.vmap(functools.partial(with_gradients, **options), axes)
    expected = zip(*(reference(*item, **options) for item in items))
    assert_all_close(function(*stacked), list(map(np.stack, expected)), 1e-6)
    program = ft.make_jaxpr(function)(*stacked)
    assert program.uses(attention) and program.uses(attention_backward)


def test_a_traced_scale_has_a_gradient():
    q, k, v, dy = operands(1, 4, 4, 1, 1, 3)
    found = ft.grad(lambda c: (nn.dot_product_attention(q, k, v, scale=c) * dy).sum())(0.5)
    np.testing.assert_allclose(found, (reference(q, k, v, dy, scale=0.5)[1] * q).sum() / 0.5, 1e-5)


@pytest.mark.parametrize("inner", ["grad", "jvp"])
def test_reverse_mode_over_a_derivative_takes_linear_memory(inner):
    attend = lambda x: jnp.sin(nn.flash_attention(x, x, x, block_size=128)).sum()
    slope = ft.grad(attend) if inner == "grad" else lambda x: ft.jvp(attend, (x,), (x,))[1]
    penalty = ft.jit(ft.grad(lambda x: (slope(x) ** 2).sum()))

    def scratch(length):
        x = ft.ShapeDtypeStruct((1, length, 1, 8), "float32")
        return penalty.lower(x).compile(device="cpu").executable.plan.scratch_size

    assert scratch(16384) < 5 * scratch(4096)


def test_memory_is_linear_at_16384_tokens():
    """The scores would take 1 GiB. Few blocks meet the window, so this is quick."""
    arrays = operands(1, 16384, 16384, 1, 1, 8)
    function = functools.partial(with_gradients, local_window_size=(100, 0))
    tracemalloc.start()
    found = function(*arrays)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**27
    expected = reference(*(x[:, -300:] for x in arrays), local_window_size=(100, 0))
    assert_all_close([x[:, -200:] for x in found], [x[:, -200:] for x in expected], 1e-6)
    for causal in False, True:
        compiled = (
            ft.jit(functools.partial(with_gradients, is_causal=causal)).lower(*arrays).compile()
        )
        assert compiled.memory_analysis().temp_size_in_bytes < 2**27


@pytest.mark.parametrize(
    ("options", "error"),
    [({"block_size": 0}, ValueError), ({"local_window_size": (1, 2, 3)}, TypeError)],
)
def test_bad_options_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        nn.flash_attention(*operands(1, 2, 2, 1, 1, 2)[:3], **options)


@pytest.mark.parametrize("wrap", [lambda f: f, ft.jit], ids=["eager", "jit"])
def test_a_saturated_softmax_passes_on_the_tangent_of_its_value(wrap):
    query = jnp.full((1, 1, 2), 2.0**40)
    keys, tangent = jnp.array([[[1.0, 2]], [[-1, 0]]]), jnp.array([[[3.0, 5]], [[7, 1]]])
    attend = lambda x: ft.nn.dot_product_attention(query, x, x, scale=1.0)
    assert wrap(lambda x: ft.jvp(attend, (x,), (tangent,))[1])(keys).tolist() == [[[3, 5]]]

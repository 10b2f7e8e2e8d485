"""Parts of JAX's interface that scripts use now and then."""

import functools
import logging

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import ad_checkpoint, lax, random
from functrace._src.tree_util import prefix_errors
from functrace.extend import random as extended_random


def test_watching_for_a_trace_causes_none_and_names_the_argument(caplog):
    f = ft.jit(lambda x, n: x * n, static_argnames="n")
    f(jnp.ones(2), n=1)
    with ft.no_tracing(), ft.log_compiles(), ft.explain_cache_misses():
        assert f(jnp.ones(2), n=1).tolist() == [1, 1] and not caplog.records
        with pytest.raises(RuntimeError, match="n was 1 and is 2"):
            f(jnp.ones(2), n=2)
    with ft.explain_cache_misses(), caplog.at_level(logging.WARNING):
        f.lower(jnp.ones(3), n=1)
    assert "x was float32[2] and is float32[3]" in caplog.text and f._cache_size() == 2


def test_settings_of_jax_s():
    with ft.config.override("jax_persistent_cache_min_compile_time_secs", 0):
        assert ft.config.jax_persistent_cache_min_compile_time_secs == 0
    with ft.config.override("jax_default_device", cpu := ft.devices("cpu")[0]):
        assert jnp.ones(1).device == cpu
    with ft.config.override("check_static_indices", False):
        assert jnp.arange(3)[5] == 2 and jnp.zeros(2).at[5].set(1).tolist() == [0, 0]
    with ft.config.override("random_seed_offset", 3):
        assert random.PRNGKey(4).tolist() == random.PRNGKey(jnp.int32(4)).tolist() == [0, 7]
    assert f"numpy: {np.__version__}" in ft.print_environment_info(return_string=True)


def test_the_cache_can_be_turned_off(tmp_path):
    with (
        ft.config.override("cache_dir", tmp_path),
        ft.config.override("enable_compilation_cache", False),
    ):
        assert ft.jit(lambda x: x * 1234.5)(jnp.ones(())) == 1234.5
    assert not list(tmp_path.iterdir())


def test_saved_residuals_follow_the_policy():
    def f(params, x):
        hidden = ad_checkpoint.checkpoint_name(jnp.sin(x @ params["w"]), "hidden")
        return jnp.sin(hidden)

    def saved(f):
        args = {"w": jnp.ones((3, 5))}, ft.ShapeDtypeStruct((2, 3), "float32")
        found = ad_checkpoint.saved_residuals(f, *args)
        return {(type.shape, origin.split(" from ")[0]) for type, origin in found}

    arguments = {((3, 5), "from the argument params['w']"), ((2, 3), "from the argument x")}
    policy = ft.checkpoint_policies.save_only_these_names("hidden")
    assert saved(ft.checkpoint(f)) == arguments
    assert saved(ft.checkpoint(f, policy=policy)) == {*arguments, ((2, 5), "named 'hidden'")}
    assert ((2, 5), "output of cos") in saved(ft.jit(f))


def test_a_prefix_that_does_not_fit_is_reported_by_its_path():
    first, second = prefix_errors({"a": [0], "b": (0, {})}, {"a": [1, 2], "b": ([3], 4)})
    assert "axes['a']: expected 1 children" in str(first("axes"))
    assert "axes['b'][1]: expected dict" in str(second("axes"))
    assert prefix_errors((0, 0), ([1, 2], 3)) == []
    with pytest.raises(
        ValueError, match=r"For in_axes\[1\]\['w'\]: expected tuple, but got a leaf"
    ):
        ft.vmap(lambda x, p: x, (0, {"w": (0, 0)}))(jnp.ones(2), {"w": jnp.ones(2)})


def test_threefry_gives_the_published_answer():
    key, count = np.uint32([0x13198A2E, 0x03707344]), np.uint32([0x243F6A88, 0x85A308D3])
    assert extended_random.threefry_2x32(key, count).tolist() == [0xC4923A9C, 0x483DF7A0]
    keys = extended_random.seed_with_impl(extended_random.rbg_prng_impl, jnp.array([5, 6]))
    assert keys[1] == random.key(6, impl="rbg")


def test_tokens_cross_transforms_and_a_sunk_value_is_computed():
    def f(x, token):
        lax.dce_sink(ft.pure_callback(lambda x: seen.append(x.item()) or x, x, x))
        return lax.after_all(token, lax.create_token())

    seen = []
    for g in f, f, f, ft.jit(f):
        assert isinstance(g(jnp.float32(2), lax.create_token()), ft.extend.core.Token)
    assert seen == [2] * 4


def test_unravel_index_keeps_the_type_and_takes_traced_lengths():
    flat = np.array([0, 7, 23], np.uint16)
    for f in jnp.unravel_index, ft.jit(jnp.unravel_index):
        np.testing.assert_array_equal(
            found := f(flat, (2, 3, 4)), np.unravel_index(flat, (2, 3, 4))
        )
        assert found[0].dtype == np.uint16
    assert jnp.unravel_index(np.int8(-1), (2, 300))[1] == 299


def test_a_linear_function_of_python_floats_can_be_an_argument():
    call = ft.jit(lambda linear, *tangents: linear(*tangents))
    product = lambda x, y: x * y
    assert call(ft.vjp(product, 2.0, 3.0)[1], 1.0) == (3, 2)
    assert call(ft.linearize(product, 2.0, 3.0)[1], 1.0, 10.0) == 23


def test_zeros_of_float0():
    assert jnp.zeros_like(jnp.zeros((2, 3), ft.float0)).dtype == ft.float0


def deleted():
    (x := jnp.ones(2)).delete()
    return x


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (TypeError, lambda: lax.lt(1j, 2j)),
        (ValueError, lambda: jnp.arange(5 + 0j)),
        (IndexError, lambda: jnp.take(jnp.ones(0), jnp.array([0]))),
        (ValueError, lambda: jnp.nanmean(jnp.ones(2), where=jnp.ones(2))),
        (TypeError, lambda: ft.pmap(jnp.sin, in_axes=False)),
        (RuntimeError, lambda: ft.device_put(deleted())),
        (
            ValueError,
            lambda: ft.eval_shape(
                functools.partial(lax.top_k, k=1), ft.ShapeDtypeStruct((2**31 + 1,), "float32")
            ),
        ),
    ],
)
def test_bad_input_is_refused(error, call):
    with pytest.raises(error):
        call()

"""The generators other than the default, against JAX's streams."""

import contextlib
import pickle

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax, random
from tests.support.backends import EMITTERS, emitting

# As float64, the first word is a signalling NaN and the second is -0.0.
AWKWARD = np.array([[0x7FF00000, 1, 0x80000000, 0], [0, 0, 0xFFFFFFFF, 0xFFFFFFFF]], np.uint32)


def draws(r, key):
    keys = r.split(r.fold_in(key, 5), 3)
    return [r.key_data(keys), *(r.bits(keys[i], (7,), f"u{1 << i}") for i in range(3))]


OTHERS = [(name, True) for name in ("unsafe_rbg", "threefry4x32", "philox2x32", "philox4x32")]
OTHERS += [("rbg", False), ("threefry2x32", False)]


@pytest.mark.parametrize(
    ("impl", "partitionable"),
    [("rbg", True), *(pytest.param(*case, marks=pytest.mark.rotating(4)) for case in OTHERS)],
)
def test_streams_are_those_of_jax(impl, partitionable):
    jax = pytest.importorskip("jax")
    found = []
    for library in ft, jax:
        on_cpu = jax.default_device("cpu") if library is jax else contextlib.nullcontext()
        with on_cpu, library.threefry_partitionable(partitionable):
            key = library.random.key(1234, impl=impl)
            # Under one jit, JAX takes minutes over threefry4x32.
            run = draws if library is jax else ft.jit(draws, static_argnums=0)
            found.append(run(library.random, key))
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.rotating(10)
def test_gamma_and_wide_bits_without_partitioning():
    jax = pytest.importorskip("jax")
    found = []
    for library in ft, jax:
        with library.threefry_partitionable(False), library.enable_x64():
            found.append(library.random.gamma(library.random.key(3), np.array([0.3, 1.0, 7.0])))
    np.testing.assert_allclose(*found, rtol=1e-9)


def test_the_counter_of_philox_carries_and_advances():
    jax = pytest.importorskip("jax")
    state = np.array([3, 1, 2**32 - 2, 2**32 - 1], np.uint32)
    with jax.default_device("cpu"):
        expected = jax.lax.rng_bit_generator(state, (3, 5))
    for ours, theirs in zip(lax.rng_bit_generator(state, (3, 5)), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("emitter", EMITTERS)
def test_compiled_code_moves_every_bit_of_a_wide_key(emitter):
    def shuffle(keys):
        step = lambda carry, key: (jnp.where(carry == key, fixed, key), carry)
        last, earlier = lax.scan(step, keys[0], keys.at[0].set(keys[1]))
        return jnp.concatenate([earlier, last[None]])

    keys = random.wrap_key_data(AWKWARD, impl="rbg")
    fixed = keys[0]
    with emitting(emitter, lambda: ft.jit(shuffle).lower(keys)):
        result = ft.jit(shuffle)(random.wrap_key_data(AWKWARD, impl="rbg"))
    np.testing.assert_array_equal(random.key_data(result), AWKWARD[[0, 1, 0]])


def test_wide_keys_are_saved(tmp_path):
    keys = random.wrap_key_data(AWKWARD, impl="unsafe_rbg")
    ft.save(tmp_path / "keys.safetensors", {"keys": keys})
    for copy in ft.load(tmp_path / "keys.safetensors")["keys"], pickle.loads(pickle.dumps(keys)):
        assert random.key_impl(copy) == "unsafe_rbg"
        np.testing.assert_array_equal(random.key_data(copy), AWKWARD)


@pytest.mark.parametrize("impl", ["threefry2x32", "philox2x32", "rbg"])
def test_a_key_is_filled_word_by_word(impl, tmp_path):
    keys = jnp.full(2, 7, random.key_dtype(impl))
    ft.save(tmp_path / "keys.safetensors", {"keys": keys})
    assert (random.key_data(ft.load(tmp_path / "keys.safetensors")["keys"]) == 7).all()


def test_raw_keys_belong_to_the_default_generator():
    typed = random.key(7, impl="rbg")
    with ft.default_prng_impl("rbg"):
        raw = random.PRNGKey(7)
        assert random.uniform(raw) == random.uniform(typed)
    with pytest.raises(TypeError, match=r"raw threefry2x32 key is uint32\[2\]"):
        random.uniform(raw)
    with pytest.raises(TypeError, match="another generator"):
        jnp.stack([typed, random.key(7)])
    with ft.legacy_prng_key("error"), pytest.raises(ValueError, match="raw random key"):
        random.uniform(random.PRNGKey(0))


def test_vmap_changes_no_draw():
    keys = random.split(random.key(0, impl="rbg"))
    draw = lambda key: random.bits(key, (5,))
    np.testing.assert_array_equal(ft.vmap(draw)(keys), [draw(key) for key in keys])

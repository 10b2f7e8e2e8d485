"""Uses of the public API that are rare in scripts and common in libraries."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.example_libraries import optimizers


def test_vmap_of_a_node_that_takes_numbers_for_static_data():
    @ft.tree_util.register_pytree_node_class
    class Holder:
        def __init__(self, value):
            self.value = value

        def tree_flatten(self):
            return ((None,), self.value) if type(self.value) is int else ((self.value,), None)

        @classmethod
        def tree_unflatten(cls, static, children):
            return cls(children[0] if static is None else static)

    x = np.arange(6.0).reshape(2, 3)
    for in_axes in 1, (1,):
        sums = ft.vmap(lambda holder: holder.value.sum(), in_axes)(Holder(x))
        np.testing.assert_array_equal(sums, x.sum(0))


def test_any_iterable_is_a_shape():
    class Lengths:
        def __iter__(self):
            return iter([2, 3])

    assert jnp.broadcast_to(1.0, Lengths()).shape == (2, 3) and jnp.shape(None) == ()
    with pytest.raises(TypeError, match="must be an integer"):
        jnp.zeros("")


def test_result_type_of_a_class_alone_has_the_default_width():
    assert jnp.result_type(jnp.float64) == np.float32
    assert jnp.result_type(jnp.zeros(1, jnp.float64).dtype) == np.float64


def test_device_get_leaves_a_traced_array():
    assert ft.grad(lambda x: ft.device_get(x) ** 2)(3.0) == 6


def test_typed_keys_from_prngkey():
    with ft.enable_custom_prng():
        assert ft.random.PRNGKey(3) == ft.random.key(3)


def test_live_arrays():
    x = jnp.arange(3.0)
    assert any(y is x for y in ft.live_arrays())
    x.delete()
    assert not any(y is x for y in ft.live_arrays())


@pytest.mark.parametrize("shape", [(), (3,), (2, 3, 2)])
def test_sm3_agrees_with_jax(shape):
    theirs = pytest.importorskip("jax.example_libraries.optimizers")
    gradients = np.random.default_rng(0).normal(size=(3, *shape)).astype(np.float32)

    def descend(module):
        init, update, get_params = module.sm3(0.1)
        state = init(np.ones(shape, np.float32))
        for count, gradient in enumerate(gradients):
            state = update(count, np.atleast_1d(gradient) if module is theirs else gradient, state)
        return get_params(state)

    found = pytest.importorskip("jax").jit(lambda: descend(theirs))()
    np.testing.assert_allclose(descend(optimizers), found, rtol=1e-5)


def test_narrowing_an_explicit_float64_leaves_the_library_s_own_steps_wide():
    with ft.config.override("explicit_x64_dtypes", "warn"):
        with pytest.warns(UserWarning, match="truncated to float32"):
            assert jnp.ones(2).astype(np.float64).dtype == np.float32
        np.testing.assert_allclose(jnp.linalg.norm(jnp.full(4, 1e30)), 2e30, rtol=1e-6)
    with ft.config.override("explicit_x64_dtypes", "error"):
        with pytest.raises(ValueError, match="int64"):
            jnp.zeros(2, "int64")
        with ft.enable_x64():
            assert jnp.zeros(2, "int64").dtype == np.int64


def test_branches_are_traced_in_the_order_that_jax_has():
    numbers = iter(range(10))  # as a library counts the keys that it hands out
    draws = lambda: [lambda: next(numbers), lambda: next(numbers)]
    assert ft.lax.cond(True, *draws()) == 0 and ft.lax.cond(False, *draws()) == 3
    assert ft.lax.switch(0, draws()) == 4


def test_is_concrete():
    assert all(map(ft.core.is_concrete, [jnp.ones(2), np.ones(2), 1.0]))
    assert not ft.jit(ft.core.is_concrete)(1.0)


@pytest.mark.parametrize(
    "setting", [("threefry_partitionable", False), ("default_prng_impl", "rbg")], ids=str
)
def test_a_custom_rule_draws_from_the_generator_of_its_call(setting):
    noise = lambda: ft.random.normal(ft.random.PRNGKey(0), (3,)).sum()
    noisy = ft.custom_jvp(lambda x: x * noise())
    noisy.defjvps(lambda tangent, *_: tangent * noise())

    def loss(x):
        with ft.config.override(*setting):
            return noisy(x)

    assert loss(1.0) != noise()
    np.testing.assert_allclose(ft.grad(loss)(1.0), loss(1.0), rtol=1e-6)


@pytest.mark.parametrize("shape", [(), (17, 3, 19)], ids=["seen before", "new"])
def test_a_subclass_of_shaped_array_has_no_instances(shape):
    class Quantized(ft.core.ShapedArray):
        pass

    with pytest.raises(NotImplementedError, match="Quantized extends ShapedArray"):
        Quantized(shape, np.dtype("float32"))
    assert type(ft.typeof(jnp.ones(shape))) is ft.core.ShapedArray

"""shard_map and pmap on one device."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import P, lax
from functrace.sharding import AbstractMesh, AxisType

X = np.arange(6, dtype=np.float32).reshape(2, 3)
ROWS = P("i")


def on_shards(function, out_specs=ROWS):
    mesh = ft.make_mesh((1, 1), ("i", "j"))
    return ft.shard_map(function, mesh=mesh, in_specs=P("i", "j"), out_specs=out_specs)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: lax.psum(x, ("i", "j")), X),
        (lambda x: lax.pmean(lax.pcast(x, "i", to="varying"), "j"), X),
        (lambda x: lax.all_gather(x, "i", axis=1), X[:, None]),
        (lambda x: lax.psum_scatter(x[None], "j"), X),
        (lambda x: lax.all_to_all(x[None], "i", 0, 2), X[..., None]),
        (lambda x: lax.ppermute(x, "i", []), 0 * X),
        (lambda x: x[: lax.psum(1, "i")] + lax.axis_index("j"), X[:1]),
    ],
)
def test_collectives_have_one_member(function, expected):
    np.testing.assert_array_equal(on_shards(function)(X), expected)
    np.testing.assert_array_equal(ft.vmap(on_shards(function))(X[None])[0], expected)


@pytest.mark.parametrize("wrap", [lambda f: f, ft.jit])
def test_a_backward_rule_may_use_a_collective(wrap):
    same = ft.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, t: (3 * lax.psum(t, "i"),))
    loss = on_shards(lambda x: lax.psum((same(x) ** 2).sum(), "i"), P())
    np.testing.assert_array_equal(ft.grad(wrap(loss))(X), 6 * X)


def test_only_the_chosen_axes_are_manual():
    @ft.shard_map(out_specs=P("i"), axis_names={"i"})
    def inner(x):
        assert ft.sharding.get_abstract_mesh().axis_types == (AxisType.Manual, AxisType.Explicit)
        with pytest.raises(NameError, match="unbound axis name"):
            lax.psum(x, "j")
        return x

    with ft.set_mesh(ft.make_mesh((1, 1), ("i", "j"))):
        assert inner(X).sharding.spec == P("i")


def test_pmap_drops_and_adds_the_mapped_axis():
    def step(x, w, how, *, shift):
        return getattr(jnp, how)(lax.pmean(x * w, "i")) + shift, w

    mapped = ft.pmap(
        step, "i", in_axes=(1, None, None), out_axes=(0, None), static_broadcasted_argnums=2
    )
    total, w = mapped(X[:, None], 2.0, "sum", shift=ft.device_put_replicated(1.0, ft.devices()))
    assert total.tolist() == [31] and w.tolist() == 2
    np.testing.assert_array_equal(ft.grad(lambda x: ft.pmap(jnp.square)(x).sum())(X[:1]), 2 * X[:1])


@pytest.mark.parametrize(
    "several",
    [
        lambda: ft.pmap(jnp.sin)(X),
        lambda: ft.pmap(jnp.sin, in_axes=None, axis_size=2)(X),
        lambda: ft.shard_map(jnp.sin, mesh=AbstractMesh((2,), "i"), out_specs=P("i"))(X),
    ],
)
def test_more_devices_than_there_are(several):
    with pytest.raises(ValueError, match="needs 2 devices"):
        several()

"""Meshes, shardings and shards on one device."""

import pickle
import threading

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import P, lax
from functrace.experimental import layout, mesh_utils, multihost_utils
from functrace.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, SingleDeviceSharding

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def mesh():
    return Mesh(mesh_utils.create_device_mesh((1, 1)), ("a", "b"))


def test_descriptions_match_jax():
    jax = pytest.importorskip("jax")

    def facts(library):
        spec, sharding = library.P, library.sharding
        grid = sharding.AbstractMesh((2, 3), ("a", "b"))
        split = library.NamedSharding(grid, spec(None, ("b", "a")))
        real = library.make_mesh((1, 1), ("a", "b"))
        return [
            str(spec(("a",), (), ["b", "c"]) + spec(None)),
            spec("a") == spec("a", None),
            len(library.tree.leaves({"w": spec("a", None)})),
            split.shard_shape((5, 12, 7)),
            (split.is_fully_replicated, split.num_devices),
            (dict(real.shape), real.explicit_axes, real.size, real.device_ids.tolist()),
            (sharding.get_abstract_mesh().empty, str(library.typeof(X).sharding.spec)),
        ]

    assert facts(ft) == facts(jax)


def test_an_array_remembers_its_sharding_and_has_one_shard(mesh):
    sharding, plain = NamedSharding(mesh, P("a")), jnp.asarray(X)
    x = ft.device_put(plain, sharding)
    assert x.sharding == sharding and plain.sharding == SingleDeviceSharding(x.device)
    assert sharding.is_equivalent_to(plain.sharding, 2)
    assert pickle.loads(pickle.dumps(sharding)) == sharding
    (shard,) = x.addressable_shards
    assert shard.device is x.device and shard.data.sharding == plain.sharding
    np.testing.assert_array_equal(shard.data, X[shard.index])
    assert ft.device_put(x, x.device).sharding == plain.sharding
    assert ft.device_put(X, layout.Format(None, sharding)).format.sharding == sharding


@pytest.mark.parametrize(
    "make",
    [
        lambda s: ft.make_array_from_callback(X.shape, s, X.__getitem__),
        lambda s: ft.make_array_from_single_device_arrays(X.shape, s, [jnp.asarray(X)]),
        lambda s: ft.make_array_from_process_local_data(s, {"x": X}, {"x": X.shape})["x"],
        lambda s: multihost_utils.host_local_array_to_global_array(X, s.mesh, s.spec),
        lambda s: jnp.array(X, device=s),
        lambda s: jnp.einsum("ij->ij", X, out_sharding=s),
        lambda s: jnp.zeros(X.shape).at[:].set(X, out_sharding=s),
        lambda s: ft.reshard([X], s)[0],
        lambda s: ft.jit(lambda x: x, out_shardings=s)(X),
        lambda s: ft.jit(lambda n, x: x, static_argnums=0, in_shardings=(s,))("text", X),
        lambda s: ft.jit(lambda x: {"y": lax.with_sharding_constraint(x + 0, s)})(X)["y"],
    ],
)
def test_ways_to_make_a_sharded_array(make, mesh):
    x = make(sharding := NamedSharding(mesh, P(None, "b")))
    assert x.sharding == sharding
    np.testing.assert_array_equal(x, X)


def test_a_constraint_changes_no_derivative(mesh):
    loss = lambda x: (lax.with_sharding_constraint(x * x, P("a")) * x).sum()
    with ft.set_mesh(mesh):
        np.testing.assert_array_equal(ft.vmap(ft.grad(loss), spmd_axis_name="b")(X), 3 * X * X)


def test_the_current_mesh_belongs_to_a_thread_and_to_a_trace(mesh):
    count = ft.jit(lambda: len(ft.sharding.get_abstract_mesh().axis_names))
    seen = []
    with ft.set_mesh(mesh):
        thread = threading.Thread(target=lambda: seen.append(ft.sharding.get_mesh().empty))
        thread.start()
        thread.join()
        assert seen == [True] and count() == 2
        assert ft.ShapeDtypeStruct((2,), "f", sharding=P("a")).sharding.mesh == mesh
    assert count() == 0
    with ft.debug_nans(False):  # the end of this block must not undo a lasting set_mesh
        lasting = ft.set_mesh(mesh)
    with lasting:
        assert ft.sharding.get_mesh() == mesh
    with mesh:
        assert ft.device_put(X, P("b")).sharding.spec == P("b")


def test_axis_types_change_within_a_function():
    def double(x):
        assert ft.sharding.get_abstract_mesh().axis_types == (AxisType.Auto, AxisType.Explicit)
        return 2 * x

    with ft.set_mesh(ft.make_mesh((1, 1), ("a", "b"))):
        y = ft.sharding.auto_axes(double, axes="a")(X, out_sharding=P("a"))
    assert y.sharding.spec == P("a") and (y == 2 * X).all()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda m: ft.make_mesh((2, 2), ("a", "b")), "needs 4 devices"),
        (lambda m: Mesh(ft.devices() * 2, "a"), "different devices"),
        (lambda m: Mesh(ft.devices(), ("a", "b")), "axis names"),
        (lambda m: NamedSharding(m, P("c")), "'c'.* not found"),
        (lambda m: NamedSharding(m, P("a", "a")), "duplicate"),
        (lambda m: ft.device_put(X, P("a")), "requires a non-empty mesh"),
        (lambda m: ft.device_put(1.0, NamedSharding(m, P("a"))), "rank at least 1"),
        (lambda m: ft.reshard(X, NamedSharding(AbstractMesh((4,), "a"), P("a"))), "not divide"),
        (lambda m: ft.make_array_from_callback((4, 3), NamedSharding(m, P()), X.__getitem__), "4"),
    ],
)
def test_refusals_name_the_line(fault, message, mesh):
    with pytest.raises(ValueError, match=f"(?s){message}.*test_shardings.py"):
        fault(mesh)


def test_exchanges_of_one_process():
    assert multihost_utils.process_allgather({"x": X})["x"].shape == (1, 2, 3)
    np.testing.assert_array_equal(multihost_utils.process_allgather(X, tiled=True), X)
    assert multihost_utils.broadcast_one_to_all(np.int64(2**40)) == 2**40


def test_a_sharding_is_shown(capsys):
    ft.debug.visualize_array_sharding(x := jnp.asarray(X))
    assert capsys.readouterr().out == f"{x.device} holds [0:2, 0:3]\n"

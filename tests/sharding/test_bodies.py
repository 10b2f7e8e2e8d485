"""What Python code sees inside shard_map, pmap and a partitioned jit."""

import functools

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import NamedSharding, P, lax
from functrace.errors import TracedValueError
from functrace.scipy.sparse.linalg import cg
from tests.distributed import meshes

pytestmark = pytest.mark.usefixtures("devices")
X = meshes.normal(0, 8, 4)


def by_rows(function):
    return ft.shard_map(function, mesh=meshes.line(), in_specs=P("i"), out_specs=P("i"))


ZEROS = [
    jnp.zeros_like,
    lambda x: lax.full_like(x, 0),
    lambda x: x**0 - 1,
    lambda x: x.at[:].set(0),
    ft.grad(lambda x: 1.0),
    lambda x: lax.optimization_barrier((jnp.zeros(x.shape), x))[0],
]


@pytest.mark.parametrize("like", ZEROS)
def test_an_array_made_like_a_shard_has_its_own_gradient(like):
    slope = lambda x: ft.grad(lambda z: jnp.sin(z + x).sum())(like(x))
    np.testing.assert_allclose(by_rows(slope)(X), np.cos(X), 1e-5)
    np.testing.assert_allclose(by_rows(ft.vmap(slope))(X), np.cos(X), 1e-5)
    np.testing.assert_allclose(ft.grad(lambda x: by_rows(slope)(x).sum())(X), -np.sin(X), 1e-5)


def test_an_array_made_like_a_tangent_is_a_constant():
    f = ft.custom_jvp(lambda x: 2 * x)
    f.defjvp(lambda xs, ts: (f(*xs), ts[0] * jnp.full_like(ts[0], 2)))
    np.testing.assert_array_equal(by_rows(ft.grad(lambda x: f(x).sum()))(X), np.full_like(X, 2))


def test_a_solver_with_a_shared_operator_has_a_shared_solution():
    def solve(rows, b):
        return cg(lambda u: lax.psum(rows.T @ (rows @ u), "i") + u, b, maxiter=8)[0]

    mapped = ft.shard_map(solve, mesh=meshes.line(), in_specs=(P("i"), P()), out_specs=P())
    dense = lambda rows, b: jnp.linalg.solve(rows.T @ rows + jnp.eye(4), b)
    found, expected = (
        ft.grad(lambda *args, f=f: (f(*args) ** 2).sum(), (0, 1))(X, X[0]) for f in (mapped, dense)
    )
    for x, y in zip(found, expected):
        np.testing.assert_allclose(x, y, 1e-3, 1e-5)


def test_a_root_is_found_on_each_device():
    def sqrt(x):
        newton = lambda f, y: lax.fori_loop(0, 12, lambda _, y: y - f(y) / (2 * y), y)
        divide = lambda g, y: y / g(jnp.ones_like(y))
        return lax.custom_root(lambda y: y * y - x, jnp.ones_like(x), newton, divide)

    x = abs(X) + 1
    np.testing.assert_allclose(by_rows(sqrt)(x), x**0.5, 1e-5)
    np.testing.assert_allclose(ft.grad(lambda x: by_rows(sqrt)(x).sum())(x), 0.5 / x**0.5, 1e-5)


def test_python_reads_the_values_that_devices_share():
    def halved(x):
        while lax.pmax(abs(x).max(), "i") > 0.3:
            x = x / 2
        return x

    scale = 2 ** -np.ceil(np.log2(abs(X).max() / 0.3))
    np.testing.assert_allclose(by_rows(halved)(X), X * scale)
    np.testing.assert_allclose(ft.grad(lambda x: by_rows(halved)(x).sum())(X), scale)
    with pytest.raises(TracedValueError, match="traces without values"):
        ft.jit(by_rows(halved))(X)
    with pytest.raises(TracedValueError, match="may differ between the devices"):
        by_rows(lambda x: x if x.sum() > 0 else -x)(X)
    with pytest.raises(TracedValueError, match="drop the gradient"):
        ft.grad(lambda x: by_rows(lambda x: x * float(lax.psum(x.sum(), "i")))(x).sum())(X)


def test_in_axes_of_pmap_may_leave_out_static_arguments():
    f = ft.pmap(lambda x, y, n: x * y + n, in_axes=(0, None), static_broadcasted_argnums=2)
    np.testing.assert_allclose(f(X[:4], X[0], 3), X[:4] * X[0] + 3, 1e-6)


def test_shardings_are_inspected_while_tracing(capsys):
    seen = []

    def f(x):
        y = jnp.sin(x).T
        ft.debug.inspect_array_sharding(y, callback=lambda s: seen.append(s.shard_shape((4, 8))))
        ft.debug.visualize_array_sharding(y)
        return y.sum()

    rows = ft.device_put(X, NamedSharding(meshes.line(), P("i")))
    for function, x in (ft.jit(f), rows), (f, rows), (ft.jit(f), X):
        np.testing.assert_allclose(function(x), np.sin(X).sum(), 1e-5)
    assert seen == [(4, 2), (4, 2), (4, 8)]
    assert capsys.readouterr().out.count("holds [0:4, 6:8]") == 2


def test_explicit_axes_reach_loops_branches_and_vmap():
    seen = []

    def centred(x):
        seen.append(str(ft.typeof(x)))
        return ft.shard_map(lambda x: x - x.mean(0), out_specs=P("i"))(x)

    def f(x, stack):
        carry, rows = lax.scan(lambda c, row: (centred(c), centred(row)), x, stack)
        branch = lax.cond(x[0, 0] < 9, centred, jnp.sin, x)
        return carry, rows[0], branch, ft.vmap(centred, 1, 1)(x)

    with ft.set_mesh(ft.make_mesh((4,), ("i",))):
        found = ft.jit(f)(ft.device_put(X, P("i")), ft.device_put(np.stack([X, X]), P(None, "i")))
    assert seen == ["float32[8@i,4]"] * 3 + ["float32[8@i]"]
    pairs = X.reshape(4, 2, 4)
    for y in found:
        np.testing.assert_allclose(y, (pairs - pairs.mean(1, keepdims=True)).reshape(8, 4), 0, 1e-6)


def test_python_can_branch_on_a_shared_value_inside_grad():
    def loss(w, x):
        mean = lax.pmean((w * x).mean(), "i")
        return 2 * mean if mean > X.mean() / 2 else -mean

    mapped = lambda f: ft.shard_map(f, mesh=meshes.line(), in_specs=(P(), P("i")), out_specs=P())
    for w in 1.0, -1.0:
        factor = 2 if w * X.mean() > X.mean() / 2 else -1
        np.testing.assert_allclose(mapped(ft.grad(loss))(w, X), factor * X.mean(), 1e-5)
    with pytest.raises(TracedValueError, match="may differ between the devices"):
        mapped(ft.grad(lambda w, x: w if w * x.sum() > 0 else -w))(1.0, X)
    with pytest.raises(TracedValueError, match="drop the gradient"):
        mapped(ft.grad(lambda w, x: w * float(lax.psum(w * x.sum(), "i"))))(1.0, X)


def square(devices):
    return ft.sharding.Mesh(np.reshape(devices, (2, 2)), ("a", "b"))


def test_ppermute_numbers_devices_in_the_order_of_the_mesh(devices):
    specs = {"mesh": square(devices), "in_specs": P(("a", "b")), "out_specs": P(("a", "b"))}
    for names in ("a", "b"), ("b", "a"):
        send = functools.partial(lax.ppermute, axis_name=names, perm=[(0, 1), (1, 3)])
        assert ft.shard_map(send, **specs)(np.arange(5, 9)).tolist() == [0, 5, 0, 6]


def test_types_show_the_axes_along_which_a_value_varies(devices):
    seen = []
    note = lambda x, *_: (seen.append("".join(sorted(ft.typeof(x).mat.varying))), x)[1]
    jitted = ft.jit(note)

    def body(x, w):
        for value in x, x * w, lax.psum(x * w, "b"), jnp.ones(2), lax.axis_index("b"):
            note(value)
        jitted(x), jitted(w), ft.vmap(note)(w), note(ft.grad(lambda w: (note(w) * x).sum())(w))
        assert x.aval.vma == {"a"}
        return lax.fori_loop(0, 2, lambda _, y: note(y), x)

    ft.shard_map(body, mesh=square(devices), in_specs=(P("a"), P("b")), out_specs=P("a"))(X, X)
    assert seen == ["a", "ab", "a", "", "b", "a", "b", "b", "b", "b", "a"]


@pytest.mark.parametrize("members", [2, 3])
def test_ragged_slices_and_broadcasts(members):
    rng = np.random.default_rng(members)
    sizes = rng.integers(0, 3, (members, members, 2))  # by sender, receiver and slice
    starts = np.cumsum(sizes.reshape(members, -1), 1).reshape(sizes.shape) - sizes
    arriving = sizes.swapaxes(0, 1)
    places = np.cumsum(arriving.reshape(members, -1), 1).reshape(sizes.shape) - arriving + 1
    x, empty = meshes.normal(1, members, 12, 2), np.full((members, 14, 2), 7, "f")
    expected = empty.copy()
    for (sender, to, k), n in np.ndenumerate(sizes):
        expected[to, places[to, sender, k] :][:n] = x[sender, starts[sender, to, k] :][:n]
    vectors = (y.reshape(members, -1) for y in (starts, sizes, places.swapaxes(0, 1), arriving))
    exchange = functools.partial(lax.ragged_all_to_all, axis_name="i")
    np.testing.assert_array_equal(ft.vmap(exchange, axis_name="i")(x, empty, *vectors), expected)
    shared = ft.vmap(lambda x: lax.pbroadcast(x, "i", 1), axis_name="i")(x)
    np.testing.assert_array_equal(shared, [x[1]] * members)


@pytest.mark.parametrize("shape", [(4, 1), (1, 4)])
def test_nothing_differs_along_an_axis_of_one_device(devices, shape):
    def body(x):
        total = lax.psum(lax.psum(x.sum(), "a"), "b")
        assert not ft.typeof(total).vma
        return total if total > -100 else 0.0

    mesh = ft.sharding.Mesh(np.reshape(devices, shape), ("a", "b"))
    found = ft.shard_map(body, mesh=mesh, in_specs=P("a", "b"), out_specs=P())(X)
    np.testing.assert_allclose(found, X.sum(), 1e-5)

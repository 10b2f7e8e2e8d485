"""Sharded arrays, shard_map and pmap on four CPU devices, against NumPy and against one device."""

import pickle
import threading

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import P, lax
from functrace.experimental import checkify
from functrace.sharding import Mesh, NamedSharding
from tests.distributed import cases, meshes
from tests.distributed.meshes import normal

pytestmark = pytest.mark.usefixtures("devices")
X = normal(0, 8, 4)


def grid():
    return Mesh(np.reshape(ft.devices(), (2, 2)), ("a", "b"))


def on(*spec):
    return NamedSharding(grid(), P(*spec))


def by_rows(function, in_specs=P("i"), out_specs=P("i"), **options):  # noqa: B008
    mesh = meshes.line()
    return ft.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)


def assert_close(found, expected):
    cases.assert_same(ft, found, expected)


def test_the_count_comes_from_the_setting_or_from_xla_flags(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--other=1 --xla_force_host_platform_device_count=3")
    assert [device.id for device in ft.devices()] == [0, 1, 2, 3]
    with ft.config.override("num_cpu_devices", -1):
        assert ft.device_count() == 3


def test_an_array_on_the_first_device_follows_the_others(devices):
    x = ft.device_put(X, devices[2])
    assert (x + jnp.ones(4)).device is ft.jit(jnp.add)(jnp.ones(4), x).device is devices[2]
    with ft.default_device(devices[1]):
        assert jnp.ones(3).device is devices[1]
    assert pickle.loads(pickle.dumps(devices[3])) is devices[3]


def test_shards_hold_their_own_parts(devices):
    x = ft.device_put(X, on("b"))
    found = [(s.device, s.index[0].start, s.replica_id) for s in x.addressable_shards]
    assert found == list(zip(devices, [0, 4, 0, 4], [0, 0, 1, 1]))
    for shard in x.addressable_shards:
        assert shard.data.device is shard.device
        np.testing.assert_array_equal(shard.data, X[shard.index])
    parts = [shard.data for shard in x.addressable_shards][::-1]
    for same in [
        ft.make_array_from_single_device_arrays(X.shape, on("b"), parts),
        ft.make_array_from_callback(X.shape, on("a", "b"), X.__getitem__),
        ft.device_put(x, on(None, ("b", "a"))),
        ft.device_put(x, devices[3]),
        pickle.loads(pickle.dumps(x)),
    ]:
        np.testing.assert_array_equal(same, X)


@pytest.mark.parametrize(
    ("function", "spec"),
    [
        (lambda xp, x: xp.tanh(x) + xp.arange(4, dtype=x.dtype), P("a", "b")),
        (lambda xp, x: x.T, P("b", "a")),
        (lambda xp, x: x.sum(0), P("b")),
        (lambda xp, x: xp.zeros_like(x), P("a", "b")),
        (lambda xp, x: xp.sort(x @ x.T, 0)[1:4], None),
    ],
)
def test_eager_operations(function, spec):
    y = function(jnp, ft.device_put(X, on("a", "b")))
    assert_close(y, function(np, X))
    assert spec in (None, y.sharding.spec)


@pytest.mark.parametrize("compiled", [True, False])
def test_collectives_match_vmap(compiled):
    with ft.config.override("num_cpu_devices", 3):
        meshes.agrees_with_vmap(cases.PLAIN, -1, compiled)


def test_collectives_in_control_flow_and_custom_rules(pytestconfig):
    thorough = pytestconfig.getoption("thorough")
    chosen = (
        cases.CASES[len(cases.PLAIN) :] if thorough else [cases.in_a_scan, cases.in_custom_rules]
    )
    with ft.config.override("num_cpu_devices", 2):
        meshes.agrees_with_vmap(chosen)


def test_large_collectives_over_some_axes_in_any_order():
    """These are shared among threads, and read in place along an inner axis."""

    def function(x):
        return [
            lax.psum(x, "a"),
            lax.all_gather(x, ("b", "a"), axis=1),
            lax.psum_scatter(x, "b", scatter_dimension=1, tiled=True),
            lax.all_to_all(x, ("b", "a"), 1, 0, tiled=True),
            lax.psum(jnp.float32(3), "b") * lax.axis_index(("b", "a")),
        ]

    x = normal(1, 2, 2, 9, 4, 1031)
    body = lambda x: [y[None, None] for y in function(x[0, 0])]
    with ft.config.override("num_threads", 8):
        found = ft.shard_map(body, mesh=grid(), in_specs=P("a", "b"), out_specs=P("a", "b"))(x)
    assert_close(found, ft.vmap(ft.vmap(function, axis_name="b"), axis_name="a")(x))


def test_training_and_pmap():
    meshes.training_on_a_mesh()
    meshes.pmap_over_all_devices()


def test_devices_run_at_the_same_time():
    meeting = threading.Barrier(4, timeout=30)
    ft.pmap(lambda x: ft.debug.callback(lambda _: meeting.wait(), x))(np.arange(4))
    assert not meeting.broken


def _loss(w, v, x, total=lambda y, name: y):
    hidden = total(ft.checkpoint(lambda w: jnp.tanh(x @ w))(w) @ v, "b")
    return total((hidden**2).sum(), "a") + total((v**2).sum(), "b")


def test_gradients_inside_and_outside_shard_map_to_second_order():
    def descent(total, w, v, x):
        def step(params, _):
            loss, grads = ft.value_and_grad(_loss, (0, 1))(*params, x, total)
            return ft.tree.map(lambda p, g: p - 0.01 * g, params, grads), loss

        return lax.scan(step, (w, v), length=2)[1].sum()

    specs = {"mesh": grid(), "in_specs": (P(None, "b"), P("b"), P("a")), "out_specs": P()}
    mapped = ft.shard_map(lambda *args: descent(lax.psum, *args), **specs)
    arguments = normal(1, 4, 6), normal(2, 6, 3), X
    expected = ft.value_and_grad(descent, (1, 2, 3))(lambda y, name: y, *arguments)
    assert_close(ft.jit(ft.value_and_grad(mapped, (0, 1, 2)))(*arguments), expected)


@pytest.mark.parametrize("check_vma", [True, False])
def test_the_gradient_of_a_shared_value_is_summed_only_if_checked(check_vma):
    def slopes(w, x):
        own = lax.pcast(w, "i", to="varying")
        return [ft.grad(lambda w: (x @ w).sum())(point)[None] for point in (w, own)]

    shared, own = by_rows(slopes, (P(), P("i")), check_vma=check_vma)(np.ones(4, "f"), X)
    each = X.reshape(4, 2, 4).sum(1)
    assert_close([shared, own], [0 * each + X.sum(0) if check_vma else each, each])


def test_backward_rules_with_collectives_get_whole_cotangents():
    spread = lambda x: lax.pcast(x, "i", to="varying")
    enter, leave = ft.custom_vjp(spread), ft.custom_vjp(lambda x: lax.psum(x, "i"))
    enter.defvjp(lambda x: (enter(x), None), lambda _, t: (lax.psum(t, "i"),))
    leave.defvjp(lambda x: (leave(x), None), lambda _, t: (spread(t),))
    loss = lambda w, x: jnp.sin(leave((x * enter(w)).sum()))
    expected = ft.grad(lambda w, x: jnp.sin((x * w).sum()), (0, 1))(X[0], X)
    assert_close(ft.grad(by_rows(loss, (P(), P("i")), P()), (0, 1))(X[0], X), expected)


def test_vmap_and_forward_mode_of_shard_map():
    mapped = by_rows(lambda x: x * lax.psum(x.sum(), "i"))
    plain, batch = lambda x: x * x.sum(), normal(1, 3, 8)
    both = lambda f: ft.jvp(ft.vmap(f), (batch,), (batch + 1,))
    assert_close(ft.jit(lambda: both(mapped))(), both(plain))


@pytest.mark.parametrize("check_vma", [True, False])
def test_vmap_splits_its_axis_only_where_no_collective_names_it(check_vma):
    """The transpose sums over "a", along which the function's operands are repeated."""
    body = lambda x: lax.psum(jnp.sin(x).sum(), "b")
    total = ft.shard_map(body, mesh=grid(), in_specs=P("b"), out_specs=P(), check_vma=check_vma)
    totals = ft.vmap(total, spmd_axis_name="a")
    assert totals(X).sharding.spec == P("a")
    assert_close(ft.vmap(ft.grad(total), spmd_axis_name="a")(X), np.cos(X))
    assert_close(ft.grad(lambda x: totals(x).sum())(X), np.cos(X))


def test_a_value_that_every_branch_passes_on_stays_shared():
    body = lambda w, x: lax.cond(x[0, 0] > 0, lambda: (w, x), lambda: (w, -x))
    with ft.set_mesh(meshes.line()):
        w, x = ft.smap(body, in_axes=(None, 0), out_axes=(None, 0), axis_name="i")(X[0], X[:4])
    assert_close([w, x], [X[0], X[:4] * np.sign(X[:4, :1])])


def test_one_program_may_cut_the_same_devices_in_two_ways():
    numbered = by_rows(lambda x: x + lax.axis_index("i"))
    y = ft.jit(lambda x: numbered(x) * x)(ft.device_put(X, on("b", "a")))
    assert_close(y, (X + np.arange(8, dtype="f")[:, None] // 2) * X)


def test_jit_options_and_stages():
    options = {"in_shardings": (on("b"), on("a")), "out_shardings": on(None, "b")}
    function = ft.jit(lambda w, x: x * w, **options)
    compiled = function.lower(*map(ft.ShapeDtypeStruct.like, (X[0], X))).compile()
    assert compiled.output_shardings == on(None, "b") and compiled.input_shardings[0][1] == on("a")
    assert_close(compiled(X[0], X), X * X[0])
    x = ft.device_put(X, on("a"))
    assert_close(ft.jit(jnp.negative, donate_argnums=0)(x), -X)
    assert x.is_deleted()


def test_types_show_explicit_axes():
    @ft.jit
    def function(x, w):
        y = jnp.tanh(x @ w)
        assert str(ft.typeof(y)) == "float32[8@a,6@b]"
        assert ft.typeof(y.sum(0)).sharding.spec == P("b")
        return ft.shard_map(lambda part: jnp.full(1, part.size), out_specs=P(("a", "b")))(y)

    with ft.set_mesh(ft.make_mesh((2, 2), ("a", "b"))):
        x, w = ft.reshard((X, normal(1, 4, 6)), (P("a"), P(None, "b")))
        assert function(x, w).tolist() == [12] * 4
        assert ft.grad(lambda w: (x @ w).sum())(w).sharding.spec == P(None, "b")


def test_checks_name_what_failed_on_any_device():
    x = ft.device_put(np.float32([1, 2, -3, 4]), NamedSharding(meshes.line(), P("i")))
    body = lambda x: checkify.check(x[0] > 0, "got {}", x[0])
    assert "got -3" in checkify.checkify(by_rows(body))(x)[0].get()
    assert checkify.checkify(by_rows(body))(abs(x))[0].get() is None
    with ft.debug_nans(), pytest.raises(FloatingPointError, match=r"(?s)log made.*\[2\]"):
        ft.jit(lambda x: jnp.log(x).sum())(x)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: ft.device_put(X[:3], on("a")), "not divide"),
        (lambda: by_rows(jnp.sin)(X[:6]), "not divide"),
        (lambda: by_rows(jnp.sin, P("c"))(X), "'c'.* not found"),
        (lambda: by_rows(jnp.sin, out_specs=P())(X), "requires replication"),
        (lambda: ft.pmap(jnp.sin)(X), "needs 8 devices"),
        (lambda: ft.device_put(X, on("a")) + ft.device_put(X, ft.devices()[1]), "incompatible"),
        (lambda: ft.device_put(X, on("a")) + ft.pmap(jnp.sin)(X[:2])[0], "incompatible"),
    ],
)
def test_errors_name_the_line(fault, message):
    with pytest.raises(ValueError, match=f"(?s){message}.*test_several_devices.py"):
        fault()


@pytest.mark.parametrize("compiled", [True, False])
def test_no_device_waits_for_ever(compiled):
    def failing(x):
        x = ft.pure_callback(lambda x: np.int32(6 // int(x)), x, x)
        return lax.psum(x, "i")

    lonely = lambda x: lax.cond(x > 0, lambda: lax.psum(x, "i"), lambda: x)
    crossed = lambda x: lax.cond(x > 0, lambda: lax.psum(x, "i"), lambda: lax.pmax(x, "i"))
    with ft.disable_jit(not compiled):
        with pytest.raises(ZeroDivisionError):
            ft.pmap(failing, "i")(np.array([1, 2, 0, 3]))
        for function in lonely, crossed:
            with pytest.raises(ft.errors.DeviceError, match="same collective"):
                ft.pmap(function, "i")(np.array([1, 2, 0, 3]))
        assert ft.pmap(failing, "i")(np.array([1, 2, 6, 3])).tolist() == [12] * 4

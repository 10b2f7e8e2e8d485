"""Checks of a mesh over all devices. They pass in one process, and in each of a job's."""

import os

import numpy as np

import functrace as ft
import functrace.numpy as jnp
from functrace import P, lax
from functrace.experimental import multihost_utils
from functrace.sharding import Mesh, NamedSharding
from tests.distributed import cases


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def line(order=1):
    return Mesh(ft.devices()[::order], "i")


def whole(tree):
    spans = lambda x: not x.is_fully_addressable
    gather = lambda x: multihost_utils.process_allgather(x, True) if spans(x) else np.asarray(x)
    return ft.tree.map(gather, tree)


def agrees_with_vmap(chosen, order=1, compiled=True):
    """Each device finds its slice of what vmap finds for all. The cases need 2 or 3 members."""
    mesh = line(order)
    x, w = cases.arguments(mesh.size)
    functions = [cases.with_gradients(ft, case, "i") for case in chosen]
    every = lambda x, w: [function(x, w) for function in functions]
    body = lambda x, w: ft.tree.map(lambda y: y[None], every(x[0], w))
    mapped = ft.shard_map(
        body, mesh=mesh, in_specs=(P("i"), P()), out_specs=P("i"), check_vma=False
    )
    with ft.disable_jit(not compiled):
        found = whole(mapped(x, w))
    cases.assert_same(ft, found, ft.vmap(every, (0, None), axis_name="i")(x, w))


def collectives_on_a_mesh():
    agrees_with_vmap(cases.PLAIN, order=-1)


def control_flow_on_a_mesh():
    agrees_with_vmap([cases.in_a_scan, cases.in_a_branch, cases.used_by_one_member])


def missed_collectives():
    """A branch or a loop takes one device past a collective. All raise, and can go on."""
    mapped = lambda f: ft.jit(
        ft.shard_map(f, mesh=line(), in_specs=P("i"), out_specs=P("i"), check_vma=False)
    )
    total, x = lambda x: lax.psum(x, "i"), np.arange(ft.device_count(), dtype=np.float32)
    in_a_branch = lambda x: lax.cond(x[0] > 0, total, lambda x: x, x)
    in_a_loop = lambda x: lax.while_loop(lambda x: x[0] < 1, lambda x: total(x) + 1, x)
    for function in in_a_branch, in_a_loop:
        with np.testing.assert_raises_regex(Exception, "disagree about a|to the same collective"):
            mapped(lambda x, f=function: lax.pmax(f(x), "i"))(x)
    assert (whole(mapped(in_a_branch)(x + 1)) == (x + 1).sum()).all()


def _step(params, x):
    loss = lambda params: jnp.mean((jnp.tanh(x @ params["up"]) @ params["down"] - x) ** 2)
    value, grads = ft.value_and_grad(loss)(params)
    return ft.tree.map(lambda p, g: p - 0.1 * g, params, grads), value


def training_on_a_mesh():
    """Rows and weights are both split, and each process brings only its own rows."""
    rows, rank, count = NamedSharding(line(), P("i")), ft.process_index(), ft.process_count()
    plain, batch = {"up": normal(0, 12, 24), "down": normal(1, 24, 12) / 5}, normal(2, 24, 12)
    params = ft.device_put(plain, rows)
    x = ft.make_array_from_process_local_data(rows, np.split(batch, count)[rank])
    step = ft.jit(_step, donate_argnums=0)
    for _ in range(8):  # enough for a GPU's graphs to see their buffers move
        (params, loss), (plain, expected) = step(params, x), _step(plain, batch)
        np.testing.assert_allclose(float(loss), expected, 1e-4)
    assert params["up"].addressable_data(0).shape == (12 // ft.device_count(), 24)
    cases.assert_same(ft, whole(params), plain)
    np.testing.assert_allclose((x * 2).sum(0), 2 * batch.sum(0), 1e-4, 1e-5)
    np.testing.assert_array_equal(whole(ft.device_put(x, rows.update(spec=P(None, "i")))), batch)
    if count > 1:
        np.testing.assert_raises_regex(RuntimeError, "other processes", np.asarray, x)


def pmap_over_all_devices():
    local, ids = ft.local_device_count(), np.array([x.id for x in ft.local_devices()], np.int32)
    mapped = ft.pmap(lambda x: (lax.psum(x, "i"), x - lax.axis_index("i")), "i")
    total, zero = mapped(ids)
    assert (
        total.tolist() == [sum(range(ft.device_count()))] * local and zero.tolist() == [0] * local
    )
    assert mapped(total)[0].tolist() == (total * ft.device_count()).tolist()


def checkpoint_on_another_mesh():
    path, values = os.environ["CHECKPOINT"], normal(3, 12, 12)
    rows, columns = NamedSharding(line(), P("i")), NamedSharding(line(-1), P(None, "i"))
    for step in range(2):
        ft.save(path, {"w": ft.device_put(values + step, rows), "step": step}, "sharded")
    assert len(os.listdir(path)) == 1 + ft.process_count()
    like = {"w": ft.ShapeDtypeStruct((12, 12), "float32", sharding=columns), "step": 0}
    found = ft.load(path, like=like)
    assert found["w"].sharding == columns and found["step"] == 1
    np.testing.assert_array_equal(whole(found["w"]), values + 1)
    np.testing.assert_array_equal(ft.load(path)["w"], values + 1)
    if ft.process_index() == 0:
        ft.save(f"{path}.single", {"w": values})
    ft.save(f"{path}.single", found)
    np.testing.assert_array_equal(ft.load(f"{path}.single")["w"], values + 1)

"""What each process of a test's job runs: `python -m tests.distributed.member NAME...`."""

import functools
import os
import signal
import sys
import time
from unittest import mock

import numpy as np

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.core.axes import bindings
from functrace.core.resources import usable_cores
from functrace.distributed import _waiting, _windows, _world
from functrace.distributed._job import shared_store
from functrace.distributed._world import MpiWorld
from functrace.kernels.backends.cpu.threads import layout, pool
from tests.distributed import cases, meshes

AXIS = "processes"


def _agrees_with_vmap(function, run):
    """Each process finds its slice of what one process finds for all."""
    rank, (x, w) = ft.process_index(), cases.arguments(ft.process_count())
    whole = ft.vmap(function, (0, None), axis_name=AXIS)(x, w)
    cases.assert_same(ft, run(function)(x[rank], w), ft.tree.map(lambda y: y[rank], whole))


def eager(chosen=cases.CASES):
    for case in chosen:
        _agrees_with_vmap(cases.with_gradients(ft, case, AXIS), lambda f: f)


def compiled(chosen=cases.CASES):
    for case in chosen:
        _agrees_with_vmap(cases.with_gradients(ft, case, AXIS), ft.jit)


def each_kind():
    eager(cases.PLAIN)


def control_flow():
    compiled(
        [cases.in_a_scan, cases.used_by_one_member, cases.in_a_checkpoint, cases.in_a_while_loop]
    )


def higher_derivatives():
    def function(x, w):
        loss = lambda w: jnp.sin(lax.psum(x * w * w, AXIS)).sum() * (1 + lax.axis_index(AXIS))
        _, tangent = ft.linearize(lambda x: lax.pmax(x * x, AXIS), x)
        return ft.hessian(loss)(w), tangent(x), ft.grad(lambda x: (lax.pmin(x, AXIS) * x).sum())(x)

    _agrees_with_vmap(function, lambda f: f)


def special_values():
    rank, count = ft.process_index(), ft.process_count()
    values = np.float32([np.nan if rank == count - 1 else rank, -0.0 if rank else 0.0, -rank - 1])
    for run in ft.jit, lambda f: f:
        largest, least = run(lambda x: (lax.pmax(x, AXIS), lax.pmin(x, AXIS)))(values)
        np.testing.assert_array_equal([largest, least], [[np.nan, 0, -1], [np.nan, 0, -count]])
        keys = run(lambda key: lax.all_gather(key, AXIS))(ft.random.key(rank))
        assert ft.random.key_data(keys)[:, 1].tolist() == list(range(count))
        moved = run(lambda x: lax.ppermute(x, AXIS, [(0, count - 1)]))(rank + 5)
        assert moved == (5 if rank == count - 1 else 0)
    assert lax.psum(rank + 0.5, AXIS) == count**2 / 2
    assert lax.axis_index(AXIS) == rank and lax.axis_size(AXIS) == ft.device_count() == count
    for groups in [[k] for k in range(count)], [list(range(count))[::-1]]:
        (mine,) = (group for group in groups if rank in group)
        assert lax.all_gather(rank, AXIS, axis_index_groups=groups).tolist() == mine


def short_integers():
    count = ft.process_count()
    for dtype in "int8", "uint8", "int16", "uint16":
        x = np.full((count, 70), np.iinfo(dtype).max - 27, dtype)
        np.testing.assert_array_equal(lax.psum(x[0], AXIS), x.sum(0, dtype), strict=True)
        np.testing.assert_array_equal(lax.psum_scatter(x, AXIS), x.sum(0, dtype), strict=True)


def in_pieces():
    """As messages of gigabytes go."""
    with mock.patch.object(_world, "_MAX_MESSAGE", 60):
        each_kind()


def through_a_window():
    """Long sums take several rounds and a short last one, and add in the order of the ranks."""
    rank, count = ft.process_index(), ft.process_count()
    rng, add = np.random.default_rng(0), _windows.Window.add
    with mock.patch.object(_windows.Window, "add", autospec=True, side_effect=add) as spy:
        for dtype in "float32", "complex64", "int16":
            every = (3000 * rng.standard_normal((count, count, 200_003))).astype(dtype)
            total = functools.reduce(np.add, every)
            np.testing.assert_array_equal(lax.psum(every[rank], AXIS), total, strict=True)
            np.testing.assert_array_equal(lax.psum_scatter(every[rank], AXIS), total[rank])
    assert spy.call_count == 6


def lending():
    """While process 0 waits, the kernels of process 1 have its threads too."""
    words, x = pool.pool()._words, jnp.ones((600, 600))
    product = ft.jit(lambda x: x @ x)
    if ft.process_index() == 1 and usable_cores() >= ft.process_count():
        deadline = time.monotonic() + 30
        while words[layout.SHARERS] <= ft.config.num_threads:
            assert product(x)[0, 0] == 600 and time.monotonic() < deadline
    with mock.patch.object(_waiting, "is_crowded", lambda: False):
        lax.psum(1, AXIS)
    waiter = bindings.world._wait
    assert waiter._board[waiter._place] == 0


def small_problem():
    rng = np.random.default_rng(0)
    normal = lambda *shape: rng.standard_normal(shape, np.float32)
    return {"w": normal(5, 16), "b": normal(16), "v": normal(16)}, normal(8, 12, 5), normal(8, 12)


def descend(params, grads):
    return ft.tree.map(lambda p, g: p - 0.01 * g, params, grads)


def loss_of_batch(params, x, y):
    hidden = jnp.tanh(x @ params["w"] + params["b"])
    return jnp.mean((hidden @ params["v"] - y) ** 2)


def _train(combine, params, xs, ys):
    optimizer = ft.optim.adam(0.05)

    def step(carry, batch):
        loss, grads = combine(ft.value_and_grad(loss_of_batch)(carry[0], *batch))
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return (ft.optim.apply_updates(carry[0], updates), state), (loss, grads)

    (params, _), history = lax.scan(step, (params, optimizer.init(params)), (xs, ys))
    return params, history


def training():
    """A compiled loop over shards matches one over whole batches, with one message a step."""
    rank, count, (params, xs, ys) = ft.process_index(), ft.process_count(), small_problem()
    expected = _train(lambda tree: tree, params, xs, ys)
    sizes, exchange = [], MpiWorld.exchange
    counting = lambda *arguments: (sizes.append(arguments[3].size), exchange(*arguments))
    with mock.patch.object(MpiWorld, "exchange", counting):
        train = ft.jit(functools.partial(_train, lambda tree: lax.pmean(tree, AXIS)))
        found = train(params, xs[:, rank::count], ys[:, rank::count])
    cases.assert_same(ft, found, expected)
    assert sizes == [1 + 5 * 16 + 16 + 16] * 8
    for copies in ft.tree.leaves(lax.all_gather(found[0], AXIS)):
        assert (copies == copies[0]).all()


def order():
    """An unused collective is still sent, and an equal one is sent again."""
    rank, count = ft.process_index(), ft.process_count()

    @ft.jit
    def step(x):
        sums = [lax.psum(x * factor, AXIS) for factor in (1, 10, 10 if rank else 100)]
        return sums[2] if rank else sums[0] + sums[1]

    assert step(1) == (100 + 10 * (count - 1) if rank else 11 * count)


def disagreements():
    rank = ft.process_index()
    total = lambda x: lax.psum(x, AXIS)
    for function in total, ft.jit(total):
        with np.testing.assert_raises_regex(
            ValueError, r"(?s)Process 0 .*\[2, 3\].*Process 1 .*\[3, 2\]"
        ):
            function(jnp.ones((3, 2) if rank else (2, 3)))
    with np.testing.assert_raises_regex(
        ValueError, r"(?s)Process 0 calls pmax.*Process 1 calls psum"
    ):
        (lax.psum if rank else lax.pmax)(1.0, AXIS)
    with np.testing.assert_raises_regex(ValueError, r"(?s)psum of cotangents.*psum of values"):
        total(ft.grad(lambda x: [total(x), x][min(rank, 1)])(1.0))
    assert total(1) == ft.process_count()


def resources():
    assert ft.config.num_threads == max(usable_cores() // ft.process_count(), 1)


def on_the_gpu():
    (gpu,) = ft.local_devices()
    before = gpu.memory_stats()["pinned_uses"]
    x = jnp.full(40 << 20, ft.process_index() + 1.0)
    mean, twice = ft.jit(lambda x: lax.pmean((x, 2 * x), AXIS))(x)
    assert mean.device is gpu and (mean == 1.5).all() and (twice == 3).all()
    assert gpu.memory_stats()["pinned_uses"] == before + 4


def over_nccl():
    (gpu,) = ft.local_devices()
    x = jnp.full(40 << 20, ft.process_index() + 1.0)
    before = gpu.memory_stats()["pinned_uses"]
    mean, total = ft.jit(lambda x: lax.pmean(x, AXIS))(x), lax.psum(x, AXIS)
    assert gpu.memory_stats()["pinned_uses"] == before
    assert (mean == 1.5).all() and (total == 3).all()


def two_devices_each():
    ft.config.update("num_cpu_devices", 2)
    assert [device.process_index for device in ft.devices()] == [0, 0, 1, 1]


def _fail_by(fault):
    lax.psum(1, AXIS)
    if ft.process_index() == 1:
        fault()
    lax.psum(1, AXIS)


def one_raises():
    _fail_by(lambda: 1 / 0)


def one_leaves():
    _fail_by(sys.exit)


def one_freezes():
    _fail_by(lambda: os.kill(os.getpid(), signal.SIGSTOP))


def shared_keys():
    store, rank = shared_store(), ft.process_index()
    store.key_value_set(f"ranks/{rank}", str(rank))
    for _ in range(2):
        store.wait_at_barrier("set", 30_000)
    assert store.key_value_dir_get("ranks/") == [("ranks/0", "0"), ("ranks/1", "1")]
    assert store.blocking_key_value_get(f"ranks/{1 - rank}", 30_000) == str(1 - rank)
    np.testing.assert_raises_regex(RuntimeError, "EXISTS", store.key_value_set, "ranks/0", "x")
    store.wait_at_barrier("read", 30_000)
    store.key_value_delete("ranks")
    np.testing.assert_raises_regex(RuntimeError, "NOT_FOUND", store.key_value_try_get, "ranks/1")
    np.testing.assert_raises_regex(RuntimeError, "DEADLINE", store.wait_at_barrier, f"{rank}", 10)


def with_checkpoints():
    """Eight steps of training. A run that starts from nothing loses process 1 in the fifth."""
    rank, count, path = ft.process_index(), ft.process_count(), os.environ["CHECKPOINT"]
    params, xs, ys = small_problem()
    run, is_resumed = {"params": params, "step": jnp.int32(0)}, os.path.exists(path)
    run = ft.load(path, like=run) if is_resumed else run

    def step(run, x, y):
        grads = lax.pmean(ft.grad(loss_of_batch)(run["params"], x, y), AXIS)
        return {"params": descend(run["params"], grads), "step": run["step"] + 1}

    for index in range(int(run["step"]), len(xs)):
        lax.psum(0, AXIS)  # the checkpoint is on disk
        if index == 4 and rank == 1 and not is_resumed:
            os.write(1, f"killed at {time.time()}\n".encode())
            os.kill(os.getpid(), signal.SIGKILL)
        run = step(run, xs[index, rank::count], ys[index, rank::count])
        if rank == 0:
            ft.save(path, run)


if __name__ == "__main__":
    ft.config.update("check_programs", True)
    if "--as-hosts" in sys.argv:
        sys.argv.remove("--as-hosts")
        os.environ.update(NCCL_HOSTID=f"host{os.getpid()}", NCCL_IB_DISABLE="1")
    ft.distributed.initialize(heartbeat_timeout_seconds=2 if "one_freezes" in sys.argv else 300)
    for name in sys.argv[1:]:
        (globals().get(name) or getattr(meshes, name))()
    os.write(1, f"process {ft.process_index()} of {ft.process_count()} is done\n".encode())

"""Loops as persistent kernels: on the GPU, and in the interpreter, whose blocks run out of step."""

import contextlib
import random
from unittest import mock

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.kernels.backends.gpu import barriers, persistent
from functrace.kernels.backends.gpu.ir import Barrier
from functrace.kernels.backends.gpu.limits import Limits
from tests.support.arrays import normal
from tests.support.backends import needs_gpu, plan_of
from tests.support.gpu_interpreter import SIMULATED, simulating

CUDA_RUNTIME = "functrace.kernels.backends.cuda.runtime"


def shifted_rows(x, moves):
    def step(alpha, move):
        before = jnp.concatenate([jnp.full(1, -9.0), alpha[:-1]])
        return jnp.logaddexp(alpha, before) + move, alpha.max()

    return ft.vmap(lambda row: lax.scan(step, row, moves))(x)


def recurrent_gradient(w, xs):
    cell = lambda w: lambda h, x: (h := jnp.tanh(h @ w + x), (h * h).sum(1))
    return ft.value_and_grad(lambda w: lax.scan(cell(w), jnp.zeros(xs.shape[1:]), xs)[1].sum())(w)


def whole_stencil(u):
    step = lambda _, u: (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 1)) / 2 - u.mean()
    return lax.fori_loop(0, 9, step, u)


def until_small(x):
    cases = [lambda x: x * 0.5, lambda x: jnp.flip(x, 0) - x.mean(1, keepdims=True) / 4]
    step = lambda s: (s[0] + 1, lax.switch(s[0] % 2, cases, s[1]))
    return lax.while_loop(lambda s: jnp.abs(s[1]).max() > 0.1, step, (0, x))


def counting(table, places):
    step = lambda x, row: (ft.vmap(lambda x, at: x.at[at].add(x.max() / 8))(x, row), x[:, 0])
    return lax.scan(step, table, places)


def narrow_counts(places):
    """Atomics on parts of a word."""

    def step(tables, at):
        counts, seen, least = tables
        least = least.at[at].min((at - counts[at]).astype(jnp.float16))
        return (counts.at[at].add(1), seen.at[at].max(at % 3 == 0), least), counts.sum()

    start = jnp.zeros(17, jnp.uint8), jnp.zeros(19, bool), jnp.ones(17, jnp.float16)
    return lax.scan(step, start, places)


def nested_branches(x, w):
    def outer(i, x):
        goes_on = lambda s: (s[1] < i) & (jnp.abs(s[0]).sum() > 1)
        settle = lambda x: lax.while_loop(goes_on, lambda s: (jnp.tanh(s[0] @ w), s[1] + 1), (x, 0))
        shift = lambda x: lax.fori_loop(0, 3, lambda j, x: x.at[j].set(x[j + i % 4] * 1.1), x)
        return lax.switch(i % 3, [lambda x: settle(x)[0], shift, lambda x: x[::-1, ::-1] + 1], x)

    return lax.fori_loop(0, 5, outer, x)


def elimination(a):
    def step(k, a):
        rows = jnp.arange(len(a))
        pivot = jnp.where(rows >= k, jnp.abs(a[:, k]), -1).argmax()
        a = a.at[jnp.array([k, pivot])].set(a[jnp.array([pivot, k])])
        return a - jnp.where(rows > k, a[:, k] / a[k, k], 0)[:, None] * a[k]

    return lax.fori_loop(0, 6, step, a)


def scalar_feedback(x):
    """One thread stores a scalar that all read, and nothing else goes to global memory."""

    def step(centre):
        pull = jnp.tanh(x - centre).at[jnp.array([3, 70])].mul(0.5)
        return centre + lax.optimization_barrier(pull[::-1] * jnp.abs(pull)).mean() - 0.25

    return lax.while_loop(lambda centre: centre > 0, step, jnp.float32(9)) + 1


def many_types(x):
    """Each type of reduction takes shared memory, beside the temporaries."""

    def step(x, _):
        a = lax.optimization_barrier(jnp.sin(x))
        b = lax.optimization_barrier(jnp.cos(a[::-1]))
        c = lax.optimization_barrier(b[::-1] * 3)
        peaks = sum((c + 0.5).astype(type).max() for type in ("int8", "int16", "int32", "uint32"))
        return (a + b[::-1] + c) / (a.max() + (a > b).any() + peaks), None

    return lax.scan(step, x, None, 3)[0]


def between_sorts(u, v):
    """Two loops that may run at once, inside one that a library kernel keeps as launches."""
    step = lambda _, pair: [jnp.sort(whole_stencil(x), 1) for x in pair]
    return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, step(*s)), (0, [u, v]))


PROGRAMS = {
    shifted_rows: (normal(11, 70), normal(9, 70)),
    recurrent_gradient: (normal(36, 36) / 6, normal(5, 21, 36)),
    whole_stencil: (normal(33, 40),),
    until_small: (normal(10, 50),),
    counting: (normal(7, 40), (np.abs(normal(6, 7, 50)) * 9).astype(np.int32)),
    narrow_counts: (np.minimum(np.abs(normal(4, 200)) * 7, 16).astype(np.int32),),
    nested_branches: (normal(10, 41), normal(41, 41) / 7),
    elimination: (normal(40, 40),),
    scalar_feedback: (normal(700),),
}
ON_THE_GPU = {
    **PROGRAMS,
    many_types: (normal(2900),),
    between_sorts: (normal(33, 400), normal(65, 300)),
}


@contextlib.contextmanager
def insisting(grid_barrier):
    """Every loop is persistent. The cost of a barrier decides its form."""
    costs = {None: 0, Barrier.BLOCK: 0, Barrier.GRID: grid_barrier}
    with mock.patch.multiple(persistent, _MIN_SAVING=0, _MAX_SHARE=1e9, _BARRIERS=costs):
        yield


def check(function, device):
    with ft.config.override("device", "cpu"), ft.disable_jit():
        expected = function(*ON_THE_GPU[function])
    with ft.config.override("device", device):
        got = ft.jit(lambda *arrays: function(*arrays))(*ON_THE_GPU[function])
    for x, y in zip(ft.tree.leaves(got), ft.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, 1e-4, 1e-4)


@contextlib.contextmanager
def four_blocks():
    with simulating(), mock.patch.multiple(SIMULATED, limits=Limits(4), rng=random.Random(0)):
        yield


@pytest.mark.parametrize("grid_barrier", [-1e-3, 0])
@pytest.mark.parametrize("function", PROGRAMS)
def test_in_the_interpreter(function, grid_barrier):
    with four_blocks(), insisting(grid_barrier), ft.config.override("cache_dir", None):
        check(function, "simulated")
        assert SIMULATED.loops


@needs_gpu
@pytest.mark.parametrize("grid_barrier", [-1e-3, 0, 1e-3])
@pytest.mark.parametrize("function", ON_THE_GPU)
def test_on_the_gpu(function, grid_barrier):
    with insisting(grid_barrier):
        check(function, "cuda")


def test_a_missing_barrier_of_the_grid_would_show(monkeypatch):
    between = barriers._barrier_between
    monkeypatch.setattr(
        barriers, "_barrier_between", lambda *uses: between(*uses) and Barrier.BLOCK
    )
    monkeypatch.setattr(persistent.PersistentLoop, "least_seconds", property(lambda x: -x.blocks))
    with four_blocks(), insisting(0), pytest.raises(AssertionError, match="Not equal"):
        check(whole_stencil, "simulated")


def test_a_missing_barrier_of_a_block_would_show(monkeypatch):
    between = barriers._barrier_between
    only_far = lambda *uses: Barrier.GRID if between(*uses) == Barrier.GRID else None
    monkeypatch.setattr(barriers, "_barrier_between", only_far)
    monkeypatch.setattr(persistent.PersistentLoop, "in_shared_memory", lambda _: {})
    with four_blocks(), insisting(1e-3), pytest.raises(AssertionError, match="Not equal"):
        check(elimination, "simulated")


def test_temporaries_leave_shared_memory_for_every_type_of_reduction():
    pytest.importorskip("cuda.bindings.nvrtc")
    with insisting(1e-3):
        compiled = ft.jit(many_types).lower(*ON_THE_GPU[many_types]).compile(device="cuda")
    assert "KERNEL(loop" in compiled.as_text()


def test_a_loop_of_many_steps_does_not_spill(monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    from functrace.kernels.backends.cuda.codegen import nvrtc

    def step(_, x):
        for k in range(1, 17):
            x = jnp.roll(x, (k % 7, k % 9), (1, 2)) / (x * x).sum(1 + k % 2, keepdims=True)
        return x

    with insisting(1e-3), monkeypatch.context() as only_printed:
        only_printed.setattr(nvrtc, "compile_hand_written", lambda *_: None)
        run = ft.jit(lambda x: lax.fori_loop(0, 5, step, x))
        source = run.lower(normal(2001, 7, 9)).compile(device="cuda").as_text()
    log, _ = nvrtc._log_and_image(source, ["--fmad=false", "--ptxas-options=-v"])
    assert dict(nvrtc._SPILLS.findall(log.decode()))["loop"] == "0"


def test_instances_that_read_only_their_own_rows_never_wait_for_each_other():
    pytest.importorskip("cuda.bindings.nvrtc")
    plan = plan_of(shifted_rows, normal(200, 150), normal(300, 150), device="cuda")
    loops = []
    persistent.with_persistent_loops(plan, Limits(), False, lambda _, loop: loops.append(loop))
    assert [(x.instances, x.has_grid_barriers) for x in loops] == [(200, False)]


def test_a_loop_of_many_steps_is_one_kernel_only_if_they_run_often(monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    monkeypatch.setattr(persistent, "_MAX_STEPS", 0)

    def persists(count):
        repeated = lambda u: lax.fori_loop(0, count, lambda _, u: whole_stencil(u), u)
        loops, plan = [], plan_of(repeated, normal(40, 50), device="cuda")
        persistent.with_persistent_loops(plan, Limits(), False, lambda *pair: loops.append(pair))
        return bool(loops)

    assert persists(10_000) and not persists(10)


def test_a_loop_whose_kernel_is_rejected_runs_as_launches():
    pytest.importorskip("cuda.bindings.nvrtc")
    types = normal(200, 150), normal(300, 150)
    source = lambda: ft.jit(lambda *x: shifted_rows(*x)).lower(*types).compile("cuda").as_text()
    assert "KERNEL(loop" in source()
    with mock.patch(f"{CUDA_RUNTIME}.persistent.print_persistent", return_value="this is not C"):
        assert "KERNEL(kernel_" in source() and "not C" not in source()

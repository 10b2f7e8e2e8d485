"""What loops cost once compiled: in code, in memory traffic and in memory."""

import functools
import signal
import time
import tracemalloc

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from tests.support.processes import posix


@pytest.fixture(autouse=True)
def on_the_cpu():
    with ft.config.override("device", "cpu"):
        yield


def test_code_does_not_grow_with_the_trip_count():
    def lines(steps):
        step = lambda h, x: (jnp.tanh(h * x + h.sum()), h.max())
        loss = lambda xs: lax.scan(step, jnp.ones(64), xs)[1].sum()
        xs = ft.ShapeDtypeStruct((steps, 64), jnp.float32)
        return ft.jit(ft.grad(loss)).lower(xs).compile().as_text().count("\n")

    assert lines(2**20) < 1.5 * lines(2**10)


UPDATES = {
    "set": lambda i, x: x.at[i].set(jnp.sin(x[i - 1]) + x[i]),
    "swap": lambda i, x: x.at[i].set(x[i - 1]).at[i - 1].set(x[i]),
    "multiply and max": lambda i, x: x.at[i].multiply(x[i - 1]).at[i - 1].max(x[i]),
    "branch": lambda i, x: lax.cond(i % 2, lambda: x.at[i].set(x[i - 1]), lambda: x),
    "column": lambda i, x: x.reshape(2, -1).at[:, i // 2].set(x.reshape(2, -1)[:, i // 3]).ravel(),
}


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_a_loop_that_updates_one_element_a_step_moves_bytes_in_proportion(update):
    last = lambda x: lax.fori_loop(1, len(x), update, x)[-1]
    mapped = ft.grad(lambda xs: ft.vmap(last)(xs).sum())
    for function, shape in (last, ()), (ft.grad(last), ()), (mapped, (2,)):
        compiled = ft.jit(function).lower(np.ones((*shape, 100_000))).compile()
        assert compiled.cost_analysis()["bytes accessed"] < 1000 * 100_000
    x = np.random.default_rng(0).normal(size=(2, 8))
    unrolled = lambda x: functools.reduce(lambda x, i: update(i, x), range(1, 8), x)[-1]
    np.testing.assert_allclose(mapped(x), [ft.grad(unrolled)(row) for row in x], 1e-5, 1e-6)


def test_such_a_loop_takes_time_in_proportion():
    function, x = ft.jit(lambda x: lax.fori_loop(1, len(x), UPDATES["set"], x)), jnp.ones(300_000)
    function(x)
    start = time.thread_time()
    function(x)
    assert time.thread_time() - start < 0.5  # a copy at each step would take ten seconds


@ft.default_device("cpu")  # tracemalloc sees only the host
@ft.config.override("num_threads", 1)  # and would count the memory of threads that start here
def test_checkpoint_cuts_the_measured_memory_of_a_deep_scan():
    def block(h, w):
        for _ in range(4):
            h = jnp.tanh(jnp.sin(h @ w) @ w.T)
        return h, None

    def peak(body):
        loss = lambda ws, h: lax.scan(body, h, ws)[0].sum()
        arguments = jnp.ones((64, 16, 16)), jnp.ones((512, 16))
        compiled = ft.jit(ft.grad(loss)).lower(*arguments).compile()
        ft.devices()[0].release_memory()
        tracemalloc.start()
        try:
            compiled(*arguments)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    carries = 64 * 512 * 16 * 4
    assert carries <= peak(ft.checkpoint(block)) < 2 * carries < peak(block) / 3


@pytest.mark.parametrize("size", [1, 500])
def test_a_loop_of_no_steps_does_not_run_its_body(size):
    slow = lambda _, x: lax.fori_loop(0, 10**8, lambda _, x: jnp.sin(x), x)
    run = ft.jit(lambda n, x: lax.fori_loop(0, n, slow, x)).lower(0, jnp.ones(size)).compile()
    x, start = jnp.ones(size), time.process_time()
    assert (np.asarray(run(0, x)) == 1).all()
    assert time.process_time() - start < 1


@posix
@pytest.mark.parametrize("emitter", ["simd", "numba"])
@pytest.mark.parametrize("size", [1, 1000], ids=["one kernel", "step by step"])
def test_ctrl_c_stops_an_endless_loop(emitter, size):
    endless = ft.jit(lambda x: lax.while_loop(lambda x: x.sum() > 0, jnp.sqrt, x))
    handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    with ft.config.override("cpu_code", emitter):
        x = jnp.ones(size)
        endless(0 * x)
        start = time.thread_time()
        try:
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
                endless(x)
        finally:
            signal.signal(signal.SIGVTALRM, handler)
    assert time.thread_time() - start < 1

"""What loops cost once compiled: in code, in memory traffic and in memory."""

import signal
import time
import tracemalloc

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax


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


@pytest.mark.parametrize("transform", [lambda f: f, ft.grad], ids=["value", "gradient"])
def test_a_loop_that_updates_one_element_a_step_moves_bytes_in_proportion(transform):
    def last(x):
        update = lambda i, x: x.at[i].set(jnp.sin(x[i - 1]) + x[i])
        return lax.fori_loop(1, len(x), update, x)[-1]

    compiled = ft.jit(transform(last)).lower(np.ones(100_000)).compile()
    assert compiled.cost_analysis()["bytes accessed"] < 200 * 100_000
    compiled(np.ones(100_000))
    start = time.thread_time()
    compiled(np.ones(100_000))
    assert time.thread_time() - start < 0.25  # a copy at each step would take seconds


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

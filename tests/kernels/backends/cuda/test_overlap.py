"""Kernels that start early or share a launch, and compilers that run side by side."""

import concurrent.futures
import functools
import re

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax

pytest.importorskip("cuda.bindings.nvrtc")

from functrace.kernels.backends.cuda.codegen import compiler, nvrtc, workers
from functrace.kernels.backends.cuda.codegen.prelude import PRELUDE
from functrace.kernels.backends.gpu import persistent
from tests.sanitizer import our_kernels
from tests.support.arrays import normal
from tests.support.backends import needs_gpu


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    monkeypatch.setattr(persistent, "_MAX_TRIALS", 0)


def step(xp, w, state, x):
    """A matmul, and then independent work of several shapes, with and without barriers."""
    h, total, peak = state
    y = xp.tanh(h @ w + x)
    return (y[:, ::-1], total * 0.5 + y.sum(0), xp.maximum(peak, (y * x).sum())), y[1::2, 3:]


def recurrence(w, h, xs):
    return lax.scan(lambda *a: step(jnp, w, *a), (h, jnp.zeros(len(w)), jnp.float32(0)), xs)


ARGUMENTS = normal(96, 96) / 12, normal(50, 96), normal(301, 50, 96)


@functools.cache
def source():
    with ft.config.override("default_matmul_precision", "tensorfloat32"):
        return ft.jit(lambda *x: recurrence(*x)).lower(*ARGUMENTS).compile(device="cuda").as_text()


def test_only_settled_arrays_are_read_before_the_wait():
    text = source().removeprefix(PRELUDE.lstrip())
    assert "KERNEL(side_by_side" in text and "#define B_IS_EARLY 1" in text
    parts = re.findall(
        r"thread = threadIdx.x;(.*?)await_earlier_kernel\(outputs\);\n([^\n]*)", text, re.S
    )
    parts = [(before.split("thread = threadIdx.x;")[-1], after) for before, after in parts]
    early = [set(re.findall(r"\b(s\d+)\[", before)) for before, _ in parts]
    assert any(early) and not any(re.search(r"\bs\d+\[\w+\] =", before) for before, _ in parts)
    for names, (_, after) in zip(early, parts):
        assert names.isdisjoint(re.findall(r"(s\d+) \+=", after))


def test_the_sanitizer_knows_merged_kernels_by_name(monkeypatch):
    text = source()
    monkeypatch.undo()
    rolling = lambda x: lax.fori_loop(0, 500, lambda _, x: jnp.roll(x, 1, 1) / x.sum(1)[:, None], x)
    text += ft.jit(rolling).lower(normal(50, 300)).compile(device="cuda").as_text()
    names = set(re.findall(r"^\w*KERNEL\((\w+)", text, re.MULTILINE))
    assert {"loop", "side_by_side"} <= names
    assert all(re.match(our_kernels(), name) for name in names)


@needs_gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("tensorfloat32", 2e-2)])
def test_each_step_sees_what_the_one_before_stored(precision, tolerance):
    w, h, xs = (x.astype(np.float64) for x in ARGUMENTS)
    state, ys = (h, np.zeros(len(w)), 0.0), []
    for x in xs:
        state, y = step(np, w, state, x)
        ys.append(y)
    with ft.config.override("default_matmul_precision", precision):
        run = ft.jit(lambda *x: recurrence(*x))
        first, *others = [run(*ARGUMENTS) for _ in range(20)]  # which move, so a table serves
    for found, expected in zip(ft.tree.leaves(first), [*state, np.array(ys)], strict=True):
        np.testing.assert_allclose(found, expected, tolerance, tolerance)
    for other in others:
        ft.tree.map(np.testing.assert_array_equal, other, first)


def request(text):
    return nvrtc._library_path(), text, ["-arch=sm_80"], "CUBIN"


def test_a_worker_compiles_as_this_process_does(monkeypatch):
    good = request('extern "C" __global__ void k(float* x) { x[1] = 2; }')
    expected, started, start = compiler.compiled(*good), [], workers._start
    monkeypatch.setattr(workers, "_own", workers.threading.Semaphore(0))
    monkeypatch.setattr(workers, "_start", lambda: started.append(start()) or started[-1])
    with workers.stopped_afterwards():
        with monkeypatch.context() as only, concurrent.futures.ThreadPoolExecutor(1) as thread:
            only.setattr(compiler, "compiled", None)
            assert thread.submit(workers.compiled, *good).result() == expected
        error, log, _ = workers.compiled(*request("this is not C"))
        assert error == "NVRTC_ERROR_COMPILATION" and b"error" in log
        started[0].kill()
        assert workers.compiled(*good) == expected
        workers.compiled(*good)
    assert len(started) == 2 and all(worker.poll() is not None for worker in started)
    assert workers.compiled(*good) == expected  # as on a thread that an interrupt left behind
    assert started[2].poll() is not None

"""What keeps compiling short: each measure applies where it should, and changes no result."""

import itertools
import re
import sys
import threading

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.kernels.backends.cpu import machine
from functrace.kernels.backends.cpu.machine import UNOPTIMIZED
from functrace.kernels.backends.cpu.simd import backend, outlining
from functrace.kernels.ir.plan import Repeat
from tests.support.arrays import normal
from tests.support.backends import emitting


@pytest.fixture(autouse=True)
def vector_code():
    with emitting("simd"), ft.config.override("cache_dir", None):
        yield


def compiled(function, *arguments):
    return ft.jit(lambda *a: function(*a)).lower(*arguments).compile()


def test_many_maths_functions_are_calls_with_the_same_results(monkeypatch):
    def chain(xp, x):
        for _ in range(17):
            x = xp.sin(x) + xp.exp(-x * x) - xp.tanh(x)
        return x

    x = np.append(normal(10), np.float32([1e9, np.nan, -0.0]))
    outlined = compiled(lambda x: chain(jnp, x), x)
    monkeypatch.setattr(outlining, "_MAX_INLINED", 1000)
    inlined = compiled(lambda x: chain(jnp, x), x)
    assert len(re.findall("define .* @outlined_sin", outlined.as_text())) == 1
    assert 4 * len(outlined.as_text()) < len(inlined.as_text())
    np.testing.assert_array_equal(outlined(x), inlined(x))
    np.testing.assert_allclose(outlined(x), chain(np, x.astype(float)), atol=1e-4)


def test_a_wide_state_with_much_arithmetic_is_not_unrolled():
    def step(xp, row):
        return xp.logaddexp(xp.logaddexp(row, xp.roll(row, 1, -1)), xp.sin(row)) - 1

    def run(row):
        return lax.scan(lambda row, _: (step(jnp, row), None), row, length=5)[0]

    wide, narrow = (compiled(ft.vmap(run), normal(10, width)) for width in (63, 3))
    assert any(isinstance(step, Repeat) for step in wide.executable.plan.steps)
    assert not any(isinstance(step, Repeat) for step in narrow.executable.plan.steps)
    expected = x = normal(10, 63)
    for _ in range(5):
        expected = step(np, expected.astype(float))
    np.testing.assert_allclose(wide(x), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.bool_])
def test_a_padded_read_across_rows_needs_no_branch(dtype):
    def spread(xp, x):
        return xp.pad(x, 9)[::7]

    x = (normal(200) * 9).astype(dtype)
    code = compiled(lambda x: spread(jnp, x), x)
    np.testing.assert_array_equal(code(x), spread(np, x))
    masks = re.findall(r"call .*masked.gather.*x i1> (\S)", code.as_text())
    assert masks or "insertelement" in code.as_text()
    assert dtype == np.float32 or "%" not in masks  # AVX-512 gathers words under a mask


def test_the_reductions_of_short_rows_finish_in_a_shared_routine():
    def summary(xp, x):
        return x.max(1), (x > 2).any(1), (x > -2).all(1), (x > 0).astype(xp.int32).sum(1)

    x = normal(203, 40)
    code = compiled(lambda x: summary(jnp, x), x)
    assert "outlined_totals" in code.as_text()
    for found, expected in zip(code(x), summary(np, x), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("shape", [(2001,), (70, 1003), (100_001,)])
def test_a_last_vector_overlaps_unless_the_kernel_runs_in_place(shape):
    def update(xp, x, scale):
        return xp.exp(-x * x) * scale + x

    x, scale = normal(*shape), normal(shape[-1])
    for donated in (), (0,):
        function = ft.jit(lambda *a: update(jnp, *a), donate_argnums=donated)
        copies = function.lower(x, scale).compile().as_text().count("store <")
        assert copies == 1 + len(donated)
        expected = update(np, x.astype(float), scale)
        np.testing.assert_allclose(function(jnp.array(x), scale), expected, atol=2e-6)


def unoptimized_functions(code):
    modules = code.as_text().split(UNOPTIMIZED)[1:]
    return re.findall(r"^define \w+ @([a-z]+)", "".join(modules), re.M)


def test_only_drivers_that_take_no_time_go_unoptimized():
    def products(x, *weights):
        for w in weights:
            x = x @ w
        return x

    def repeated(x, *weights):
        step = lambda state: (state[0] + 1, products(state[1], *weights))
        return lax.while_loop(lambda state: state[0] < 2, step, (0, x))[1]

    def chain(widths):
        return [normal(m, n) / np.float32(m**0.5) for m, n in itertools.pairwise(widths)]

    large, tiny = chain([300, 320, 352, 384, 416]), chain([9, 9, 12, 17, 16, 9])
    code = compiled(products, *large)
    assert unoptimized_functions(code).count("matmul") == 3
    expected = products(*(x.astype(float) for x in large))
    np.testing.assert_allclose(code(*large), expected, atol=1e-5)
    # However much else a program does, a loop of unknown length may be where its time goes.
    both = compiled(lambda a, b: (products(*a), repeated(*b)), large, tiny)
    assert sorted(unoptimized_functions(both)) == ["matmul"] * 3


def test_kernels_are_compiled_while_others_are_written_and_only_once(monkeypatch):
    events, write, generate = [], backend.KernelEmitter.emit, machine.emit_object
    has_begun = threading.Event()

    def emit(emitter):
        if "kernel" in events:
            assert has_begun.wait(30)
        events.append("kernel")
        return write(emitter)

    def emit_object(text):
        has_begun.set()
        events.append(text)
        return generate(text)

    monkeypatch.setattr(backend, "_BATCH_LINES", 1)
    monkeypatch.setattr(backend.KernelEmitter, "emit", emit)
    monkeypatch.setattr(machine, "emit_object", emit_object)
    x, y, interval = np.arange(5000.0), np.arange(7001.0), sys.getswitchinterval()
    with ft.config.override("num_threads", 2), ft.config.override("cache_dir", None):
        found = ft.jit(lambda x, y: (x * 3, y + 2))(x, y)
    modules = [x for x in events if x != "kernel"]
    assert events.count("kernel") == 2 and len(set(modules)) == len(modules) > 2
    assert np.array_equal(found[0], x * 3) and np.array_equal(found[1], y + 2)
    assert sys.getswitchinterval() == interval

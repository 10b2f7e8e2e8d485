"""Adapters with less than this one: fewer types, bindings and features, and a watchdog."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
import scipy.special

import functrace as ft
import functrace.numpy as jnp
from functrace import lax

pytest.importorskip("wgpu")

from functrace.kernels.backend import backend_for
from functrace.kernels.backends.gpu.persistent import lower_persistent
from functrace.kernels.backends.wgpu.capabilities import capabilities
from functrace.kernels.backends.wgpu.device import WGPU
from functrace.kernels.backends.wgpu.runtime import commands, runner, translation
from functrace.kernels.ir.plan import Repeat, While
from tests.support.backends import plan_of

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((40, 100), np.float32)


def run(function, *arguments):
    """The result, and why any steps ran on the CPU."""
    compiled = ft.jit(function).lower(*arguments).compile()
    return compiled(*arguments), compiled.executable.code.on_cpu


def test_float64_runs_on_the_cpu_and_is_not_narrowed(adapter_with):
    adapter_with(has_float64=False)
    x, function = jnp.array([1e-12, 3e-12], np.float64), lambda x: (x + 1) - 1
    found, reasons = run(function, x)
    assert found.device is WGPU and reasons == ["the adapter has no float64"]
    np.testing.assert_array_equal(found, function(np.asarray(x)))
    assert "on the CPU, as the adapter has no float64" in str(ft.explain(function, x))


def test_python_floats_need_no_float64(adapter_with):
    adapter_with(has_float64=False, has_int64=False, has_int64_atomics=False)
    ones, ties = np.ones(3, np.float32), [1 + 2.0**-24, 1 + 3 * 2.0**-24, 1 + 2.0**-24 + 2.0**-50]
    compiled = ft.jit(lambda x, rate: x * rate).lower(ones, 0.5).compile()
    assert not compiled.executable.code.on_cpu
    for rate in 0.1, -0.0, 1e-60, -1e39, 3.4028235e38, 3.4028236e38, np.inf, np.nan, *ties:
        with np.errstate(over="ignore"):
            assert repr(np.asarray(compiled(ones, rate))[0]) == repr(np.float32(rate))


def test_a_function_without_a_shader_runs_on_the_cpu():
    x = np.float64(X[0])
    found, reasons = run(ft.scipy.special.erfc, jnp.array(x, np.float64))
    assert reasons == ["WGSL has no erfc of float64"]
    np.testing.assert_allclose(found, scipy.special.erfc(x), 1e-13)


def test_the_least_adapter_reduces_and_scatters(adapter_with):
    lacking = dict.fromkeys(["has_float64", "has_int64_atomics", "has_float32_atomics"], False)
    adapter_with(subgroup_size=1, max_threads=256, shared_bytes=1 << 14, max_bindings=8, **lacking)
    places, expected = RANDOM.integers(0, 7, 40), np.zeros((7, 100))
    np.add.at(expected, places, X)
    function = lambda x: (x.sum(1), x.argmax(1), jnp.zeros((7, 100)).at[places].add(x))
    (sums, best, added), reasons = run(function, X)
    assert not reasons
    np.testing.assert_allclose(sums, np.float64(X).sum(1), atol=1e-5)
    np.testing.assert_array_equal(best, X.argmax(1))
    np.testing.assert_allclose(added, expected, atol=1e-5)


@pytest.mark.parametrize("is_split", [True, False], ids=["split", "bundled"])
def test_a_kernel_with_more_arrays_than_bindings(adapter_with, monkeypatch, is_split):
    adapter_with(max_bindings=4)
    if not is_split:  # as when every cut would store too much
        monkeypatch.setattr("functrace.kernels.fusion.splitting._with_fewer_slots", lambda *_: None)
    types = [np.float32, np.int8, np.float16, np.int32, np.bool_, np.uint16]
    arrays = [(9 * abs(row[:37])).astype(dtype) for row, dtype in zip(X, types)]

    def function(arrays):
        total = sum(x.astype(np.float32) for x in arrays)
        return [(total + k).astype(dtype) for k, dtype in enumerate(types)]

    with ft.config.override("cache_dir", None):
        found, reasons = run(function, arrays)
        most = max(len(x.slots) for x in plan_of(function, arrays).kernels)
    assert not reasons and (most <= 4) == is_split
    for pair in zip(found, function(arrays)):
        np.testing.assert_array_equal(*pair, strict=True)


def test_arrays_larger_than_a_binding(adapter_with):
    adapter_with(page_bytes=4096)
    places = RANDOM.integers(0, X.size, 500)
    function = lambda x: (x.T > 0, x.ravel().at[places].add(1.0), x @ x.T, jnp.sort(x.ravel()))
    x = jnp.array(X)
    (flags, added, product, ordered), reasons = run(function, x)
    assert not reasons and len(x.handle.pages) == 4
    np.testing.assert_array_equal(flags, X.T > 0)
    np.testing.assert_allclose(added, X.ravel() + np.bincount(places, minlength=X.size), atol=1e-6)
    np.testing.assert_allclose(product, np.float64(X) @ X.T, atol=1e-4)
    np.testing.assert_array_equal(ordered, np.sort(X.ravel()))


def test_more_workgroups_than_one_dimension_allows(monkeypatch, tiled):
    monkeypatch.setattr("functrace.kernels.backends.wgpu.codegen.shaders.MAX_WORKGROUPS", 2)
    x = np.tile(X[:, :40], (4, 1))
    np.testing.assert_allclose(run(lambda x: x @ x[:32].T, x)[0], x @ x[:32].T, atol=1e-4)


def test_a_heavy_step_runs_some_of_its_workgroups_at_a_time(monkeypatch, tiled):
    monkeypatch.setattr(translation, "_DISPATCH_WORK", 1000)
    monkeypatch.setattr("functrace.kernels.backends.gpu.persistent._MAX_STEPS", 0)
    x = RANDOM.standard_normal((2, 230, 9), np.float32)
    function = lambda x: lax.map(lambda y: y @ y.T, x)
    compiled = ft.jit(function).lower(x).compile()
    np.testing.assert_allclose(compiled(x), np.float64(x) @ x.swapaxes(1, 2), atol=1e-4)
    script = translation.translate(compiled.executable.plan, capabilities())
    (loop,) = (x for x in script.commands if isinstance(x, commands.Repeat))
    pieces = [x.body[0] for x in loop.body if isinstance(x, commands.Repeat) and x.count > 1]
    assert {len(x.counters) for x in pieces} == {1, 2}  # the product, and the store of its row


@pytest.fixture
def short_kernels():
    backend = backend_for(WGPU)
    target = dataclasses.replace(backend.target(), max_serial_work=2500)
    with mock.patch.object(backend, "target", lambda: target):
        yield


@pytest.mark.parametrize("reverse", [False, True])
def test_a_long_scan_is_several_kernels(short_kernels, reverse):
    terms, direction = np.arange(1003, dtype=np.int32), -1 if reverse else 1
    function = lambda x: lax.scan(lambda total, y: (total + y,) * 2, 0, x, reverse=reverse)
    assert any(isinstance(step, Repeat) for step in plan_of(function, terms).steps)
    total, running = ft.jit(function)(terms)
    assert total == terms.sum()
    np.testing.assert_array_equal(running, terms[::direction].cumsum()[::direction])


def test_a_long_while_loop_is_several_kernels(short_kernels):
    starts = np.int32([0, 5, 899, 900, 2000])
    step = lambda pair: (pair[0] + 1, pair[1] + 2)
    function = ft.vmap(lambda x: lax.while_loop(lambda pair: pair[0] < 900, step, (x, 0))[1])
    assert any(isinstance(step, While) for step in plan_of(function, starts).steps)
    np.testing.assert_array_equal(ft.jit(function)(starts), 2 * np.maximum(900 - starts, 0))


def count_down(n):
    return lax.while_loop(lambda s: s[0] > 0, lambda s: (s[0] - 1, s[1] + 2), (n, 0))[1]


def long_scan_within(n):
    inner = lambda total: lax.fori_loop(0, 5000, lambda k, x: (x + k) % 1009, total)
    return lax.scan(lambda total, y: (inner(total + y),) * 2, 0, n)


NESTED = {
    "while in scan": lambda n: lax.scan(lambda total, y: (total + count_down(y),) * 2, 0, n),
    "while in while": lambda n: lax.while_loop(
        lambda s: s[1] != 2 * n.sum(), lambda s: (s[0] + 1, s[1] + count_down(n[s[0] % 7])), (0, 0)
    ),
    "scan in scan": long_scan_within,
}


@pytest.mark.rotating(2)
@pytest.mark.parametrize("name", NESTED)
def test_a_long_loop_within_a_loop_is_several_kernels(short_kernels, name, monkeypatch):
    launches, record = [], runner._dispatch
    monkeypatch.setattr(runner, "_dispatch", lambda *x: (launches.append(x), record(*x)))
    monkeypatch.setattr("functrace.kernels.backends.gpu.persistent._MAX_STEPS", 0)
    brief = np.int32([[3, 1, 4, 1, 5, 9, 2], [2, 7, 1, 8, 2, 8, 1]])
    is_mapped = name != "while in while"
    function, brief = (
        ft.jit(ft.vmap(NESTED[name]) if is_mapped else NESTED[name]),
        brief[: 1 + is_mapped].squeeze(),
    )
    for counts in brief, np.where(brief == 9, 20_000, brief):
        launches.clear()
        found = function(counts)
        is_long = name == "scan in scan" or counts is not brief
        assert (len(launches) > 30) == is_long
        for pair in zip(found, function(ft.device_put(counts, "cpu"))):
            np.testing.assert_array_equal(*pair)


def recurrence(w, xs):
    return lax.scan(lambda h, x: (h := jnp.tanh(h @ w + x), h.max(1)), xs[0], xs)


def diffusion(x):
    step = lambda s: (s[0] + 1, (s[1] + jnp.roll(s[1], 1)) / 2.1)
    return lax.while_loop(lambda s: abs(s[1]).max() > 0.05, step, (0, x))


@pytest.mark.parametrize(
    "function, arguments",
    [(recurrence, (X[:36, :36] / 6, X[:, :72].reshape(20, 4, 36))), (diffusion, (X[:3].ravel(),))],
    ids=["scan", "while"],
)
def test_a_loop_of_small_steps_is_one_kernel_without_barriers_of_the_grid(
    function, arguments, monkeypatch
):
    monkeypatch.setattr("functrace.kernels.backends.gpu.persistent._MAX_SHARE", 1e9)
    if function is diffusion:  # so that its kernel has to stop and go on
        monkeypatch.setattr(translation, "lower_persistent", lambda x, _: lower_persistent(x, 5))
    with ft.default_device("cpu"), ft.disable_jit():
        expected = function(*arguments)
    with ft.config.override("cache_dir", None):
        compiled = ft.jit(function).lower(*arguments).compile()
    script = translation.translate(compiled.executable.plan, capabilities())
    loops = [x for x in script.commands if isinstance(x, (commands.Repeat, commands.While))]
    assert [len(loop.body) for loop in loops] == [1] * (function is diffusion)
    assert any(isinstance(step, (Repeat, While)) for step in compiled.executable.plan.steps)
    for pair in zip(compiled(*arguments), expected):
        np.testing.assert_allclose(*pair, 1e-4, 1e-5)

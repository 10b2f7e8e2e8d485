"""Schedules keep to their budgets, whatever the shapes and the device."""

import math
import random
import sys

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.kernels.backends.cuda import backend, driver
from functrace.kernels.backends.cuda.codegen import nvrtc
from functrace.kernels.backends.cuda.codegen.printer import Hazards
from functrace.kernels.backends.cuda.device import CUDA
from functrace.kernels.backends.cuda.runtime import autotune, functions
from functrace.kernels.backends.gpu.cost_model import MAX_CODE
from functrace.kernels.backends.gpu.limits import Limits
from functrace.kernels.backends.gpu.search import best_candidate
from functrace.kernels.pipeline import canonicalize, compile_to_plan
from functrace.transforms.simplify.driver import simplify
from tests.fuzz.generator import draw
from tests.fuzz.namespace import NAMES, load
from tests.support.arrays import normal
from tests.support.backends import needs_gpu, plan_of
from tests.support.processes import ROOT

pytest.importorskip("cuda.bindings.nvrtc")

# By compute capability: a T4, an A100, an RTX 4090, an H100 and an RTX 5090.
GPUS = {
    75: Limits(
        40, max_threads=1024, cache_bytes=4 << 20, bandwidth=0.32e12, has_vector_atomics=False
    ),
    80: Limits(108, cache_bytes=40 << 20, bandwidth=2e12, has_vector_atomics=False),
    89: Limits(
        128, max_threads=1536, cache_bytes=72 << 20, bandwidth=1e12, has_vector_atomics=False
    ),
    90: Limits(),
    120: Limits(170, max_threads=1536, cache_bytes=96 << 20, bandwidth=1.8e12),
}


@pytest.fixture(params=GPUS)
def limits(request, monkeypatch):
    """Compile for one of the GPUs, with functions that were compiled for no other."""
    own = GPUS[request.param]
    changed = driver.limits()._replace(
        architecture=request.param, processors=own.processors, scheduling=own
    )
    monkeypatch.setattr(driver, "limits", lambda: changed)
    monkeypatch.setattr(nvrtc, "_batches", {})
    target = backend.target.__wrapped__()
    monkeypatch.setattr(backend.backend(CUDA), "target", lambda: target)
    return own


def kernels_of(function, *arguments):
    """Planned afresh, as a cache does not know that the limits change."""
    target = backend.backend(CUDA).target()
    program = canonicalize(traced := ft.make_jaxpr(function)(*arguments).program, target, simplify)
    plan = compile_to_plan(program, traced, target, frozenset())
    return list({kernel.text: kernel for kernel in plan.kernels}.values())


def check_budgets(kernels, limits, compiling=False):
    for kernel in kernels:
        _, schedule, estimate = best_candidate(kernel, limits)
        assert estimate.excess <= 1, kernel.text
        assert estimate.code <= MAX_CODE and schedule.block <= limits.max_block
        if not any(s.sequential for s in kernel.statements if hasattr(s, "sequential")):
            threads = min(schedule.groups * schedule.group_size, schedule.block * schedule.blocks)
            assert kernel.work < 1 << 25 or threads >= 32 * limits.processors, kernel.text
    requests = [(kernel, Hazards(), 1) for kernel in kernels if compiling]
    assert all(f.spilled_bytes <= 128 for f in functions.compiled_functions(requests))


def of_shapes(*shapes):
    return [ft.ShapeDtypeStruct(shape, np.float32) for shape in shapes]


def mixture(means, scales, x):
    density = -(((x[:, None] - means) / jnp.exp(scales)) ** 2 / 2 + scales).sum(-1)
    return ft.nn.logsumexp(density, 1).mean()


def group_norm(x, gain):
    groups = x.transpose(0, 3, 1, 2).reshape(len(x), 4, -1)
    centred = groups - groups.mean(-1, keepdims=True)
    y = centred * ft.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)
    return jnp.sum(jnp.tanh(y.reshape(len(x), len(gain), -1) * gain[:, None]))


def test_a_sweep_of_shapes(limits, rotation):
    chance = random.Random(rotation.sample(f"gpu shapes {limits.processors}", range(12), 1)[0])
    compiling = rotation.takes(f"gpu spills {limits.processors}", 3)
    for _ in range(20 if rotation.thorough else 1):
        k, d = chance.choice([3, 11, 32, 33, 200]), chance.choice([2, 5, 16, 32, 70])
        arguments = of_shapes((k, d), (k, d), (chance.randrange(1000, 300_000), d))
        check_budgets(kernels_of(ft.grad(mixture, (0, 1)), *arguments), limits, compiling)
        side, channels = chance.randrange(5, 70), 4 * chance.randrange(1, 40)
        arguments = of_shapes((chance.randrange(1, 40), side, side, channels), (channels,))
        check_budgets(kernels_of(ft.grad(group_norm, (0, 1)), *arguments), limits)


def test_the_workloads(limits, rotation, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.delitem(sys.modules, "workloads", False)
    builders = __import__("workloads").WORKLOADS | __import__("wide_workloads").WORKLOADS
    count = len(builders) if rotation.thorough else 1
    for name in rotation.sample(f"gpu workloads {limits.processors}", sorted(builders), count):
        function, arguments = builders[name](ft, rotation.thorough)
        check_budgets(kernels_of(function, *arguments), limits, rotation.thorough)


def test_the_fuzzer_s_programs(limits, rotation):
    seeds = rotation.sample(
        f"gpu budgets {limits.processors}", range(200), 200 if rotation.thorough else 6
    )
    for seed in seeds:
        with ft.config.override("device", "cpu"):
            function, arguments = load(draw(seed), NAMES)
        check_budgets(kernels_of(function, *arguments), limits)


def test_a_fusion_with_too_few_rows_is_split():
    weighted = lambda x, w: jnp.tanh(x[:, None] * w).sum(-1).max(-1)
    kernels = kernels_of(weighted, *of_shapes((1, 3000), (5000, 3000)))
    assert max(math.prod(v.extent for v in kernel.grid) for kernel in kernels) >= 5000


@pytest.mark.parametrize("fault", ["rejected", "spilled"])
def test_a_kernel_that_does_not_fit_gets_a_simpler_schedule(fault, monkeypatch):
    (kernel,) = kernels_of(lambda x: ft.nn.softmax(x * 1.25), *of_shapes((3000, 4096)))
    best = functions._best(kernel, Hazards(), 1)
    if fault == "rejected":
        best.source += "this is not C"
        monkeypatch.setattr(nvrtc, "_batches", {})
    else:
        monkeypatch.setattr(nvrtc.Function, "spilled_bytes", property(lambda f: 999 * (f is best)))
    monkeypatch.setattr(functions, "_best", lambda *_: best)
    (function,) = functions.compiled_functions([(kernel, Hazards(), 1)])
    assert function.name != best.name


def test_spills_are_noticed():
    (kernel,) = kernels_of(ft.nn.softmax, *of_shapes((3000, 4096)))
    function = functions._best(kernel, Hazards(), 1)
    function.name = "spilling"
    function.source = """KERNEL(spilling, LAUNCH_BOUNDS(1024, 2), 1) {
      volatile float* x = (float*)SLOT(outputs, 0);
      float held[100];
      EACH_ELEMENT(100) held[l] = x[l];
      EACH_ELEMENT(100) x[l] = held[99 - l];
    }"""
    nvrtc.compile_functions([function])
    assert function.spilled_bytes > 200


def test_explain_shows_a_schedule_and_its_estimate():
    plan = plan_of(ft.nn.softmax, *of_shapes((3000, 1000)), device="cuda")
    (note,) = backend.backend(CUDA).notes(plan).values()
    assert "loop of 1000 over" in note and " µs, " in note


@needs_gpu
def test_the_autotuner_times_candidates_once(monkeypatch, tmp_path):
    timed, seconds_of, x = [], autotune.seconds_of, normal(300, 2000)
    monkeypatch.setattr(autotune, "seconds_of", lambda *a: timed.append(a) or seconds_of(*a))
    counts = []
    with ft.config.override("autotune", True), ft.config.override("cache_dir", str(tmp_path)):
        for _ in range(2):
            ft.clear_caches()
            got = ft.jit(lambda x: ft.nn.softmax(x))(x)
            np.testing.assert_allclose(got, np.exp(x) / np.exp(x).sum(1, keepdims=True), 1e-5)
            counts.append(len(timed))
    assert counts[0] == counts[1] > 1


@needs_gpu
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
def test_short_integers_keep_their_sign_in_vectors(dtype):
    x, y = np.random.default_rng(0).integers(-(1 << 15), 1 << 15, (2, 1 << 21)).astype(dtype)

    def mixed(xp, x, y):
        wide = [(x + y).astype(np.int32), (x - y).astype(np.float32), (x * y) >> 1, (x + y) < x]
        return [xp.maximum(x + y, x), xp.minimum(x * y, -y), (x ^ y) // (y | 1), *wide]

    with np.errstate(over="ignore"):
        for got, expected in zip(ft.jit(lambda x, y: mixed(jnp, x, y))(x, y), mixed(np, x, y)):
            np.testing.assert_array_equal(got, expected)

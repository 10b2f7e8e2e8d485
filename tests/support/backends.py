"""Choosing an emitter or a device, skipping where there is no GPU, and reading a compiled plan."""

import contextlib

import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.kernels.backends.cuda.probe import why_cuda_is_unusable
from functrace.kernels.backends.wgpu.probe import why_wgpu_is_unusable
from functrace.kernels.ir.plan import HostCall, all_steps

EMITTERS = {
    "simd": {"device": "cpu", "cpu_code": "simd"},
    "numba": {"device": "cpu", "cpu_code": "numba"},
    "cuda": {"device": "cuda"},
    "wgpu": {"device": "wgpu"},
}

needs_gpu = pytest.mark.skipif(bool(why_cuda_is_unusable()), reason="not run, as there is no GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def require_wgpu():
    if reason := why_wgpu_is_unusable():
        pytest.skip(f"wgpu is not tested, as {reason}")


@contextlib.contextmanager
def emitting(emitter, *lowerings):
    """Use this emitter. With no GPU, only compile what each function lowers, and skip the test."""
    if emitter == "cuda" and why_cuda_is_unusable():
        pytest.importorskip("cuda.bindings.nvrtc")
        for lower in lowerings:
            lower().compile(device="cuda")
        pytest.skip(f"{'compiled but ' * bool(lowerings)}not run, as {why_cuda_is_unusable()}")
    if emitter == "wgpu":
        require_wgpu()
    with contextlib.ExitStack() as settings:
        for name, value in EMITTERS[emitter].items():
            settings.enter_context(ft.config.override(name, value))
        yield


def plan_of(function, *arguments, device=None, **options):
    """The plan that `jit(function, **options)` compiles for these arguments."""
    return ft.jit(function, **options).lower(*arguments).compile(device=device).executable.plan


def calls_back(compiled):
    """Whether what `lower(...).compile()` gave has a host call."""
    return any(isinstance(step, HostCall) for step in all_steps(compiled.executable.plan.steps))


@ft.jit
def slowly(x):
    """Gives `x` + 1 after a million dependent steps, which keeps a device busy."""
    return x + (lax.fori_loop(0, 1_000_000, lambda _, y: jnp.sin(y), x.ravel()[0]) < 2)

"""The CUDA back end, as the compiler sees it. Compiling needs NVRTC, but no GPU."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from functrace.core.array import Array
from functrace.core.devices import Device
from functrace.core.dtypes import FLOATING
from functrace.core.settings import config
from functrace.kernels.backend import Backend, Code, Target
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.codegen.prelude import MAX_WORDS
from functrace.kernels.backends.cuda.library import factorizations, matmul_tiling, narrow_matmul
from functrace.kernels.backends.cuda.library.registry import LOWERINGS
from functrace.kernels.backends.cuda.library.sorting import lower_arg_least, lower_argsort
from functrace.kernels.backends.cuda.library.user_kernel import lower_user_kernel
from functrace.kernels.backends.cuda.memory import pool
from functrace.kernels.backends.cuda.runtime.agreement import with_agreement
from functrace.kernels.backends.cuda.runtime.functions import schedule_of
from functrace.kernels.backends.cuda.runtime.runner import CudaCode
from functrace.kernels.backends.cuda.vendor import cublas, nccl
from functrace.kernels.backends.cuda.vendor.cufft import lower_fft
from functrace.kernels.backends.gpu.generic import for_any_size, padded_code, sort_padded
from functrace.kernels.backends.gpu.persistent import PersistentLoop, with_persistent_loops
from functrace.kernels.backends.gpu.search import describe
from functrace.kernels.backends.gpu.target import gpu_target
from functrace.kernels.ir.collectives import is_collective
from functrace.kernels.ir.plan import Plan, Step, all_steps
from functrace.kernels.runtime.user_kernel import user_kernel
from functrace.kernels.variants import Variants
from functrace.primitives.attention import attention, attention_backward
from functrace.primitives.fft import fft
from functrace.primitives.messages import exchange
from functrace.primitives.platforms import lowering_for, runs_on
from functrace.primitives.reductions import arg_least, argsort, cumulative

_MAX_DECOMPOSED = 1 << 18  # elements of an operand


@functools.cache
def target() -> Target:
    processors = driver.limits().processors
    return gpu_target(
        lambda: driver.limits().scheduling,
        matmul_types=FLOATING,
        reads_layout=cublas.reads_layout,
        launch_cost=processors << 14,
        launch_latency=400,
        late_reuse_bytes=8 << 20,
        max_loop_kernel_slots=MAX_WORDS,  # NVRTC's time grows as their square
        special_matmul=narrow_matmul.lower,
        split_k=matmul_tiling.split_k,
        misalignment_cost=matmul_tiling.misalignment_cost,
        custom_lowerings={
            user_kernel: lower_user_kernel,
            argsort: lower_argsort,
            arg_least: lower_arg_least,
            fft: lower_fft,
            exchange: nccl.lower_exchange,
            runs_on: lowering_for("cuda"),
            **LOWERINGS,
            **factorizations.LOWERINGS,
        },
    )


def _notes(plan: Plan) -> dict[int, str]:
    limits = driver.limits().scheduling
    notes = {
        id(step): describe(step.kernel, schedule_of(step.kernel), limits) for step in plan.launches
    }

    def note(step: Step, loop: PersistentLoop) -> Step:
        alone = "The times of its steps are those of separate launches."
        notes[id(step)] = f"It runs as {loop}. {alone}"
        return step

    with_persistent_loops(plan, limits, config.deterministic, note)
    return notes


def _unless_small(lower: Callable[..., Any], *operands: Array, **params: Any) -> Any:
    is_small = all(x.size <= _MAX_DECOMPOSED for x in operands)
    return None if is_small else lower(*operands, **params)


@functools.cache
def _generic_target(target: Target) -> Target:
    """Our library kernels are compiled for each size, so some small operations do without them."""
    optional = attention, attention_backward, cumulative
    lowerings = {x: functools.partial(_unless_small, LOWERINGS[x]) for x in optional}
    lowerings[argsort] = functools.partial(sort_padded, lower_argsort)
    return dataclasses.replace(
        for_any_size(target),
        split_k=lambda product: 1,  # cuBLAS has its own
        custom_lowerings={**target.custom_lowerings, **lowerings},
    )


def _generic_code(device: Device, plan: Plan, variants: Variants) -> Code | None:
    """Not with collectives, whose members would each specialize at a time of its own."""
    if any(map(is_collective, all_steps(plan.steps))):
        return None
    return padded_code(device, functools.partial(CudaCode, variants=variants), plan, variants)


@functools.cache
def backend(device: Device) -> Backend:
    compile = lambda plan: with_agreement(CudaCode(plan), plan)
    generic = functools.partial(_generic_code, device)
    return Backend(target, compile, pool, None, generic, _generic_target, notes=_notes)

"""The wgpu back end, as the compiler sees it."""

import functools

from functrace.core import dtypes
from functrace.core.devices import Device
from functrace.core.settings import config
from functrace.kernels.backend import Backend, Serializer, Target
from functrace.kernels.backends.gpu.generic import for_any_size, padded_code
from functrace.kernels.backends.gpu.search import best_schedule, describe
from functrace.kernels.backends.gpu.target import gpu_target
from functrace.kernels.backends.wgpu.capabilities import Capabilities, capabilities
from functrace.kernels.backends.wgpu.library import attention, matmul
from functrace.kernels.backends.wgpu.library.fourier import lower_fft
from functrace.kernels.backends.wgpu.library.sorting import lower_argsort
from functrace.kernels.backends.wgpu.library.spectral import lower_eigh, lower_svd
from functrace.kernels.backends.wgpu.library.user_kernel import lower_user_kernel
from functrace.kernels.backends.wgpu.memory import pool
from functrace.kernels.backends.wgpu.runtime import commands
from functrace.kernels.backends.wgpu.runtime.commands import MAX_SERIAL_WORK
from functrace.kernels.backends.wgpu.runtime.runner import WgpuCode
from functrace.kernels.backends.wgpu.runtime.translation import (
    LAUNCH_SECONDS,
    limits_of,
    persistent_forms,
    translate,
)
from functrace.kernels.ir.plan import Plan
from functrace.kernels.runtime.user_kernel import user_kernel
from functrace.primitives.fft import fft
from functrace.primitives.platforms import lowering_for, runs_on
from functrace.primitives.reductions import argsort
from functrace.primitives.spectral import eigh, svd


@functools.cache
def target_for(found: Capabilities) -> Target:
    processors = found.processors
    return gpu_target(
        lambda: limits_of(found),
        matmul_types=dtypes.FLOATING if found.has_float64 else dtypes.FLOATING - {dtypes.float64},
        reads_layout=lambda batch, rows, columns, layout: True,
        reads_nested=lambda columns, layout: True,
        split_k=functools.partial(matmul.split_k, found),
        launch_cost=processors << 15,
        launch_latency=800,
        max_slots=found.max_bindings,
        max_loop_kernel_slots=found.max_bindings,
        max_serial_work=MAX_SERIAL_WORK,
        launch_seconds=LAUNCH_SECONDS,
        custom_lowerings={
            user_kernel: lower_user_kernel,
            argsort: lower_argsort,
            fft: lower_fft,
            **attention.LOWERINGS,
            eigh: lower_eigh,
            svd: lower_svd,
            runs_on: lowering_for("wgpu"),
        },
    )


def _notes(plan: Plan) -> dict[int, str]:
    limits, alone = (
        limits_of(capabilities()),
        "The times of its steps are those of separate launches.",
    )
    notes = {
        key: f"It runs as {x}. {alone}" for key, x in persistent_forms(plan, capabilities()).items()
    }
    for step in plan.launches:
        schedule = best_schedule(step.kernel, limits, config.deterministic)
        notes[id(step)] = describe(step.kernel, schedule, limits)
    return notes


@functools.cache
def backend(device: Device) -> Backend:
    """The disk cache keeps shaders and commands. Drivers keep their machine code themselves."""
    serializer = Serializer(
        lambda plan: commands.serialize(translate(plan, capabilities())),
        lambda saved: WgpuCode(commands.deserialize(saved)),
        lambda: [repr(capabilities()), repr(config.deterministic)],
    )
    build = lambda plan, as_given=False: WgpuCode(translate(plan, capabilities(), as_given))
    as_given = functools.partial(build, as_given=True)
    generic = functools.partial(padded_code, device, as_given)
    return Backend(
        lambda: target_for(capabilities()),
        build,
        pool,
        serializer,
        generic,
        for_any_size,
        notes=_notes,
    )

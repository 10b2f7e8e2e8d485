"""From kernels to compiled functions: which schedule each gets, and what if that does not fit."""

from collections.abc import Sequence

from functrace.core.settings import config
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.codegen.nvrtc import Function, RejectedError, compile_functions
from functrace.kernels.backends.cuda.codegen.printer import Hazards
from functrace.kernels.backends.cuda.probe import why_cuda_is_unusable
from functrace.kernels.backends.cuda.runtime.autotune import tuned_schedule
from functrace.kernels.backends.gpu.builder import ANY_SIZE
from functrace.kernels.backends.gpu.generic import once_for
from functrace.kernels.backends.gpu.schedule import Schedule
from functrace.kernels.backends.gpu.search import best_schedule, simpler_schedule
from functrace.kernels.ir.loop import Kernel

_MAX_SPILLED_BYTES = 64  # fewer cost too little to compile again for

Request = tuple[Kernel, Hazards, int]  # the rest are `Function`'s hazards and copies


def schedule_of(kernel: Kernel) -> Schedule:
    is_padded = any(slot.size == ANY_SIZE for slot in kernel.slots)  # no data to time it on
    if config.autotune and not (config.deterministic or is_padded or why_cuda_is_unusable()):
        return tuned_schedule(kernel)
    return best_schedule(kernel, driver.limits().scheduling, config.deterministic)


def _best(kernel: Kernel, hazards: Hazards, copies: int) -> Function:
    return Function(kernel, schedule_of(kernel), hazards, copies)


def _simpler(kernel: Kernel, hazards: Hazards, copies: int) -> Function:
    if kernel.has_write_conflicts and config.deterministic:  # it has but one schedule
        return _best(kernel, hazards, copies)
    return Function(kernel, simpler_schedule(kernel, driver.limits().scheduling), hazards, copies)


def _is_rejected(function: Function) -> bool:
    try:
        compile_functions([function])
    except RejectedError:
        return True
    return False


def compiled_functions(requests: Sequence[Request]) -> list[Function]:
    """A kernel that the compiler rejects, or can only fit by spilling, gets a simpler schedule."""

    def best(request: Request) -> Function:
        return once_for(request[0], _best, *request[1:])

    try:  # the heaviest tend to take longest to compile, so they start first
        compile_functions(map(best, sorted(requests, key=lambda request: -request[0].work)))
        functions = list(map(best, requests))
    except RejectedError:
        functions = [_simpler(*x) if _is_rejected(best(x)) else best(x) for x in requests]
        compile_functions(functions)
    spares = {
        number: once_for(kernel, _simpler, *rest)
        for number, (kernel, *rest) in enumerate(requests)
        if functions[number].spilled_bytes > _MAX_SPILLED_BYTES
    }
    compile_functions(spares.values())
    for number, spare in spares.items():
        if 2 * spare.spilled_bytes < functions[number].spilled_bytes:
            functions[number] = spare
    return functions

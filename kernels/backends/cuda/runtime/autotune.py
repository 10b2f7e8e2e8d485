"""Timing kernels on the device; and under the setting `autotune`, choosing schedules by that."""

import json
from collections.abc import Sequence

from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.codegen import nvrtc
from functrace.kernels.backends.cuda.codegen.printer import Hazards
from functrace.kernels.backends.cuda.device import CUDA
from functrace.kernels.backends.cuda.scope import on_gpu
from functrace.kernels.backends.gpu.schedule import Schedule
from functrace.kernels.backends.gpu.search import Search
from functrace.kernels.backends.gpu.space import Choices
from functrace.kernels.backends.gpu.summary import RANDOM
from functrace.kernels.ir.loop import Kernel
from functrace.kernels.runtime import disk_cache
from functrace.kernels.runtime.cache_key import compiler_version

_CANDIDATES = 8
_SAMPLE_SECONDS = 200e-6
_MAX_LAUNCHES = 16  # in one sample


@on_gpu
def seconds_of(function: nvrtc.Function, addresses: Sequence[int], expected: float) -> float:
    """The time of one launch, among others that follow each other in a graph."""
    count = min(max(round(_SAMPLE_SECONDS / expected), 1), _MAX_LAUNCHES)
    call = function.call(1, addresses)

    def fill(graph: driver.Graph) -> None:
        after: list[driver.Handle] = []
        for _ in range(count):
            after = graph.add_call(after, call)

    return driver.least_seconds(driver.Executable(fill, None).run) / count


@on_gpu
def _fastest(kernel: Kernel, search: Search) -> Choices:
    ranked = search.ranking()
    candidates = [x for x in ranked if x.rank[0] <= ranked[0].rank[0]][:_CANDIDATES]
    functions = [nvrtc.Function(kernel, x.schedule, Hazards(), 1) for x in candidates]
    nvrtc.compile_functions(functions)
    # Every byte is 1, which is a valid bool; and in a float, the top one makes a normal number.
    arrays = [CUDA.xp.ones(slot.size * slot.dtype.itemsize, "uint8") for slot in kernel.slots]
    for array, (dtype, _, _) in zip(arrays, kernel.slots):
        if dtype.kind not in "biu":
            array[dtype.itemsize - 1 :: dtype.itemsize] = 0x3F
    addresses, expected = [x.data.ptr for x in arrays], candidates[0].estimate.seconds
    times = [seconds_of(function, addresses, expected) for function in functions]
    return candidates[times.index(min(times))].choices


def tuned_schedule(kernel: Kernel) -> Schedule:
    """The fastest of the best few. Made-up data would mislead where it decides the addresses or
    the iterations, so there the cost model's choice stands."""
    search = Search(kernel, driver.limits().scheduling)
    space = search.spaces[len(kernel.grid)]
    if space.has_while or any(RANDOM in x.strides.values() for x in space.summary.accesses):
        return search.best().schedule
    key = ["schedule", compiler_version(), repr(driver.limits()), kernel.text]
    stored = disk_cache.cached(key, lambda: json.dumps(_fastest(kernel, search)).encode())
    return (search.candidate(Choices(*json.loads(stored))) or search.best()).schedule

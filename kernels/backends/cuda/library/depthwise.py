"""Convolution with small groups, such as depthwise, in registers. See `sources/depthwise.cu`.

Decomposed, each multiplication loads both of its factors, and the L1 cache sets the pace.
On tensor cores, tiles would be nearly all padding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.types import ArrayType, ceil_div
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.codegen.expressions import c_type
from functrace.kernels.backends.cuda.library.convolution import Convolution, macros_of
from functrace.kernels.backends.cuda.library.tensor_cores import widening
from functrace.kernels.backends.cuda.parts import CudaKernel, SourceLaunch, defining, source_file
from functrace.kernels.ir.plan import Layout
from functrace.kernels.ir.primitives import library_call
from functrace.primitives.pointwise import converted
from functrace.primitives.reductions import sum_over

_THREADS, _RESIDENT = 128, 4  # of a block, and the blocks on an SM
_MIN_TAPS = 9  # with fewer, a depthwise one is better fused with its neighbours
_MIN_GROUPS = 4  # neighbouring threads must read neighbouring channels
_MAX_PAIRS = 128  # of a channel and a feature in a group; with more, tensor cores are quicker
_MAX_REACH = 64  # of a window along the last axis, whose loop is unrolled
_MAX_RUN, _MAX_REGISTERS = 9, 64  # for a run's values and a row of taps


def suits(job: Convolution) -> bool:
    return (
        job.channels * job.features
        <= (_MAX_PAIRS // 2 if job.x.dtype in dtypes.HALF else _MAX_PAIRS)
        and (job.x.dtype in dtypes.HALF or job.x.dtype == dtypes.float32)
        and job.groups >= _MIN_GROUPS
        and len(job.window) <= 2
        and (job.channels * job.features > 1 or math.prod(job.window) >= _MIN_TAPS)
        and max(job.window[-1] * job.dilations[-1], _MAX_RUN * job.strides[-1]) <= _MAX_REACH
        and job.rows * job.groups * job.features < 1 << 30
    )


@dataclass(frozen=True)
class _Depthwise(CudaKernel):
    name: str
    header: str
    threads: int

    def __repr__(self) -> str:
        return self.name

    def parts(self, layouts: Sequence[Layout | None]) -> list[SourceLaunch]:
        source = self.header + source_file("depthwise.cu")
        geometry = (ceil_div(self.threads, _THREADS),), (_THREADS,)
        return [SourceLaunch(source, self.name, *geometry, range(3), indirect=True)]


def _blocking(job: Convolution) -> tuple[int, int, int]:
    """The features and the places of one thread, and how many such runs each feature has."""
    each_line = ceil_div(job.places[-1], _MAX_RUN)
    run = ceil_div(job.places[-1], each_line)
    fitting = (n for n in (4, 2) if n * (run + job.window[-1]) <= _MAX_REGISTERS)
    runs = job.rows // job.places[-1] * ceil_div(job.places[-1], run)
    return math.gcd(next(fitting, 1), job.groups * job.features), run, runs


def _header(job: Convolution, shares: int) -> str:
    (width, run, _), dtype = _blocking(job), job.x.dtype
    own = {"Element": c_type(dtype), "WIDE": widening(dtype), "THREADS": _THREADS}
    own |= {"RESIDENT": _RESIDENT, "NARROW": f"to_{dtype.name}" * (dtype in dtypes.HALF)}
    return defining({**macros_of(job), **own, "WIDTH": width, "RUN": run, "SHARES": shares})


def forward(job: Convolution, w: Array) -> Array:
    width, _, runs = _blocking(job)
    kernel = _Depthwise("depthwise_forward", _header(job, 0), runs * w.shape[-1] // width)
    type = ArrayType((job.x.shape[0], *job.places, w.shape[-1]), w.dtype)
    return library_call(job.x, w, kernel=kernel, types=(type,))[0]


def kernel_gradient(job: Convolution, y: Array) -> Array:
    width, _, runs = _blocking(job)
    each_share = math.prod(job.window[:-1]) * job.channels * y.shape[-1] // width
    shares = max(min(_RESIDENT * _THREADS * driver.limits().processors // each_share, runs // 2), 1)
    kernel = _Depthwise("depthwise_kernel_gradient", _header(job, shares), shares * each_share)
    type = ArrayType((shares, *job.window, job.channels, y.shape[-1]), dtypes.float32)
    (partial,) = library_call(job.x, y, kernel=kernel, types=(type,))
    return converted(sum_over(partial, [0]), y.dtype)

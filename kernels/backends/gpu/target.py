"""What the passes need to know of any GPU."""

from collections.abc import Callable
from typing import Any

from functrace.kernels.backend import Target
from functrace.kernels.backends.gpu.limits import Limits
from functrace.kernels.backends.gpu.search import kernel_seconds

_MAX_PARTIAL_SUM = 8192  # a block holds a row of partial sums in its registers
_MAX_PLAIN_SUM = 12_000


def _chunk_count(processors: int, rows: int, width: int) -> int:
    """A chunk is a block. A few for each processor fill the device, and are quick to add up."""
    most = 4 * processors
    worthwhile = width <= _MAX_PARTIAL_SUM and rows > most and rows * width > _MAX_PLAIN_SUM
    # However few the terms, computing each may be a row's work, which needs all the processors.
    return min(rows // 4, most) if worthwhile else 0


def gpu_target(limits: Callable[[], Limits], **own: Any) -> Target:
    """`own` has the fields that depend on a back end's libraries and on how it launches."""
    return Target(
        ordered_scatter=False,
        enough_rows=limits().processors,
        max_row_length=1 << 14,
        chunk_count=lambda rows, width: _chunk_count(limits().processors, rows, width),
        storage_cost=lambda type: 24 if type.nbytes <= 1 << 17 else 48 + 8 * type.dtype.itemsize,
        negligible_bytes=1 << 18,
        max_nest_length=8192,
        max_instance_scalars=32,
        max_streaming_instances=1 << 62,
        is_asynchronous=True,
        bandwidth=limits().bandwidth,
        kernel_seconds=lambda kernel: kernel_seconds(kernel, limits()),
        **own,
    )

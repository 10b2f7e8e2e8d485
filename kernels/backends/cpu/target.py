"""The costs and limits that both CPU back ends share."""

from functrace.core import dtypes
from functrace.core.types import ArrayType, ceil_div
from functrace.kernels.backend import Target
from functrace.kernels.ir.scalar import Op
from functrace.primitives.platforms import lowering_for, runs_on

_FLOATS = frozenset([dtypes.float32, dtypes.float64])
_MAX_RUN = 2048  # terms that one accumulator may add serially


def chunk_count(rows: int, width: int, lanes: int = 16) -> int:
    """Enough to spread over any machine and to keep sums accurate, but few beside the rows.

    A sum to one number has an accumulator for each of a vector's `lanes`.
    """
    if rows * width < (1 << 15 if rows <= _MAX_RUN else 1 << 13) or rows < 16:
        return 0
    for_threads = min(32, max(rows // 16, 4))  # the kernel may do much else for each row
    return max(for_threads, ceil_div(rows, _MAX_RUN * (lanes if width == 1 else 1)))


def storage_cost(type: ArrayType) -> int:
    """Little while a few such arrays fit in the cores' own caches."""
    return 8 if type.nbytes <= 1 << 19 else 16 if type.nbytes <= 1 << 20 else 64


CPU_TARGET = Target(
    custom_lowerings={runs_on: lowering_for("cpu")},
    matmul_types=_FLOATS,
    reads_layout=lambda batch, rows, columns, layout: True,
    ordered_scatter=True,
    launch_cost=1024,
    launch_latency=192,  # one instance by itself leaves the rest of a vector idle
    irregular_read_cost=8,
    hoists_scalars=True,
    storage_cost=storage_cost,
    enough_rows=16,
    max_nest_length=4096,
    max_row_length=1 << 15,
    chunk_count=chunk_count,
    max_instance_scalars=64,
    max_streaming_instances=1 << 13,
    functions={("rsqrt", dtype): lambda x: 1 / x.unary(Op.SQRT) for dtype in _FLOATS},
)

"""The interface of a back end: what the passes need to know of it, and what it gives back."""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from functrace.core.devices import Device, Handle, load
from functrace.core.dtypes import DType
from functrace.core.primitive import Primitive
from functrace.core.types import ArrayType
from functrace.kernels.allocator import Pool
from functrace.kernels.ir.loop import Kernel
from functrace.kernels.ir.plan import Layout, Plan
from functrace.kernels.ir.scalar import Node
from functrace.kernels.variants import Variants


class Product(NamedTuple):
    """The sizes of a matmul: `batches` of [m, k] times [k, n]."""

    dtype: DType
    precision: str
    batches: int
    m: int
    n: int
    k: int

    @classmethod
    def of(cls, a: ArrayType, b: ArrayType, precision: str) -> "Product":
        *batch, m, k = a.shape
        return cls(a.dtype, precision, math.prod(batch), m, b.shape[-1], k)


@dataclass(frozen=True, eq=False)
class Target:
    """A back end's capabilities, and its costs and limits, which affect only speed."""

    # The element types that `Matmul` steps may have. Other matmuls become fused kernels.
    matmul_types: Set[DType]
    # Whether a `Matmul` can read an operand (batch, rows, columns, layout) in place.
    # If not, the operand is copied to row-major order first.
    reads_layout: Callable[[tuple[int, ...], int, int, Layout], bool]
    # Whether a kernel with write conflicts runs in grid order. If not, plain stores have none.
    ordered_scatter: bool

    # The cost of one more launch, in scalar operations.
    launch_cost: int
    # Fusion leaves a kernel `enough_rows` grid points, unless each is within `max_row_length`.
    enough_rows: int
    max_row_length: int
    # How many chunks a reduction of (rows, width) over its rows is split into; 0 for a plain one.
    chunk_count: Callable[[int, int], int]
    # A loop runs inside one kernel if an instance has at most this many scalars in any one value.
    max_instance_scalars: int
    # Above this many instances, a loop that streams through memory is better run step by step.
    max_streaming_instances: int
    # How many operations on an element of an array cost as much as storing it and loading it again.
    storage_cost: Callable[[ArrayType], int] = lambda type: 64
    # What a read costs more, in scalar operations, if it has bounds to test or its index divides.
    irregular_read_cost: int = 0
    # Whether a kernel computes a scalar once, and not again in every thread.
    hoists_scalars: bool = False
    # How many more bytes a kernel may load to recompute a value, at no cost worth counting.
    negligible_bytes: int = 256
    # Launch latency, in serial scalar operations.
    launch_latency: int = 1 << 62
    # `max_row_length`, for work that has reductions of its own and enough rows without merging.
    max_nest_length: int = 1 << 62
    # The most arrays that a kernel should use, and that a loop inside one kernel may.
    max_slots: int = 1 << 62
    max_loop_kernel_slots: int = 1 << 62
    # The most operations that a loop inside one kernel may run one after another; 0 for any number.
    max_serial_work: int = 0
    # The most parts in which a batched loop may run, side by side: see `ir.parts`.
    max_parts: int = 1
    # Reuse of scratch buffers up to this size is delayed, so that their steps can overlap.
    late_reuse_bytes: int = 0
    # Whether a `Matmul` can read a left operand (columns, layout) with multi-stride axes.
    reads_nested: Callable[[int, Layout], bool] = lambda columns, layout: False
    # A better way to run a matmul (a, b, precision), or None for the usual ways.
    special_matmul: Callable[[Any, Any, str], Any] = lambda a, b, precision: None
    # The cost model's time for a kernel's best schedule, or infinity if none keeps to the budgets.
    kernel_seconds: Callable[[Kernel], float] | None = None
    launch_seconds: float = 2e-6  # of the least kernel, by that model
    bandwidth: float = 1e12  # of memory, in bytes a second
    # The width of the panels into which to pack a loop-invariant right operand, or 0.
    panel_width: Callable[[Product], int] = lambda product: 0
    # The split-K factor of a matmul.
    split_k: Callable[[Product], int] = lambda product: 1
    # What a matmul loses if its rows are not aligned to 16 bytes, in bytes of memory traffic.
    misalignment_cost: Callable[[Product], int] = lambda product: 0

    # The real element types that programs may have, or None for all. Any other is an error.
    element_types: Set[DType] | None = None
    # Whether code is queued, so that the host must wait to learn which case a branch takes.
    is_asynchronous: bool = False
    # For a primitive, `lower(*operands, **params)` gives an equal result, or None to decline.
    custom_lowerings: Mapping[Primitive, Callable[..., Any]] = field(default_factory=dict)
    # Expansions of maths functions into scalar operations, by name and element type.
    functions: Mapping[tuple[str, DType], Callable[..., Node]] = field(default_factory=dict)

    @property
    def costs(self) -> str:
        """The fields that are plain numbers, for a cache's key."""
        return repr([x for x in vars(self).values() if isinstance(x, (int, float))])


class Code(Protocol):
    """A plan, compiled."""

    @property
    def source(self) -> str: ...

    def run(self, handles: Sequence[Handle], /) -> None:
        """Run or queue it on the memory of the plan's arguments, constants and results."""


class Serializer(NamedTuple):
    """Saves compiled code for the disk cache, where a hit skips the passes."""

    serialize: Callable[[Plan], Any]  # gives what JSON can hold, or None to decline
    deserialize: Callable[[Any], Code]
    cache_key: Callable[[], Sequence[str]]  # all that the saved code depends on besides its plan


@dataclass
class Backend:
    """A code generator and its runtime. Only `pool` and running the code may need the device."""

    target: Callable[[], Target]
    compile: Callable[[Plan], Code]
    pool: Callable[[], Pool]  # for the results
    serializer: Serializer | None = None
    # As `compile`, but from size-generic code, which it finds among the variants or adds to them.
    # It may change the plan, unless it declines with None.
    generic: Callable[[Plan, Variants], Code | None] | None = None
    # The target for such a plan. If results are to have the same bits, it is the usual one.
    generic_target: Callable[[Target], Target] = lambda target: target
    # What `explain` says of how a plan's steps run, by their identities.
    notes: Callable[[Plan], Mapping[int, str]] = lambda plan: {}


def backend_for(device: Device) -> Backend:
    """Back ends load on first use, as they bring in LLVM, Numba or CUDA."""
    return load(device.backend)(device)

"""The parts of a `LibraryKernel` on CUDA: launches of hand-written kernels, and vendor calls.

Both name their memory by position among the step's buffers: the operands, then the results. Each
address is a buffer's start, aligned to 16 bytes; an operand begins `Layout.offset` elements on.
"""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple, cast

import numpy as np

from functrace.core.types import ceil_div
from functrace.kernels.ir.plan import Layout, LibraryCall


class SourceLaunch(NamedTuple):
    """One launch of the `extern "C"` kernel `name`, which `source` defines.

    Each of `arguments` is one parameter: a buffer's position, for a pointer to it, or a NumPy
    scalar of at most 8 bytes, by value. A buffer whose address keeps changing is then copied to and
    from a fixed place. An `indirect` kernel needs no such copy: its source follows the prelude, it
    starts `KERNEL(name, threads, len(arguments))`, and it finds its k-th buffer at
    `SLOT(inputs, k)`, or at `SLOT(outputs, k)` if any thread writes there.
    """

    source: str
    name: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: Sequence[int | np.generic]
    shared_bytes: int = 0
    indirect: bool = False
    options: tuple[str, ...] = ()  # for NVRTC
    is_cooperative: bool = False  # all its blocks must be resident at once
    is_long: bool = False  # as for `driver.Call`


# Queues work on a stream, given the addresses of all the step's buffers and that stream's handle.
Queue = Callable[[Sequence[int], int], None]


class Capture(NamedTuple):
    """A vendor library's work, recorded from a stream into each graph that needs it.

    `prepare` runs before every recording and never during compilation, so it may use the device to
    make handles and plans, which it should cache. The `Queue` that it returns must neither allocate
    nor wait. Buffers whose addresses keep changing are copied to and from fixed places.
    """

    prepare: Callable[[], Queue]
    is_nested: bool = False  # whether it is recorded as a graph of its own


Part = SourceLaunch | Capture


class CudaKernel(abc.ABC):
    """A `LibraryKernel` on CUDA."""

    def reads_layout(self, position: int, layout: Layout) -> bool:
        return False

    @abc.abstractmethod
    def parts(self, layouts: Sequence[Layout | None]) -> Sequence[Part]:
        """What to run, in order, on operands with these layouts. It must not need a GPU."""


@dataclass(frozen=True, eq=False)
class FixedParts(CudaKernel):
    """Steps of a plan that have been merged, and whose layouts are in the source already."""

    launches: Sequence[Part]

    def parts(self, layouts: Sequence[Layout | None]) -> Sequence[Part]:
        return self.launches


@functools.cache
def source_file(name: str) -> str:
    return (resources.files(__package__) / "sources" / name).read_text()


def defining(macros: Mapping[str, object]) -> str:
    spelled = lambda value: int(value) if isinstance(value, bool) else value
    return "".join(f"#define {name} {spelled(value)}\n" for name, value in macros.items())


def parts_of(step: LibraryCall) -> Sequence[Part]:
    return cast(CudaKernel, step.kernel).parts(step.layouts)


def directly_addressed(part: Part, buffer_count: int) -> Sequence[int]:
    """The positions of the buffers whose addresses `part` cannot look up in a table."""
    if isinstance(part, Capture):
        return range(buffer_count)
    return [] if part.indirect else [x for x in part.arguments if isinstance(x, int)]


_FILL = """
KERNEL(fill_with_zeros, 256, 2) {
  char* const to = SLOT(outputs, 0);
  const uint64 size = slots.at[1], thread = blockIdx.x * (uint64)blockDim.x + threadIdx.x;
  if (thread < size / 16) ((int4*)to)[thread] = int4{};
  if (thread < size % 16) to[size - 1 - thread] = 0;
}
"""


def zeroing(position: int, size: int) -> SourceLaunch:
    """Fills the `size` bytes of one buffer."""
    grid, arguments = (ceil_div(size, 16 * 256),), (position, np.uint64(size))
    return SourceLaunch(_FILL, "fill_with_zeros", grid, (256,), arguments, indirect=True)

"""A plan: the steps of a compiled program, in order, on buffers that are statically allocated."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from functrace.core.array import ConcreteArray
from functrace.core.dtypes import DType
from functrace.core.errors import Source
from functrace.core.primitive import Primitive
from functrace.core.program import Equation
from functrace.core.types import ArrayType
from functrace.kernels.ir.loop import Kernel

ALIGNMENT = 256


@dataclass(eq=False)
class Buffer:
    """`size` bytes: the whole of entry `entry` of the call's address table, or, if that is None,
    the scratch memory at `offset`. Buffers that are never live together may overlap."""

    size: int
    entry: int | None = None
    offset: int = 0

    def overlaps(self, other: "Buffer") -> bool:
        if self.entry is not None or other.entry is not None:
            return self.entry == other.entry
        return self.offset < other.offset + other.size and other.offset < self.offset + self.size


@dataclass(frozen=True)
class Origin:
    """Where a step came from, for `explain`. Origins are all equal, as they change no code."""

    # The equations that it computes, in program order.
    equations: Sequence[Equation] = field(default=(), compare=False)
    # For each buffer that it writes: the array's type, and why its readers are not fused.
    results: Mapping[Buffer, tuple[ArrayType, str]] = field(default_factory=dict, compare=False)


class Launch(NamedTuple):
    """Run a kernel with one buffer for each slot."""

    kernel: Kernel
    buffers: Sequence[Buffer]
    origin: Origin = Origin()


class Layout(NamedTuple):
    """The strided layout of a batch of matrices, in elements. Strides are never negative; a batch
    stride may be 0. If `panel` is not 0, column j is column `j % panel` of the matrix that starts
    `j // panel * panel_stride` further on.

    An axis may be nested: its index then has outer digits, each with an (extent, stride) of its
    own, and `row_stride` or `column_stride` is that of the innermost digit.
    """

    offset: int
    batch_strides: tuple[int, ...]
    row_stride: int
    column_stride: int
    panel: int = 0
    panel_stride: int = 0
    outer_rows: tuple[tuple[int, int], ...] = ()
    outer_columns: tuple[tuple[int, int], ...] = ()

    @property
    def strides(self) -> tuple[int, ...]:
        return (*self.batch_strides, self.row_stride, self.column_stride)


class Matmul(NamedTuple):
    """out[*batch, m, n] = a[*batch, m, k] @ b[*batch, k, n], with `out` row-major and overlapping
    neither. Half precision accumulates in float32. No length is 0.

    With several `parts`, `out` has a leading axis, over which it sums to the result: split-K.
    Those of a half-precision matmul are float32.
    """

    dtype: DType
    precision: str
    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    a_layout: Layout
    b_layout: Layout
    buffers: Sequence[Buffer]  # a, b, out
    parts: int = 1
    origin: Origin = Origin()

    @property
    def outline(self) -> Hashable:
        """Equal for matmuls that differ only in where their buffers are."""
        return self._replace(buffers=()), *(buffer.size for buffer in self.buffers)


class HostCall(NamedTuple):
    """Run a primitive's eager implementation on row-major operands, and copy its results out."""

    primitive: Primitive
    params: Mapping[str, Any]
    operand_types: Sequence[ArrayType]
    result_types: Sequence[ArrayType]
    buffers: Sequence[Buffer]  # the operands', then the results'
    source: Source


class LibraryKernel(Protocol):
    """Code that one back end has ready, such as attention. Equal ones are interchangeable.

    For `explain`, one may have a `summary` of what it does, and its number of `operations`.
    """

    def reads_layout(self, position: int, layout: Layout) -> bool:
        """Whether it can read that operand in place. If not, it gets a row-major copy."""


class LibraryCall(NamedTuple):
    """Run a library kernel. Its results are row-major, and overlap no operand."""

    kernel: LibraryKernel
    layouts: Sequence[Layout | None]  # of the operands; None for one with fewer than two axes
    buffers: Sequence[Buffer]  # the operands', then the results'
    source: Source


class Repeat(NamedTuple):
    """Run `body` `count` times. The runner keeps the iteration number, an int64, in `counter`,
    which only the body's steps read."""

    count: int  # type: ignore[assignment]
    counter: Buffer
    body: Sequence["Step"]
    # In size-generic code, a constant that holds the count as an int32, for code that serves any.
    stored_count: Buffer | None = None


class While(NamedTuple):
    """Run `body` for as long as the bool in `flag` is true before an iteration."""

    flag: Buffer
    body: Sequence["Step"]


class Branch(NamedTuple):
    """Run the case that the int32 in `index` numbers."""

    index: Buffer  # type: ignore[assignment]
    cases: Sequence[Sequence["Step"]]


Step = Launch | Matmul | HostCall | LibraryCall | Repeat | While | Branch


def bodies_of(step: Step) -> Sequence[Sequence[Step]]:
    if isinstance(step, Branch):
        return step.cases
    return [step.body] if isinstance(step, (Repeat, While)) else []


def with_bodies(step: Step, bodies: Sequence[Sequence[Step]]) -> Step:
    if isinstance(step, Branch):
        return step._replace(cases=bodies)
    return step._replace(body=bodies[0]) if isinstance(step, (Repeat, While)) else step


def buffers_of(step: Step) -> Sequence[Buffer]:
    """The buffers that a step names itself, those of its bodies aside."""
    if isinstance(step, (Repeat, While, Branch)):
        return [step.counter if isinstance(step, Repeat) else step[0]]
    return step.buffers


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in bodies_of(step):
            yield from all_steps(body)


def uses(step: Step) -> Iterator[tuple[Buffer, bool]]:
    """Each buffer that a step or its bodies use, and whether they write to it."""
    for inner in all_steps([step]):
        if isinstance(inner, Launch):
            yield from zip(inner.buffers, (slot.written for slot in inner.kernel.slots))
        elif isinstance(inner, Matmul):
            yield from zip(inner.buffers, (False, False, True))
        elif isinstance(inner, (LibraryCall, HostCall)):
            operands = inner.layouts if isinstance(inner, LibraryCall) else inner.operand_types
            yield from ((buffer, k >= len(operands)) for k, buffer in enumerate(inner.buffers))
        else:
            yield from ((buffer, True) for buffer in buffers_of(inner))


@dataclass(frozen=True)
class Plan:
    """The address table lists the arguments, then `constants`, then the results.

    A result in `reuses` is written over that donated argument, so both entries hold one address.
    Every address is aligned to its element type, and on a GPU to 16 bytes.
    """

    steps: Sequence[Step]
    argument_types: Sequence[ArrayType]
    constants: Sequence[ConcreteArray]
    result_types: Sequence[ArrayType]
    reuses: Mapping[int, int]
    scratch_size: int

    @property
    def table_size(self) -> int:
        return len(self.argument_types) + len(self.constants) + len(self.result_types)

    @property
    def memory(self) -> dict[str, int]:
        """The bytes that a call holds, by purpose. A result in `reuses` needs none of its own."""
        own = [type for n, type in enumerate(self.result_types) if n not in self.reuses]
        parts = {"arguments": self.argument_types, "constants": self.constants, "results": own}
        sizes = {name: sum(x.nbytes for x in arrays) for name, arrays in parts.items()}  # type: ignore[attr-defined]
        return sizes | {"scratch": self.scratch_size}

    @property
    def launches(self) -> list[Launch]:
        return [step for step in all_steps(self.steps) if isinstance(step, Launch)]

    @property
    def kernels(self) -> list[Kernel]:
        return [launch.kernel for launch in self.launches]

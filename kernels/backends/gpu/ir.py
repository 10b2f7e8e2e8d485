"""The GPU IR: the program of one thread, with explicit indices, barriers and shared memory.

Values are the loop IR's scalar nodes, with the four kinds here besides. A node that is a statement
is computed there, and is known to the end of the enclosing body. Constants, loop variables and the
states and results of carries are never statements. Every decision has been made, so a printer only
spells. Whatever threads exchange values, they all reach the same shuffles and barriers.
"""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from functrace.core.dtypes import DType
from functrace.kernels.ir.loop import Carry, Slot
from functrace.kernels.ir.scalar import LoopVar, Node, Op


class Space(enum.StrEnum):
    GLOBAL, SHARED, PRIVATE = "global", "shared", "private"  # of all, of a block, of a thread


class Memory(NamedTuple):
    """A flat array, aligned to 16 bytes. In global memory, `number` is that of a slot. Others start
    with arbitrary contents, and are numbered apart."""

    space: Space
    number: int
    dtype: DType
    size: int


class Read(Node):
    """`width` adjacent elements from `index` on, or zeros where the mask is false. Its operands are
    (index[, mask]). With a width above 1, only its `Element`s have values, and the index is a
    multiple of the width; the last vector of a slot may then reach past its end, to any values."""

    memory: Memory
    width: int


class Quotients(Node):
    """Correctly rounded float32 quotients, as `Element`s. The operands are the dividends, then as
    many divisors, then their reciprocals: `Call`s named "reciprocal", of a printer's own making.
    Only for devices with `has_exact_fma`."""


class Element(Node):
    """One of the values of its operand."""

    position: int


class Shuffle(Node):
    """Its operand, as the thread of this subgroup whose index is `thread ^ distance` has it."""

    distance: int


class Write(NamedTuple):
    """Store adjacent elements from `index` on, which is a multiple of their number, if `mask`
    holds. With `combine`, each is atomically combined with what is there."""

    memory: Memory
    index: Node  # type: ignore[assignment]
    values: Sequence[Node]
    mask: Node | None = None
    combine: Op | None = None


class For(NamedTuple):
    """`body`, for `variable` from 0 to `count - 1`. With no count, it runs while the first carry, a
    bool, is true. The carries take their `next` values all at once. `unroll` is only a hint."""

    variable: LoopVar
    count: Node | None  # type: ignore[assignment]
    body: Sequence["Statement"]
    carries: Sequence[Carry] = ()
    unroll: int = 1


class If(NamedTuple):
    condition: Node
    body: Sequence["Statement"]


class Barrier(enum.Enum):
    """These threads wait for each other, and then see each other's writes to memory of any space.
    Only a persistent kernel has barriers of the whole grid."""

    SUBGROUP, BLOCK, GRID = range(3)


Statement = Node | Write | For | If | Barrier


@dataclass(frozen=True, eq=False)
class GpuKernel:
    """`body` runs once for each value of `block` and `thread`, whose extents are the geometry."""

    slots: Sequence[Slot]
    memories: Sequence[Memory]  # the shared and the private ones
    block: LoopVar
    thread: LoopVar
    body: Sequence[Statement]
    min_blocks: int = 1  # that one processor must hold at once, which caps the registers


def walk(statements: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement in program order, each loop before its body."""
    for statement in statements:
        yield statement
        if isinstance(statement, (For, If)):
            yield from walk(statement.body)

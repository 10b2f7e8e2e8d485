"""A schedule: which thread runs which part of a kernel, and what it keeps in registers.

A thread group, most often of one thread, runs a tile of grid points, and the iterations of their
loops are distributed over its threads. What a thread handles together are its elements. Their code
is interleaved (unroll-and-jam), so that they share values and vector accesses, and their loads
overlap. Loops that are unrolled fully leave their values in registers, for later loops to reuse.
"""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from functrace.core.dtypes import DType
from functrace.core.types import ceil_div
from functrace.kernels.ir.loop import Kernel, Loop, Statement
from functrace.kernels.ir.scalar import LoopVar, Op

Path = tuple[LoopVar, ...]  # a loop's variable, after those of the loops around it


class Digit(NamedTuple):
    """A mixed-radix digit of a group's number. It adds `digit * stride` tiles to `variable`."""

    variable: LoopVar
    extent: int
    stride: int = 1


class Split(NamedTuple):
    """A block-cyclic distribution of a loop over `threads`, whose indices lie `step` apart. In one
    trip, a thread takes `width` adjacent iterations; and it runs `unroll` trips together."""

    threads: int = 1
    step: int = 1
    width: int = 1
    unroll: int = 1

    def trips(self, extent: int) -> int:
        return ceil_div(extent, self.threads * self.width)


@dataclass(frozen=True)
class Schedule:
    """The bits of a thread's index, from the most significant:

        | rest of its group's number | its rank, in `group_size` | one of `lanes` groups |

    So with one lane a group's threads are adjacent, as suits rows; and with many, adjacent threads
    belong to adjacent groups, as suits columns. Nested loops divide the rank's bits among them.
    """

    statements: Sequence[Statement]  # what a group runs: see `statements_of`
    digits: Sequence[Digit]  # the least significant first
    block: int
    blocks: int  # if they are too few for the groups, each runs a grid-stride loop
    tile: Mapping[LoopVar, int] = field(default_factory=dict)  # adjacent grid points of a group
    unroll: int = 1  # how many tiles, a block apart, a group runs together
    group_size: int = 1
    lanes: int = 1
    splits: Mapping[Path, Split] = field(default_factory=dict)
    share: int = 0  # if not 0, each block takes this many consecutive groups
    min_blocks: int = 1  # that one processor must hold at once, which caps the registers
    in_order: bool = False  # conflicting stores come from one thread, so none need be atomic
    # Conflicting stores of threads this far apart, or a multiple, are first combined by shuffles.
    merge_distance: int = 0
    # The slots that are privatized in shared memory: how stores combine there, and in what type.
    private: Mapping[int, tuple[Op, DType]] = field(default_factory=dict)

    @property
    def key(self) -> Hashable:
        """What tells it from the other schedules of its kernel."""
        threads = self.block, self.blocks, self.group_size, self.lanes, self.min_blocks
        return *threads, self.unroll, *self.digits, *self.tile.items(), *self.splits.values()

    @functools.cached_property
    def groups(self) -> int:
        return math.prod(digit.extent for digit in self.digits)

    @property
    def groups_per_block(self) -> int:
        return self.block // self.group_size

    @property
    def is_jammed(self) -> bool:
        """Whether a thread has several elements."""
        splits = self.splits.values()
        return bool(self.tile) or self.unroll > 1 or any(x.width * x.unroll > 1 for x in splits)

    @property
    def rank_bits(self) -> int:
        """The bits of a thread's index that hold its rank."""
        return (self.group_size - 1) * self.lanes

    @functools.cached_property
    def rounds(self) -> int:
        """The iterations of the grid-stride loop."""
        span = self.groups_per_block * self.unroll
        return (
            ceil_div(self.share, span) if self.share else ceil_div(self.groups, span * self.blocks)
        )

    def __str__(self) -> str:
        parts = [f"{self.blocks:,} blocks of {self.block} threads"]
        if self.digits:
            grid = dict.fromkeys(digit.variable for digit in reversed(self.digits))
            tiled = ", tiled for a transpose" * (len(grid) < len(self.digits))
            parts.append(f"grid {' x '.join(str(v.extent) for v in grid)}{tiled}")
            if self.tile:
                parts.append(f"tiles of {' x '.join(str(self.tile.get(v, 1)) for v in grid)}")
        if self.unroll > 1:
            parts.append(f"unrolled {self.unroll} times")
        if self.group_size > 1:
            apart = f", {self.lanes} apart" * (self.lanes > 1)
            parts.append(f"groups of {self.group_size}{apart}")
        for path, split in self.splits.items():
            extent = path[-1].extent
            how = [f"over {split.threads} threads"] * (split.threads > 1)
            how += [f"in vectors of {split.width}"] * (split.width > 1)
            if split.unroll >= split.trips(extent):
                how.append("in registers")
            elif split.unroll > 1:
                how.append(f"unrolled {split.unroll} times")
            parts += [f"loop of {extent} {', '.join(how)}"] * bool(how)
        parts += ["in order"] * self.in_order
        parts += ["atomics merged in subgroups"] * bool(self.merge_distance)
        parts += ["results in shared memory"] * bool(self.private)
        return "; ".join(parts)


def statements_of(kernel: Kernel, depth: int) -> list[Statement]:
    """What runs at each point of the first `depth` grid variables. The others become loops, so that
    the work of an outer level is not repeated for each inner point."""
    inner = list(kernel.levels[-1])
    for k in reversed(range(depth, len(kernel.grid))):
        inner = [*kernel.levels[k], Loop(kernel.grid[k], inner)]
    return [s for level in kernel.levels[:depth] for s in level] + inner

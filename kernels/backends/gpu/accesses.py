"""Loads and stores for all of a thread's elements at once: as vectors, and with fewer atomics."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from functrace.core import dtypes
from functrace.kernels.backends.gpu.builder import AnySize, Builder
from functrace.kernels.backends.gpu.ir import Memory, Space
from functrace.kernels.ir.scalar import Index, Node, Op


class Update(NamedTuple):
    index: Index  # type: ignore[assignment]
    value: Node
    mask: Node


def widest_vector(strides: Iterable[int], itemsize: int, vector_bytes: int) -> int:
    """The alignment, in elements, of any sum of multiples of these strides."""
    return math.gcd(*strides, max(vector_bytes // itemsize, 1))


def cover(offsets: Iterable[int], widest: int) -> list[tuple[int, int]]:
    """The (start, width) of few aligned vectors that hold these offsets, and little else."""
    vectors = []
    for _, run in itertools.groupby(sorted(set(offsets)), lambda offset: offset // widest):
        some = list(run)
        width = 1 << (some[0] ^ some[-1]).bit_length()
        vectors.append((some[0] // width * width, width))
    return vectors


def _widest(builder: Builder, memory: Memory, index: Index) -> int:
    strides = (k for _, k in index.terms)
    return widest_vector(strides, memory.dtype.itemsize, builder.limits.vector_bytes)


def load(builder: Builder, memory: Memory, indices: Sequence[Index], key: object) -> list[Node]:
    """The elements at these indices. Outside the memory they are 0, save within its last vector."""
    offsets: dict[Index, list[int]] = {}
    for index in indices:
        offsets.setdefault(Index(0, index.terms), []).append(index.constant)
    found: dict[Index, Node] = {}
    is_padded = isinstance(memory.size, AnySize)
    for base, wanted in offsets.items():
        for start, width in cover(wanted, _widest(builder, memory, base)):
            node = builder.graph.as_node(base.shifted(start))
            is_inside = is_padded or node.low >= 0 and node.high < memory.size
            mask = builder.true if is_inside else (node >= 0) & (node < memory.size)
            if mask.is_const(False):
                values = [builder.graph.const(0, memory.dtype)] * width
            else:
                values = builder.read(memory, node, width, mask, key)
            found.update((base.shifted(start + k), x) for k, x in enumerate(values))
    return [found[index] for index in indices]


def _vectors(
    builder: Builder, memory: Memory, updates: Sequence[Update], widths: Sequence[int]
) -> list[list[Update]]:
    """The updates in aligned runs. Those at one index stay apart, and in their order."""
    waiting: dict[Index, list[Update]] = {}
    for update in updates:
        waiting.setdefault(update.index, []).append(update)
    runs = []
    for index in sorted((update.index for update in updates), key=lambda index: index.constant):
        widest = math.gcd(_widest(builder, memory, index), index.constant)
        for width in widths if waiting[index] else ():
            if width <= widest and all(waiting.get(index.shifted(k)) for k in range(width)):
                runs.append([waiting[index.shifted(k)].pop(0) for k in range(width)])
                break
    return runs


def _write(builder: Builder, memory: Memory, run: Sequence[Update], atomically: Op | None) -> None:
    whole, as_node = builder.true, builder.graph.as_node
    masks = dict.fromkeys(update.mask for update in run)
    for mask in masks:
        whole = whole & mask
    builder.write(memory, as_node(run[0].index), [x.value for x in run], whole, atomically)
    for index, value, mask in run if len(masks) > 1 else ():
        builder.write(memory, as_node(index), [value], mask & ~whole, atomically)


def store(builder: Builder, memory: Memory, updates: Sequence[Update], op: Op | None) -> None:
    """Plain stores. With `op`, they read and combine first, so no two may hit one element."""
    runs = _vectors(
        builder, memory, updates if op else list(dict.fromkeys(updates)), (16, 8, 4, 2, 1)
    )
    for run in runs if op else ():
        is_updated = functools.reduce(operator.or_, dict.fromkeys(x.mask for x in run))
        before = builder.read(memory, builder.graph.as_node(run[0].index), len(run), is_updated)
        run[:] = [x._replace(value=builder.combined(op, y, x.value)) for x, y in zip(run, before)]  # type: ignore[arg-type]
    for run in runs:
        _write(builder, memory, run, None)


def _merged_in_thread(builder: Builder, updates: list[Update], op: Op, apart: int) -> None:
    """Each update takes over the one `apart` before it, where both hit one element."""
    for k in range(apart, len(updates)):
        earlier, later = updates[k - apart], updates[k]
        if earlier.index.constant == later.index.constant:
            a, b = (builder.graph.as_node(Index(0, x.index.terms)) for x in (earlier, later))
            same = a.equals(b) & earlier.mask & later.mask
            total = builder.combined(op, earlier.value, later.value)
            updates[k] = later._replace(value=same.choose(total, later.value))
            updates[k - apart] = earlier._replace(mask=earlier.mask & ~same)


def _merged_in_subgroup(builder: Builder, run: list[Update], op: Op, distance: int) -> list[Update]:
    """Of two threads that hit the same elements, the lower one takes over the other's update."""
    values = [update.value for update in run]
    place = run[0].mask.choose(builder.graph.as_node(run[0].index), -1)
    while distance < builder.limits.subgroup:
        same = builder.shuffle(place, distance).equals(place)
        values = [
            same.choose(builder.combined(op, x, builder.shuffle(x, distance)), x) for x in values
        ]
        place = (same & ~builder.is_first(distance)).choose(-1, place)
        distance *= 2
    return [Update(update.index, x, place >= 0) for update, x in zip(run, values)]


def store_atomically(
    builder: Builder, memory: Memory, updates: list[Update], op: Op, apart: int, distance: int
) -> None:
    """Sorted or clustered indices would queue at one address. So updates that lie `apart` in the
    list, and then in threads that lie `distance` apart, are combined first; unless those are 0."""
    if apart:
        _merged_in_thread(builder, updates, op, apart)
    kind = memory.space, memory.dtype, op
    has_vectors = builder.limits.has_vector_atomics and kind == (
        Space.GLOBAL,
        dtypes.float32,
        Op.ADD,
    )
    for run in _vectors(builder, memory, updates, (4, 1) if has_vectors else (1,)):
        if distance and len({update.mask for update in run}) == 1:
            run = _merged_in_subgroup(builder, run, op, distance)
        _write(builder, memory, run, op)

"""From one layout of an array to another: the collectives, and the bytes that they send."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.axes import Pattern
from functrace.core.types import ArrayType, Shape
from functrace.primitives.collectives import collective
from functrace.primitives.indexed import gather
from functrace.primitives.movement import (
    concatenated,
    move_axis,
    permuted,
    replaced,
    reshaped,
    slice_axis,
)
from functrace.primitives.pointwise import select
from functrace.primitives.reductions import reduced
from functrace.transforms.sharding.halos import shifted, taken
from functrace.transforms.sharding.layouts import SUM, Grid, Layout, Partial, Split, neutral, placed
from functrace.transforms.sharding.traffic import sent_fraction


class Move(NamedTuple):
    """`op` is that of a collective over `axes`, "shift" for a halo, or one that sends nothing:
    "slice" splits a whole value, and "spread" makes it partial."""

    op: str
    axes: tuple[int, ...]
    result: Layout


def _is_even(x: object) -> bool:
    return type(x) is Split and not x.ragged


def _can_exchange(grid: Grid, first: Layout, second: Layout) -> bool:
    """Whether the splits of both layouts are different digits of the same index."""
    extra = tuple(None if old == new else new for old, new in zip(first, second))
    return Grid((), grid.sizes * 2).is_consistent(first + extra)


def _joint(grid: Grid, op: str, axes: Iterable[int], now: Layout, target: Layout) -> Move | None:
    """One move to the target's splits, on as many of these axes as can take part."""
    chosen, result = list[int](), now
    for axis in axes:
        if _can_exchange(grid, now, tried := placed(result, [axis], [target[axis]])):
            chosen, result = [*chosen, axis], tried
    return Move(op, tuple(chosen), result) if chosen else None


def _matching(grid: Grid, axes: Sequence[int], now: Layout, target: Layout) -> list[int] | None:
    """For each axis, the one whose job it takes over, if the layouts differ only by that."""
    left, found = list(axes), []
    for axis in axes:
        same = (a for a in left if now[a] == target[axis] and grid.sizes[a] == grid.sizes[axis])
        if (other := next(same, None)) is None or type(now[other]) is Partial:
            return None
        left.remove(other)
        found.append(other)
    return found


def _detour(grid: Grid, shape: Shape, axis: int, now: Layout, target: Layout) -> Move | None:
    """Between splits that overlap, two all-to-alls send less than a gather among many members."""
    old, new, size = now[axis], target[axis], grid.sizes[axis]
    if size < 3 or type(old) is not Split or type(new) is not Split or old.ragged or new.ragged:
        return None
    for dim, length in enumerate(shape):
        splits = [x for x in (*now, *target) if type(x) is Split and x.dim == dim]
        common = math.gcd(length, *(x.stride for x in splits))
        through = placed(now, [axis], [Split(dim, common // size)])
        ends = now, placed(now, [axis], [new])
        if common and not common % size and all(_can_exchange(grid, x, through) for x in ends):
            return Move("swap", (axis,), through)
    return None


def _drift(grid: Grid, shape: Shape, axis: int, now: Layout, target: Layout) -> float | None:
    """If one window can become the other by a halo: its length, as a part of the stride."""
    old, new, size = now[axis], target[axis], grid.sizes[axis]
    if type(old) is not Split or type(new) is not Split or old.dim != new.dim:
        return None
    are_windows = all(x.ragged or x.stride * size == shape[x.dim] for x in (old, new))
    is_alone = all(len(grid.splits(layout, old.dim)) == 1 for layout in (now, target))
    drift = abs(new.stride - old.stride) * (size - 1) / old.stride
    return drift if are_windows and is_alone and drift <= 1 else None


def _next_move(grid: Grid, shape: Shape, now: Layout, target: Layout) -> Move:
    """Moves that shrink the array come first, so that the others send less."""
    axes = [axis for axis, pair in enumerate(zip(now, target)) if pair[0] != pair[1]]
    if _matching(grid, axes, now, target):
        return Move("permute", tuple(axes), target)
    whole, cut = ([a for a in axes if type(now[a]) is kind] for kind in (type(None), Split))
    slicing = [a for a in whole if type(target[a]) is Split]
    ragged = [a for a in slicing if not _is_even(target[a])]
    if move := _joint(grid, "slice", (a for a in slicing if a not in ragged), now, target):
        return move
    if move := next(filter(None, (_joint(grid, "slice", [a], now, target) for a in ragged)), None):
        return move
    summed = (a for a in axes if now[a] == SUM and _is_even(target[a]))
    if move := _joint(grid, "scatter", summed, now, target):
        return move
    if partial := [a for a in axes if type(now[a]) is Partial]:
        alike = tuple(a for a in partial if now[a] == now[partial[0]])
        return Move("sum", alike, placed(now, alike, itertools.repeat(None)))
    for axis in cut:
        if _drift(grid, shape, axis, now, target) is not None:
            return Move("shift", (axis,), placed(now, [axis], [target[axis]]))
    moving = [a for a in cut if _is_even(now[a]) and _is_even(target[a])]
    if move := _joint(grid, "swap", moving, now, target):
        return move
    if move := next(filter(None, (_detour(grid, shape, a, now, target) for a in moving)), None):
        return move
    if cut:
        ended = [a for a in cut if a not in moving and _is_even(now[a])] or cut[:1]
        return Move("gather", tuple(ended), placed(now, ended, itertools.repeat(None)))
    return Move("spread", tuple(axes), target)


@functools.lru_cache(4096)
def route(grid: Grid, shape: Shape, source: Layout, target: Layout) -> tuple[Move, ...]:
    moves = []
    while source != target:
        moves.append(_next_move(grid, shape, source, target))
        source = moves[-1].result
    return tuple(moves)


@functools.lru_cache(4096)
def bytes_sent(grid: Grid, type: ArrayType, source: Layout, target: Layout) -> float:
    """By each device."""
    total = 0.0
    for op, axes, result in route(grid, type.shape, source, target):
        held = grid.local_type(type, source).nbytes
        if op == "shift":
            total += held * (_drift(grid, type.shape, axes[0], source, result) or 0)
        elif op not in ("slice", "spread"):
            total += held * sent_fraction(op, grid.named(axes).size)
        source = result
    return total


def _digits(
    grid: Grid, shape: Shape, fine: Layout, axes: Sequence[int]
) -> tuple[list[int], list[int]]:
    """The lengths that show the digits of `axes` in a local array that they do not split yet, and
    the order of them that puts those digits first."""
    lengths: list[int] = []
    places = {}
    for dim, above in enumerate(shape):
        run, splits = 1, grid.splits(fine, dim)
        if not any(axis in axes for axis, _ in splits):
            above, splits = grid.local_shape(shape, fine)[dim], []
        for axis, split in splits:
            run, above = run * above // (split.stride * grid.sizes[axis]), split.stride
            if axis in axes:
                places[axis] = len(lengths) + 1
                lengths, run = [*lengths, run, grid.sizes[axis]], 1
        lengths.append(run * above)
    first = [places[axis] for axis in axes]
    return lengths, first + [place for place in range(len(lengths)) if place not in first]


def _dealt(x: Array, grid: Grid, shape: Shape, fine: Layout, axes: Sequence[int]) -> Array:
    """`x` as a stack of the parts that the members of `axes` hold in the layout `fine`."""
    lengths, order = _digits(grid, shape, fine, axes)
    parts = permuted(reshaped(x, lengths), order)
    return reshaped(parts, (grid.named(axes).size, *grid.local_shape(shape, fine)))


def _joined(parts: Array, grid: Grid, shape: Shape, fine: Layout, axes: Sequence[int]) -> Array:
    """The inverse of `_dealt`."""
    lengths, order = _digits(grid, shape, fine, axes)
    parts = reshaped(parts, [lengths[place] for place in order])
    x = permuted(parts, sorted(range(len(order)), key=order.__getitem__))
    return reshaped(x, grid.local_shape(shape, placed(fine, axes, itertools.repeat(None))))


def _joined_windows(parts: Array, split: Split, length: int) -> Array:
    count, shape, dim = parts.shape[0], parts.shape[1:], split.dim
    last = reshaped(slice_axis(parts, 0, count - 1, count), shape)
    if length <= split.stride:
        return reshaped(slice_axis(parts, 0, 0, 1), shape)
    others = slice_axis(slice_axis(parts, 0, 0, count - 1), dim + 1, 0, split.stride)
    others = reshaped(move_axis(others, 0, dim), replaced(shape, dim, (count - 1) * split.stride))
    return slice_axis(concatenated([others, last], dim), dim, 0, length)


def _reduced(x: Array, grid: Grid, axes: Sequence[int], op: str) -> Array:
    patterns = {"add": "sum", "max": "max", "min": "min"}
    patterns |= {"or": "max", "and": "min"} if x.dtype == dtypes.bool_ else {}
    (found,) = collective([x], grid.named(axes), Pattern(patterns.get(op, "gather")))
    return found if op in patterns else reduced(found, op, [0])


def _permuted(x: Array, grid: Grid, axes: Sequence[int], now: Layout, target: Layout) -> Array:
    matching = _matching(grid, axes, now, target)
    assert matching
    members = list(itertools.product(*(range(grid.sizes[axis]) for axis in axes)))
    numbers = {member: number for number, member in enumerate(members)}
    pairs = ((numbers[m], numbers[tuple(m[axes.index(a)] for a in matching)]) for m in members)
    return collective([x], grid.named(axes), Pattern("permute", pairs=tuple(pairs)))[0]


def _moved(x: Array, grid: Grid, shape: Shape, now: Layout, move: Move) -> Array:
    op, axes, new = move
    old_first, new_first = now[axes[0]], new[axes[0]]
    send = lambda y: collective([y], grid.named(axes), Pattern(op))[0]
    if op == "slice" and type(new_first) is Split and new_first.ragged:
        return taken(x, new_first.dim, grid.global_positions(shape, new, new_first.dim))
    if op == "shift":
        assert type(old_first) is Split and type(new_first) is Split
        return shifted(x, grid, axes[0], old_first, new_first, shape[old_first.dim])
    if op == "slice":
        return gather(_dealt(x, grid, shape, new, axes), grid.member(axes))
    if op == "scatter":
        return send(_dealt(x, grid, shape, new, axes))
    if op == "gather" and type(old_first) is Split and old_first.ragged:
        return _joined_windows(send(x), old_first, shape[old_first.dim])
    if op == "gather":
        return _joined(send(x), grid, shape, now, axes)
    if op == "swap":  # each part is split both ways, as if by twice as many mesh axes
        twice, count = Grid(grid.names * 2, grid.sizes * 2), len(now)
        both = now + placed(grid.whole, axes, [new[axis] for axis in axes])
        parts = send(_dealt(x, twice, shape, both, [axis + count for axis in axes]))
        return _joined(parts, twice, shape, both, axes)
    if op == "permute":
        return _permuted(x, grid, axes, now, new)
    if op == "sum":
        assert type(old_first) is Partial
        return _reduced(x, grid, axes, old_first.op)
    assert type(new_first) is Partial
    return select(grid.member(axes) == 0, x, neutral(x, new_first.op))


def resharded(x: Array, grid: Grid, shape: Shape, source: Layout, target: Layout) -> Array:
    """This device's part of an array of this `shape`, in another layout."""
    for move in route(grid, shape, source, target):
        x, source = _moved(x, grid, shape, source, move), move.result
    return x


def nearest(grid: Grid, type: ArrayType, copies: Iterable[Layout], target: Layout) -> Layout:
    """The copy from which `target` is reached most cheaply."""
    return min(copies, key=lambda x: (bytes_sent(grid, type, x, target), x != target))


def settled(grid: Grid, made: Layout, wanted: Sequence[Layout]) -> Layout:
    """The layout in which to finish a partial value, once for all its readers."""
    if Partial not in map(type, made):
        return made
    if len({*wanted}) == 1:
        return wanted[0]
    result = made
    for axis, own in enumerate(made):
        if type(own) is Partial:
            asked = {layout[axis] for layout in wanted}
            tried = placed(result, [axis], asked if len(asked) == 1 else [None])
            result = tried if grid.is_consistent(tried) else placed(result, [axis], [None])
    return result


def bytes_to_serve(grid: Grid, type: ArrayType, made: Layout, wanted: Sequence[Layout]) -> float:
    """What each device sends so that a value is there in all the `wanted` layouts."""
    copies, total = [made], 0.0
    for target in [settled(grid, made, wanted), *wanted] if wanted else ():
        if target not in copies:
            total += bytes_sent(grid, type, nearest(grid, type, copies, target), target)
            copies.append(target)
    return total

"""Ragged splits: fetching the neighbours' elements that a shift, a pad or a window reads."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from functrace.core.array import Array
from functrace.core.axes import Pattern
from functrace.core.primitive import Primitive
from functrace.primitives import movement
from functrace.primitives.collectives import collective
from functrace.primitives.indexed import gather
from functrace.primitives.movement import (
    broadcast_to,
    concatenated,
    move_axis,
    pad_axis,
    replaced,
    reshaped,
    slice_axis,
    zeros,
)
from functrace.primitives.pointwise import select
from functrace.transforms.sharding.layouts import Grid, Partial, Split, neutral, placed
from functrace.transforms.sharding.nests import Nest


def window(x: Array, grid: Grid, axis: int, split: Split, start: int, stop: int) -> Array:
    """The elements from `start` to `stop`, counted from this device's first along `split.dim`."""
    dim, stride, size, held = split.dim, split.stride, grid.sizes[axis], x.shape[split.dim]
    parts = []
    while start < stop:
        away = start // stride if start < 0 else max(0, (start - held) // stride + 1)
        first = start - away * stride
        end = 0 if first < 0 else stride if away < 0 and first >= held else held
        end = min(min(end, stride) if away < 0 else end, first + stop - start)
        if 0 <= first < held and abs(away) < size:
            part = slice_axis(x, dim, first, end)
            pairs = tuple((k + away, k) for k in range(size) if 0 <= k + away < size)
            if away:
                (part,) = collective([part], grid.named([axis]), Pattern("permute", pairs=pairs))
        else:  # it is outside the array for every device
            part = zeros(x.type.with_shape(replaced(x.shape, dim, end - first)))
        parts.append(part)
        start += end - first
    return concatenated(parts, dim)


def taken(x: Array, dim: int, positions: Array) -> Array:
    return move_axis(gather(move_axis(x, dim, 0), positions), 0, dim)


def shifted(x: Array, grid: Grid, axis: int, old: Split, new: Split, length: int) -> Array:
    """From one stride to a similar one. How far the window moves depends on the device."""
    layout = placed(grid.whole, [axis], [new._replace(dim=0)])
    positions = grid.global_positions((length,), layout, 0)
    drift = (new.stride - old.stride) * (grid.sizes[axis] - 1)
    x = window(x, grid, axis, old, min(drift, 0), max(drift, 0) + positions.size)
    first = grid.member([axis], positions.dtype) * old.stride + min(drift, 0)
    return taken(x, old.dim, positions - first)


def _along(line: Array, dim: int, rank: int) -> Array:
    return reshaped(line, (line.size, *[1] * (rank - dim - 1)))


class Sliding:
    """One loop of an equation that is split raggedly along one mesh axis."""

    def __init__(self, grid: Grid, axis: int, nest: Nest, choice: Split) -> None:
        self.grid, self.axis, self.nest, self.loop = grid, axis, nest, choice.dim
        self.placements = nest.placements(choice, grid.sizes[axis]) or ()
        self.stride, self.extent = choice.stride, nest.extents[choice.dim]
        layout = placed(grid.whole, [axis], [choice._replace(dim=0)])
        self.counters = grid.global_positions((self.extent,), layout, 0)

    def operand(self, number: int, x: Array) -> Array:
        """What this device's passes of the loop read of an operand."""
        if type(split := self.placements[number]) is not Split:
            return x
        index, count = self.nest.ports[number].point[split.dim], self.counters.size
        reach = sum(
            k * ((count if i == self.loop else self.nest.extents[i]) - 1) for i, k in index.terms
        )
        first, last = math.floor(index.constant), math.floor(index.constant + reach)
        x = window(x, self.grid, self.axis, split, first, last + 1)
        size, partial = self.grid.sizes[self.axis], self.placements[-1]
        if type(partial) is not Partial or self.extent == self.stride * size:
            return x
        # A reduction must count each element once, and nothing beyond the end.
        member = self.grid.member([self.axis], self.counters.dtype)
        is_own = (self.counters < (member + 1) * self.stride) | (member == size - 1)
        is_own = _along(is_own & (self.counters < self.extent), split.dim, x.ndim)
        return select(is_own, x, neutral(x, partial.op))

    def applied(
        self, primitive: Primitive, operands: Sequence[Array], params: Mapping[str, Any]
    ) -> tuple[list[Array], Mapping[str, Any]]:
        """The operands and parameters with which `primitive` need no longer shift the loop."""
        found, dim = list(itertools.starmap(self.operand, enumerate(operands))), self.loop
        if primitive is movement.slice_:
            return found, {**params, "starts": replaced(params["starts"], dim, 0)}
        if primitive is movement.pad:
            before, after, gap = params["padding"][dim]
            (x,), place = found, _along(self.counters, dim, found[0].ndim)
            if gap:
                start = -before % (gap + 1)
                x = slice_axis(pad_axis(x, dim, 0, gap, gap), dim, start, start + len(place))
            if before or after:
                inside = (place >= before) & (place < self.extent - after)
                x = select(inside, x, zeros(x.type.with_shape(())))
            return [x], {"padding": replaced(params["padding"], dim, (0, 0, 0))}
        if primitive is movement.concat and params["axis"] == dim:
            (x, *others), place = found, _along(self.counters, dim, found[0].ndim)
            starts = itertools.accumulate(port.shape[dim] for port in self.nest.ports)
            for start, part in zip(starts, others):
                x = select(place < start, x, part)
            return [broadcast_to(x, replaced(x.shape, dim, self.counters.size))], params
        return found, params

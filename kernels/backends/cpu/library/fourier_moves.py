"""Moving a block of lines between an array and the workspace, where each has a lane."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from functrace.core.dtypes import DType
from functrace.kernels.backends.cpu.library.butterflies import Pair, Vectors
from functrace.kernels.backends.cpu.library.microkernels import lanes_of
from functrace.kernels.backends.cpu.library.routines import routine
from functrace.kernels.backends.cpu.llvm.builder import Function, Value, constant
from functrace.kernels.backends.cpu.llvm.instructions import element_of

# "folded" lines are the first columns of a real line's spectrum as a matrix. Only half of that is
# stored, so their later elements are the conjugates of the mirror images.
Order = Literal["rows", "columns", "folded"]


class Side(NamedTuple):
    """One matrix of the operand or of the result. An element has 1 or 2 `parts`."""

    order: Order
    lines: int
    length: int
    parts: int
    step: int = 1  # in the workspace, the vectors from one of a line's numbers to the next
    whole: int = 0  # the length of the real line, if "folded"

    @property
    def size(self) -> int:
        is_folded = self.order == "folded"
        return self.parts * (self.whole // 2 + 1 if is_folded else self.lines * self.length)

    @property
    def strides(self) -> tuple[int, int]:
        """From one element to the next, and from one line to the next."""
        if self.order == "rows":
            return self.parts, self.parts * self.length
        return self.parts * (
            self.whole // self.length if self.order == "folded" else self.lines
        ), self.parts


def _scaled(f: Function, x: Value, scale: Value) -> Value:
    """Adding 0 leaves no negative zero, which would flip the angle of a negative real number."""
    return f.intrinsic("fma", x, f.splat(scale, x.lanes), constant(0, x.element, x.lanes))


@routine
def _transpose(name: str, dtype: DType) -> Function:
    """Move `count` numbers of each line, in square blocks. Each side has an address, the distance
    between the vectors of a block, and how far a block moves for each number."""
    element, lanes = element_of(dtype), lanes_of(dtype)
    f = Function(name, ("ptr", "i64", "i64") * 2 + ("i64", element))
    source, target, (count, scale) = f.arguments[:3], f.arguments[3:6], f.arguments[6:]
    last, scale = f.binary("sub", count, lanes), f.splat(scale, lanes)

    def block(first: Value) -> None:
        def places(start: Value, stride: Value, advance: Value) -> list[Value]:
            found = [f.at(start, element, f.binary("mul", f.least(first, last), advance))]
            for _ in range(lanes - 1):
                found.append(f.at(found[-1], element, stride))
            return found

        rows = [_scaled(f, f.load(place, element, lanes), scale) for place in places(*source)]
        for place, column in zip(places(*target), f.transposed(rows)):
            f.store(place, column)

    f.loop(0, count, lanes, block)
    return f


class Move(NamedTuple):
    """Of a few adjacent blocks. With a `scale`, it goes out of the workspace."""

    v: Vectors
    side: Side
    matrix: Value
    # Runs a body for each block, on the number of its first line and its place in the workspace.
    blocks: Callable[[Callable[[Value, Value], object]], object]
    scale: float | None = None

    def emit(self) -> None:
        v, side = self.v, self.side
        is_folded = side.order == "folded"
        if is_folded and self.scale is not None:
            self.blocks(self._make_ends_real)
        is_short = side.order == "rows" and side.length * side.parts < v.lanes
        is_narrow = side.lines < v.lanes or is_short
        if side.order == "rows" and not is_narrow:
            self.blocks(self._along_rows)
            return
        move = self._one_by_one if is_narrow else self._across_columns
        direct = (side.length + 1) // 2 if is_folded else side.length
        move(0, direct, False)
        if direct < side.length:
            move(direct, side.length, True)
        if is_folded and self.scale is None:
            self.blocks(self._make_ends_real)

    def _along_rows(self, first: Value, area: Value) -> None:
        v, side, count = self.v, self.side, self.side.length * self.side.parts
        outside = self._outside(constant(0), first, False), count, 1
        inside = area, side.step * v.lanes, side.step * v.lanes
        ends = (*outside, *inside) if self.scale is None else (*inside, *outside)
        v.f.call(_transpose(v.dtype), *ends, count, self._factor(False))

    def _factor(self, negated: bool) -> Value:
        scale = float(self.v.dtype.type(1 if self.scale is None else self.scale))
        return constant(-scale if negated else scale, self.v.scalar)

    def _outside(self, k: Value, line: Value, mirrored: bool) -> Value:
        f = self.v.f
        at = f.affine(*zip((k, line), self.side.strides))
        at = f.binary("sub", 2 * self.side.whole, at) if mirrored else at
        return f.at(self.matrix, self.v.scalar, at)

    def _adjusted(self, x: Value, negated: bool = False) -> Value:
        is_plain = self.scale is None and not negated
        return x if is_plain else _scaled(self.v.f, x, self._factor(negated))

    def _copy(self, outside: Value, inside: Value, lanes: int, negated: bool = False) -> None:
        f = self.v.f
        source, target = (outside, inside) if self.scale is None else (inside, outside)
        f.store(target, self._adjusted(f.load(source, self.v.scalar, lanes), negated))

    def _one_by_one(self, start: int, stop: int, mirrored: bool) -> None:
        v, f, side = self.v, self.v.f, self.side

        def move(first: Value, area: Value, lane: Value, k: Value) -> None:
            outside = self._outside(k, f.binary("add", first, lane), mirrored)
            at = f.affine((k, side.parts * side.step * v.lanes), (lane, 1))
            inside = f.at(area, v.scalar, at)
            for part in range(side.parts):
                places = f.at(outside, v.scalar, part), f.at(inside, v.vector, part)
                self._copy(*places, 0, mirrored and part == 1)

        in_lane = lambda *where: f.loop(start, stop, 1, partial(move, *where))
        lanes = min(side.lines, v.lanes)
        self.blocks(lambda *block: f.loop(0, lanes, 1, partial(in_lane, *block)))

    def _across_columns(self, start: int, stop: int, mirrored: bool) -> None:
        v, f = self.v, self.v.f
        lanes = range(v.lanes)[:: -1 if mirrored else 1]

        def move(k: Value, first: Value, area: Value) -> None:
            outside = self._outside(k, f.affine((first, 1), offset=lanes[0]), mirrored)
            if self.side.parts == 1:
                inside = f.at(area, v.vector, f.affine((k, self.side.step)))
                self._copy(outside, inside, v.lanes)
            elif self.scale is None:
                low, high = v.load(outside)
                re, im = (f.shuffle(low, [2 * i + part for i in lanes], high) for part in (0, 1))
                v.store(area, k, Pair(re, self._adjusted(im, mirrored)))
            else:
                re, im = map(self._adjusted, v.load(area, k), (False, mirrored))
                f.store(outside, f.shuffle(re, [i + at for i in lanes for at in (0, v.lanes)], im))

        f.loop(start, stop, 1, lambda k: self.blocks(partial(move, k)))

    def _make_ends_real(self, first: Value, area: Value) -> None:
        """The terms of a spectrum that are their own mirror images."""
        v, f, whole = self.v, self.v.f, self.side.whole
        for place in (0,) if whole % 2 else (0, whole // 2):
            k, line = divmod(place, whole // self.side.length)
            lane = f.binary("sub", line, first)
            with f.when(f.binary("icmp ult", lane, v.lanes)):
                at = f.binary("add", lane, (2 * k + 1) * v.lanes)
                f.store(f.at(area, v.scalar, at), constant(0, v.scalar))

"""Heap-based top-k: the indices of the smallest elements of each row, in order.

It serves `top_k`, and sorts rows too short to repay a call to NumPy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import DType
from functrace.core.types import ArrayType
from functrace.kernels.backends.cpu.llvm.builder import Function, Integer, Value, constant, integer
from functrace.kernels.backends.cpu.threads.pool import TaskFunction, task_function
from functrace.kernels.ir.plan import Layout
from functrace.kernels.ir.primitives import library_call
from functrace.primitives.movement import move_axis
from functrace.primitives.pointwise import converted
from functrace.primitives.reductions import MAX_COUNTED_SORT, arg_least, argsort, ordered_bits

_MAX_HEAP = {4: 512, 8: 1 << 14}  # by the size of a key; NumPy has vector code for short keys
_BLOCK = 32  # keys that one comparison can pass over


class _Heap:
    """A max-heap. Each item has a key in its high bits, and that key's index in its low bits."""

    def __init__(self, f: Function, bits: int) -> None:
        self.f, self.bits, self.key, self.item = f, bits, f"i{bits}", f"i{2 * bits}"

    def __getitem__(self, at: Integer) -> Value:
        return self.f.load(self.f.at(self.f.arguments[3], self.item, at), self.item)

    def __setitem__(self, at: Integer, item: Value) -> None:
        self.f.store(self.f.at(self.f.arguments[3], self.item, at), item)

    def item_at(self, row: Value, place: Value) -> Value:
        f = self.f
        key = f.cast("zext", f.load(f.at(row, self.key, place), self.key), self.item)
        low = place if self.item == "i64" else f.cast("zext", place, self.item)
        return f.binary("or", f.binary("shl", key, self.bits), low)

    def sink(self, item: Value, at: Integer, size: Integer) -> None:
        """Put `item` at `at`, or as far below it as the order requires."""
        f, last = self.f, self.f.binary("sub", size, 1)

        def step(at: Value) -> tuple[Value, list[Value]]:
            first = f.affine((at, 2), offset=1)
            left, right = f.least(first, last), f.least(f.binary("add", first, 1), last)
            child = f.select(f.binary("icmp ugt", self[right], self[left]), right, left)
            rises = f.binary("icmp ugt", greater := self[child], item)
            rises = f.binary("and", rises, f.binary("icmp sle", first, last))
            self[at] = f.select(rises, greater, item)
            return rises, [child]

        f.iterate([integer(at)], step)


@dataclass(frozen=True)
class _Selection:
    keys: ArrayType
    count: int

    def reads_layout(self, position: int, layout: Layout) -> bool:
        return False

    def emit(self, name: str, layouts: Sequence[Layout | None]) -> TaskFunction:
        f, count, length = task_function(name), self.count, self.keys.shape[-1]
        heap = _Heap(f, 8 * self.keys.dtype.itemsize)

        def task(number: Value) -> None:
            row = f.at(f.word(f.arguments[0], 1), heap.key, f.affine((number, length)))
            places = f.at(f.word(f.arguments[0], 2), "i32", f.affine((number, count)))

            def put(done: Value) -> None:
                at = f.binary("sub", count - 1, done)
                heap.sink(heap.item_at(row, at), at, count)

            def take(done: Value) -> None:
                last = f.binary("sub", count - 1, done)
                f.store(f.at(places, "i32", last), f.cast("trunc", heap[0], "i32"))
                heap.sink(heap[last], 0, f.intrinsic("smax", last, constant(1)))

            f.loop(0, count, 1, put)
            self._offer_the_rest(heap, row)
            f.loop(0, count, 1, take)

        f.loop(f.arguments[1], f.arguments[2], 1, task)
        f.do("ret void")
        rows = self.keys.size // length
        return TaskFunction(f, rows, rows * (length // 4 + 20 * count * length.bit_length()))

    def _offer_the_rest(self, heap: _Heap, row: Value) -> None:
        f, count, length = heap.f, self.count, self.keys.shape[-1]
        blocks_start = count + (length - count) % _BLOCK

        def offer(place: Value) -> None:
            item = heap.item_at(row, place)
            with f.when(f.binary("icmp ult", item, heap[0])):
                heap.sink(item, 0, count)

        def offer_block(first: Value) -> None:
            worst = f.cast("trunc", f.binary("lshr", heap[0], heap.bits), heap.key)
            keys = f.load(f.at(row, heap.key, first), heap.key, _BLOCK)
            with f.when(f.any_lane(f.binary("icmp ult", keys, f.splat(worst, _BLOCK)))):
                f.loop(first, f.binary("add", first, _BLOCK), 1, offer)

        if count < blocks_start:
            f.loop(count, blocks_start, 1, offer)
        if blocks_start < length:
            f.loop(blocks_start, length, _BLOCK, offer_block)


def _lower_arg_least(x: Array, *, axis: int, count: int) -> Array | None:
    length, size = x.shape[axis], max(x.dtype.itemsize, 4)
    most = _MAX_HEAP[size] if 16 * count > length else _MAX_HEAP[8]
    if not x.size or not MAX_COUNTED_SORT < length < 2**31 or not 1 < count <= most:
        return None
    keys = ordered_bits(move_axis(x, axis, -1))
    keys = converted(keys, dtypes.uint32) if size == 4 else keys
    places = ArrayType((*keys.shape[:-1], count), dtypes.int32)
    (found,) = library_call(keys, kernel=_Selection(keys.type, count), types=(places,))
    return move_axis(found, -1, axis)


def _lower_argsort(x: Array, *, axis: int, dtype: DType) -> Array | None:
    places = _lower_arg_least(x, axis=axis, count=x.shape[axis])
    return None if places is None else converted(places, dtype)


LOWERINGS: dict[Any, Any] = {arg_least: _lower_arg_least, argsort: _lower_argsort}

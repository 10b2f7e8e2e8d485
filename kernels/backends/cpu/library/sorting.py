"""The indices of the smallest elements of each row, in order: by a heap if they are few, and else
by a radix sort of the whole row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import DType
from functrace.core.types import ArrayType, ceil_div
from functrace.kernels.backends.cpu.library.batches import Batch
from functrace.kernels.backends.cpu.llvm.builder import Function, Integer, Value, constant, integer
from functrace.kernels.backends.cpu.threads.layout import WORKSPACE_BYTES
from functrace.kernels.backends.cpu.threads.pool import TaskFunction, task_function
from functrace.kernels.ir.plan import Layout
from functrace.kernels.ir.primitives import library_call
from functrace.primitives.movement import move_axis, replaced, zeros
from functrace.primitives.pointwise import converted
from functrace.primitives.reductions import MAX_COUNTED_SORT, ordered_bits

_MAX_HEAP = 1 << 14
_MAX_SPARE_BYTES = 1 << 26  # for sorting several long rows at once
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

    @property
    def is_stack(self) -> bool:
        return self.keys.ndim > 1

    def with_stack(self, length: int) -> "_Selection":
        return _Selection(self.keys.with_shape((length, *self.keys.shape[1:])), self.count)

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


@dataclass(frozen=True)
class _RadixSort:
    """From the lowest digit up, which is stable. Its items are those of the heap."""

    keys: ArrayType
    count: int
    key_bits: int  # those above are 0
    digit_bits: int
    summary = "argsort"

    def reads_layout(self, position: int, layout: Layout) -> bool:
        return False

    @property
    def digits(self) -> int:
        return ceil_div(self.key_bits, self.digit_bits)

    @property
    def batch(self) -> Batch:
        length, counters = self.keys.shape[-1], self.digits << self.digit_bits
        rows, memory = self.keys.size // length, 4 * (counters + length * self.keys.dtype.itemsize)
        tasks = rows if memory <= WORKSPACE_BYTES else min(rows, ceil_div(_MAX_SPARE_BYTES, memory))
        return Batch(rows, tasks, memory, 8 * length * (self.digits + 1) + 2 * counters)

    def emit(self, name: str, layouts: Sequence[Layout | None]) -> TaskFunction:
        f, length, bins = task_function(name), self.keys.shape[-1], 1 << self.digit_bits
        items = _Heap(f, 8 * self.keys.dtype.itemsize)
        at = lambda start, i: f.at(start, items.item, i)

        def counter(counters: Value, item: Value, shift: Value) -> Value:
            key = f.binary("lshr", item, items.bits)
            key = key if key.element == "i64" else f.cast("trunc", key, "i64")
            return f.at(counters, "i32", f.binary("and", f.binary("lshr", key, shift), bins - 1))

        def advance(place: Value) -> Value:
            f.store(place, f.binary("add", before := f.load(place, "i32"), 1))
            return f.cast("zext", before, "i64")

        def sort(number: Value, memory: Value) -> None:
            row = f.at(f.word(f.arguments[0], 1), items.key, f.affine((number, length)))
            places = f.at(f.word(f.arguments[0], 2), "i32", f.affine((number, self.count)))
            first = f.at(memory, "i32", self.digits * bins)
            of_digit = lambda k: (
                f.at(memory, "i32", f.affine((k, bins))),
                f.affine((k, self.digit_bits)),
            )
            digits = [of_digit(k) for k in range(self.digits)]

            def tally(i: Value) -> None:
                f.store(at(first, i), item := items.item_at(row, i))
                for counters, shift in digits:
                    advance(counter(counters, item, shift))

            def by_digit(k: Value, source: Value, target: Value) -> list[Value]:
                counters, shift = of_digit(k)

                def accumulate(i: Value, total: Value) -> list[Value]:
                    size = f.load(place := f.at(counters, "i32", i), "i32")
                    f.store(place, total)
                    return [f.binary("add", total, size)]

                def move(i: Value) -> None:
                    item = f.load(at(source, i), items.item)
                    f.store(at(target, advance(counter(counters, item, shift))), item)

                def distribute() -> list[Value]:
                    f.loop(0, bins, 1, accumulate, constant(0, "i32"))
                    f.loop(0, length, 1, move)
                    return [target, source]

                alike = f.load(counter(counters, f.load(source, items.item), shift), "i32")
                return f.changed_if(
                    f.binary("icmp ne", alike, length), [source, target], distribute
                )

            zeros = constant(0, "i32", 16)
            f.loop(0, self.digits * bins, 16, lambda i: f.store(f.at(memory, "i32", i), zeros))
            f.loop(0, length, 1, tally)
            done, _ = f.loop(0, self.digits, 1, by_digit, first, at(first, length))
            index = lambda i: f.cast("trunc", f.load(at(done, i), items.item), "i32")
            f.loop(0, self.count, 1, lambda i: f.store(f.at(places, "i32", i), index(i)))

        return self.batch.emit(f, 2, sort)


def _suits_heap(count: int, length: int, bits: int) -> bool:
    """By the steps that each way takes on keys in random order."""
    sinks = count * (2 + math.log(length / count))
    return count <= _MAX_HEAP and 7 * sinks * count.bit_length() < bits * (length + 40)


def lower_arg_least(x: Array, *, axis: int, count: int) -> Array | None:
    length = x.shape[axis]
    if not MAX_COUNTED_SORT < length < 2**31 or count == 1:
        return None
    if not x.size or not count:
        return zeros(ArrayType(replaced(x.shape, axis, count), dtypes.int32))
    keys = ordered_bits(move_axis(x, axis, -1))
    bits = 8 * keys.dtype.itemsize
    keys = converted(keys, dtypes.uint32) if bits < 32 else keys
    places = ArrayType((*keys.shape[:-1], count), dtypes.int32)
    if _suits_heap(count, length, bits):
        (found,) = library_call(keys, kernel=_Selection(keys.type, count), types=(places,))
    else:
        digit_bits = 6 if length < 128 else 8 if length < 4096 else 11
        kernel = _RadixSort(keys.type, count, bits, digit_bits)
        (found,) = kernel.batch.call(kernel, [keys], [places])
    return move_axis(found, -1, axis)


def lower_argsort(x: Array, *, axis: int, dtype: DType) -> Array | None:
    places = lower_arg_least(x, axis=axis, count=x.shape[axis])
    return None if places is None else converted(places, dtype)

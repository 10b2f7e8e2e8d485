"""The library kernel of Fourier transforms. A block is as many lines as a vector has lanes. A task
brings a few into its thread's workspace, transforms them there, and writes them out."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import from_numpy
from functrace.core.dtypes import DType
from functrace.core.types import ceil_div
from functrace.kernels.backends.cpu.library import butterflies
from functrace.kernels.backends.cpu.library.butterflies import MAX_RADIX, Pair, Vectors, roots
from functrace.kernels.backends.cpu.library.fourier_moves import Move, Order, Side
from functrace.kernels.backends.cpu.library.microkernels import lanes_of
from functrace.kernels.backends.cpu.llvm.builder import Value, constant
from functrace.kernels.backends.cpu.machine import processor
from functrace.kernels.backends.cpu.threads.layout import WORKSPACE_BYTES
from functrace.kernels.backends.cpu.threads.pool import TaskFunction, task_function
from functrace.kernels.ir.plan import Layout

_CACHED_BYTES = 1 << 21
_MAX_GROUP = 8
_MIN_TASKS = 16
_MARGIN = 9  # elements after a line: one for a half spectrum, and the rest to spread cache sets


def max_length() -> int:
    """Of the complex lines that fit the workspace."""
    return (WORKSPACE_BYTES // (2 * processor().vector_bytes) - MAX_RADIX - 1) // 2 - _MARGIN


def convolution_length(length: int) -> int:
    """For Bluestein's method: the first that is long enough, and whose passes are quick."""
    odd = [3**i * 5**j for i in range(4) for j in range(3)]
    return min(x << max((ceil_div(2 * length - 1, x) - 1).bit_length(), 4) for x in odd)


def chirps(length: int, inverse: bool) -> tuple[np.ndarray, np.ndarray]:
    """A transform is c (h * (c x)), where * is a convolution. Gives c, and the spectrum of h."""
    chirp = roots(np.arange(length, dtype=np.int64) ** 2, 2 * length, inverse)
    taps = np.zeros(convolution_length(length), complex)
    taps[:length], taps[:-length:-1] = chirp.conj(), chirp[1:].conj()
    return chirp, np.fft.fft(taps, norm="forward")


@dataclass(frozen=True)
class Fourier:
    """The plain sums of the transforms of a stack of matrices' lines, times `scale`.

    It may be a stage of a transform of length `whole`. In the first, result k of line j is
    `twisted` by the root of unity of that order to the power j k.
    """

    dtype: DType  # of a real part
    kind: str
    stack: int
    lines: int
    length: int
    orders: tuple[Order, Order]  # of the operand and the result
    scale: float = 1.0
    whole: int = 0
    twisted: bool = False

    def reads_layout(self, position: int, layout: Layout) -> bool:
        return False

    @property
    def summary(self) -> str:
        return f"{self.kind} of length {self.length}"

    @property
    def size(self) -> int:
        """A real line of even length is transformed as half as many complex numbers."""
        return self.length // 2 if "r" in self.kind and self.length % 2 == 0 else self.length

    @functools.cached_property
    def room(self) -> int:
        """The length on which the passes run. It is not `size` if that has a large prime factor."""
        return (
            convolution_length(self.size) if butterflies.radices(self.size) is None else self.size
        )

    @property
    def blocks(self) -> int:
        return ceil_div(self.lines, lanes_of(self.dtype))

    @property
    def work(self) -> int:
        passes = butterflies.work(self.room) * (1 if self.room == self.size else 3)
        moves = 16 if self.lines >= lanes_of(self.dtype) else 8 * self.lines + 4
        return self.stack * self.blocks * (100 + passes + moves * self.size)

    @property
    def operations(self) -> int:
        return 5 * self.stack * self.lines * self.size * (self.size - 1).bit_length()

    def side(self, position: int) -> Side:
        order, length = self.orders[position], self.length
        if self.kind == ("rfft", "irfft")[position]:
            return Side(order, self.lines, length, 1, 1 + length % 2)
        length = length // 2 + 1 if "r" in self.kind else length
        return Side(order, self.lines, length, 2, whole=self.whole)

    def table(self) -> Array:
        """Its second operand: the twists, the untangling twiddles, the chirps, and the twiddles of
        the passes, as far as it has them."""
        lines = self.lines if self.twisted else 0
        return _table(replace(self, stack=0, lines=lines, orders=("rows", "rows"), scale=1.0))

    @property
    def group(self) -> int:
        """The blocks of one task. Memory is slow to give a single cache line of each row."""
        size = self.stack * self.side(0).size * self.dtype.itemsize
        if self.orders == ("rows", "rows") or size < _CACHED_BYTES:
            return 1
        fitting = max_length() // (self.room + _MARGIN) - 1  # in half of the workspace
        return max(min(_MAX_GROUP, fitting, self.blocks, self.stack * self.blocks // _MIN_TASKS), 1)

    def emit(self, name: str, layouts: Sequence[Layout | None]) -> TaskFunction:
        f, group = task_function(name), self.group
        v, groups = Vectors(f, self.dtype), ceil_div(self.blocks, group)
        source, table, target = (f.word(f.arguments[0], number) for number in (1, 2, 3))
        before, after = self.side(0), self.side(1)
        room, twists = self.room + _MARGIN, self.twisted * self.blocks * after.length
        area = lambda k, plus: v.at(f.arguments[3], f.affine((k, room), offset=plus * room))
        spare = v.at(f.arguments[3], (group + 1) * room)
        # Block k arrives in area k + 1. Its result stays there, or else ends in the area before.
        stays = self.room == self.size and len(butterflies.radices(self.room) or ()) % 2 == 0

        def task(number: Value) -> None:
            matrix, own = f.digits(number, (self.stack, groups))
            corner = lambda start, side: f.at(start, v.scalar, f.affine((matrix, side.size)))
            start = f.affine((own, group))
            count = f.least(f.binary("sub", self.blocks, start), group) if group > 1 else 1

            def each(body: Callable[[Value, Value], object]) -> object:
                one = lambda k: body(k, f.binary("add", start, k))
                return f.loop(0, count, 1, one) if group > 1 else body(constant(0), start)

            def blocks(plus: int, body: Callable[[Value, Value], object]) -> None:
                # The last block may overlap the one before, and store the same values again.
                last = max(self.lines - v.lanes, 0)
                each(
                    lambda k, block: body(f.least(f.affine((block, v.lanes)), last), area(k, plus))
                )

            def transform(k: Value, block: Value) -> None:
                memory = [area(k, 1), f.arguments[3] if stays else area(k, 0), spare]
                line = self._transform(v, v.at(table, twists), memory)
                if self.twisted:
                    factors = v.at(table, f.affine((block, after.length)))
                    twisted = lambda j: v.times(v.load(line, j), v.load(factors, j))
                    _fill(v, line, 1, after.length, twisted)

            if self.lines < v.lanes or ("r" in self.kind and self.size == self.length):
                each(lambda k, _: _clear(v, area(k, 1), 0, self.size + 1))
            Move(v, before, corner(source, before), functools.partial(blocks, 1)).emit()
            each(transform)
            results = functools.partial(blocks, int(stays))
            Move(v, after, corner(target, after), results, self._final_scale).emit()

        f.loop(f.arguments[1], f.arguments[2], 1, task)
        f.do("ret void")
        return TaskFunction(f, self.stack * groups, self.work)

    @property
    def _final_scale(self) -> float:
        """Untangling doubles a spectrum. In an odd inverse, most terms stand for two."""
        factors = {("rfft", 0): 0.5, ("irfft", 1): 2}
        return self.scale * factors.get((self.kind, self.length % 2), 1)

    def _transform(self, v: Vectors, table: Value, memory: Sequence[Value]) -> Value:
        """Gives the area that has the result."""
        f, size = v.f, self.size
        is_halved, line = size != self.length, memory[0]
        if self.kind == "irfft":  # the terms that are their own mirror images count as real
            for k in (0, size) if is_halved else (0,):
                re = v.load(line, k).re
                re = re if is_halved else f.binary("fmul", re, v.number(0.5))
                v.store(line, k, Pair(re, v.number(0)))
            if is_halved:
                f.call(butterflies.untangle(self.dtype), line, table, size)
        rest = v.entry(table, is_halved * (size // 2 + 1))
        if self.room == size:
            line, *_ = butterflies.transform(v, size, self.kind.startswith("i"), rest, memory)
        else:
            line = self._convolve(v, rest, memory)
        if self.kind == "rfft" and is_halved:
            v.store(line, size, v.load(line))
            f.call(butterflies.untangle(self.dtype), line, table, size)
        return line

    def _convolve(self, v: Vectors, chirp: Value, memory: Sequence[Value]) -> Value:
        """Two forward transforms leave a line in reverse, so it is read from the end."""
        size, room = self.size, self.room
        spectrum, twiddles = v.entry(chirp, size), v.entry(chirp, size + room)

        def weigh(line: Value, count: int, weights: Value) -> None:
            _fill(v, line, 0, count, lambda k: v.times(v.load(line, k), v.splat(weights, k)))

        weigh(memory[0], size, chirp)
        _clear(v, memory[0], size, room)
        memory = butterflies.transform(v, room, False, twiddles, memory)
        weigh(memory[0], room, spectrum)
        line, other, _ = butterflies.transform(v, room, False, twiddles, memory)
        v.store(line, room, v.load(line))
        result = lambda k: v.times(v.load(line, v.f.binary("sub", room, k)), v.splat(chirp, k))
        _fill(v, other, 0, size, result)
        return other


def _fill(v: Vectors, line: Value, start: int, stop: int, element: Callable[[Value], Pair]) -> None:
    v.f.loop(start, stop, 1, lambda k: v.store(line, k, element(k)))


def _clear(v: Vectors, line: Value, start: int, stop: int) -> None:
    _fill(v, line, start, stop, lambda k: Pair(v.number(0), v.number(0)))


def _twists(kernel: Fourier) -> np.ndarray:
    """For each block, in the form of the workspace."""
    lanes, results = lanes_of(kernel.dtype), np.arange(kernel.side(1).length)
    firsts = np.minimum(range(0, kernel.lines, lanes), max(kernel.lines - lanes, 0))
    of_block, of_lane = (
        roots(np.outer(lines, results), kernel.whole, kernel.kind.startswith("i"))
        for lines in (firsts, np.arange(lanes))
    )
    elements = np.empty((len(firsts), len(results), 2, lanes), kernel.dtype)
    for block, factors in zip(elements, of_block):
        product = (factors * of_lane).T
        block[:, 0], block[:, 1] = product.real, product.imag
    return elements


@functools.lru_cache(maxsize=32)
def _table(kernel: Fourier) -> Array:
    dtype, inverse, size = kernel.dtype, kernel.kind.startswith("i"), kernel.size
    tables = [] if size == kernel.length else [butterflies.untangling_twiddles(size, inverse)]
    tables += [] if kernel.room == size else chirps(size, inverse)
    tables += butterflies.twiddles(kernel.room, inverse and kernel.room == size)
    numbers = [x.astype(dtypes.to_complex(dtype)).reshape(-1).view(dtype) for x in tables]
    twists = [_twists(kernel).reshape(-1)] if kernel.twisted else []
    return from_numpy(np.concatenate([*twists, *numbers]), dtype, borrow=True)

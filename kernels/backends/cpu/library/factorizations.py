"""LU, Cholesky and triangular solves of medium-sized matrices, with each row as one vector.

Smaller ones unroll and fuse, and larger ones repay a call to LAPACK. A task takes one matrix.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.types import ArrayType, ceil_div
from functrace.kernels.backends.cpu.library.microkernels import lanes_of
from functrace.kernels.backends.cpu.llvm.builder import (
    Function,
    Integer,
    Value,
    constant,
    constants,
)
from functrace.kernels.backends.cpu.llvm.instructions import element_of, literal
from functrace.kernels.backends.cpu.threads.pool import TaskFunction, task_function
from functrace.kernels.ir.plan import Layout
from functrace.kernels.ir.primitives import library_call
from functrace.primitives import linalg
from functrace.primitives.movement import swap_last
from functrace.primitives.small_matrices import MAX_UNROLLED_STEPS

_MAX_SIZE = 96


class _Rows:
    """A matrix in the thread's workspace. Each row is one vector, with zeros past its width."""

    def __init__(self, f: Function, type: ArrayType, width: int) -> None:
        self.f, self.dtype, self.element = f, type.dtype, element_of(type.dtype)
        self.height, self.width, native = type.shape[-2], width, lanes_of(type.dtype)
        self.lanes = min(ceil_div(width, native) * native, 1 << (width - 1).bit_length())

    def _at(self, row: Integer, column: Integer = 0) -> Value:
        offset = self.f.affine((row, self.lanes), offset=column)
        return self.f.at(self.f.arguments[3], self.element, offset)

    def __getitem__(self, row: Integer) -> Value:
        return self.f.load(self._at(row), self.element, self.lanes)

    def __setitem__(self, row: Integer, values: Value) -> None:
        self.f.store(self._at(row), values)

    def entry(self, row: Integer, column: Integer) -> Value:
        return self.f.load(self._at(row, column), self.element)

    def number(self, value: float) -> Value:
        return literal(value, self.dtype)

    def columns(self, test: str, j: Value) -> Value:
        limit = self.f.splat(self.f.cast("trunc", j, "i32"), self.lanes)
        return self.f.binary(f"icmp {test}", constants(range(self.lanes), "i32"), limit)

    def less_multiple(self, row: Value, factor: Value, other: Value) -> Value:
        negated = self.f.splat(self.f.emit(f"fneg {factor}", self.element), self.lanes)
        return self.f.intrinsic("fma", negated, other, self[row])

    def below(self, j: Value, body: Callable[[Value], None]) -> None:
        f, first = self.f, self.f.binary("add", j, 1)
        with f.when(f.binary("icmp slt", first, self.height)):
            f.loop(first, self.height, 1, body)

    def read(self, source: Callable[[Value], Value]) -> None:
        def one(i: Value) -> None:
            self[i] = self.f.load_first(source(i), self.element, self.lanes, self.width)

        self.f.loop(0, self.height, 1, one)

    def write(self, target: Callable[[Value], Value]) -> None:
        self.f.loop(0, self.height, 1, lambda i: self.f.store_first(target(i), self[i], self.width))


@dataclass(frozen=True)
class _Factorization:
    """`type` is that of the last operand, and of the first result."""

    type: ArrayType

    def reads_layout(self, position: int, layout: Layout) -> bool:
        return False

    @property
    def is_stack(self) -> bool:
        return self.type.ndim > 2

    def with_stack(self, length: int) -> "_Factorization":
        return replace(self, type=self.type.with_shape((length, *self.type.shape[1:])))

    def row_of(self, f: Function, buffer: int, matrix: Value, first: Integer = 0) -> Callable:
        (height, width), start = self.type.shape[-2:], f.word(f.arguments[0], buffer + 1)
        place = lambda i: f.affine((matrix, height * width), (i, width), offset=first)
        return lambda i: f.at(start, element_of(self.type.dtype), place(i))

    def as_tasks(self, f: Function, task: Callable[[Value], None], each: int = 1) -> TaskFunction:
        f.loop(f.arguments[1], f.arguments[2], 1, task)
        f.do("ret void")
        *stack, height, width = self.type.shape
        row_work = 4 + width // lanes_of(self.type.dtype)
        return TaskFunction(f, math.prod(stack) * each, math.prod(stack) * height**2 * row_work)


@dataclass(frozen=True)
class _Lu(_Factorization):
    def emit(self, name: str, layouts: Sequence[Layout | None]) -> TaskFunction:
        f, (height, width) = task_function(name), self.type.shape[-2:]
        a, steps = _Rows(f, self.type, width), min(height, width)

        def task(matrix: Value) -> None:
            pivots, order = (
                f.at(f.word(f.arguments[0], number), "i32", f.affine((matrix, length)))
                for number, length in ((3, steps), (4, height))
            )
            a.read(self.row_of(f, 0, matrix))
            f.store(order, constants(range(height), "i32"))
            f.loop(0, steps, 1, lambda j: self._eliminate(a, j, pivots, order))
            a.write(self.row_of(f, 1, matrix))

        return self.as_tasks(f, task)

    def _eliminate(self, a: _Rows, j: Value, pivots: Value, order: Value) -> None:
        f = a.f

        def compare(i: Value, best: Value, largest: Value) -> list[Value]:
            size = f.intrinsic("fabs", a.entry(i, j))
            wins = f.binary("fcmp ogt", size, largest)
            return [f.select(wins, i, best), f.select(wins, size, largest)]

        best, _ = f.loop(j, a.height, 1, compare, j, a.number(-1))
        top, pivot = a[best], a.entry(best, j)
        a[best], a[j] = a[j], top
        places = [f.at(order, "i32", i) for i in (j, best)]
        for place, number in zip(places, [f.load(place, "i32") for place in places[::-1]]):
            f.store(place, number)
        f.store(f.at(pivots, "i32", j), f.cast("trunc", best, "i32"))
        divisor = f.select(f.binary("fcmp oeq", pivot, 0), a.number(1), pivot)
        after, own = a.columns("sgt", j), a.columns("eq", j)

        def reduce_row(i: Value) -> None:
            factor = f.binary("fdiv", a.entry(i, j), divisor)
            finished = f.select(own, f.splat(factor, a.lanes), a[i])
            a[i] = f.select(after, a.less_multiple(i, factor, top), finished)

        a.below(j, reduce_row)


@dataclass(frozen=True)
class _Cholesky(_Factorization):
    """The upper factor, from the upper triangle. If there is none, that triangle is all NaN."""

    def emit(self, name: str, layouts: Sequence[Layout | None]) -> TaskFunction:
        f = task_function(name)
        a = _Rows(f, self.type, self.type.shape[-1])

        def eliminate(j: Value, definite: Value) -> list[Value]:
            pivot = a.entry(j, j)
            root = f.splat(f.intrinsic("sqrt", pivot), a.lanes)
            a[j] = top = f.select(a.columns("eq", j), root, f.binary("fdiv", a[j], root))

            def reduce_row(i: Value) -> None:
                a[i] = a.less_multiple(i, a.entry(j, i), top)

            a.below(j, reduce_row)
            return [f.binary("and", definite, f.binary("fcmp ogt", pivot, 0))]

        def task(matrix: Value) -> None:
            a.read(self.row_of(f, 0, matrix))
            (definite,) = f.loop(0, a.height, 1, eliminate, constant(1, "i1"))

            def finish(i: Value) -> None:
                nan, zero = (f.splat(a.number(x), a.lanes) for x in (math.nan, 0))
                a[i] = f.select(a.columns("sge", i), f.select(definite, a[i], nan), zero)

            f.loop(0, a.height, 1, finish)
            a.write(self.row_of(f, 1, matrix))

        return self.as_tasks(f, task)


@dataclass(frozen=True)
class _Substitution(_Factorization):
    lower: bool
    unit_diagonal: bool

    def reads_layout(self, position: int, layout: Layout) -> bool:
        return position == 0

    def emit(self, name: str, layouts: Sequence[Layout | None]) -> TaskFunction:
        f, (*stack, size, columns), layout = task_function(name), self.type.shape, layouts[0]
        assert layout
        x = _Rows(f, self.type, min(columns, 4 * lanes_of(self.type.dtype)))
        blocks = ceil_div(columns, x.width)
        # An upper triangle is a lower one with its rows and columns in reverse.
        mirrored = lambda i: i if self.lower else f.binary("sub", size - 1, i)

        def task(number: Value) -> None:
            matrix, block = f.digits(number, (math.prod(stack), blocks))
            first = f.least(f.affine((block, x.width)), columns - x.width)  # the last may overlap
            corner = f.affine(*zip(f.digits(matrix, stack), layout.strides), offset=layout.offset)

            def entry(i: Value, j: Value) -> Value:
                at = f.affine(*zip(map(mirrored, (i, j)), layout.strides[-2:]), offset=corner)
                return f.load(f.at(f.word(f.arguments[0], 1), x.element, at), x.element)

            def substitute(j: Value) -> None:
                solved = x[j]
                if not self.unit_diagonal:
                    x[j] = solved = f.binary("fdiv", solved, f.splat(entry(j, j), x.lanes))

                def reduce_row(i: Value) -> None:
                    x[i] = x.less_multiple(i, entry(i, j), solved)

                x.below(j, reduce_row)

            source, target = (self.row_of(f, buffer, matrix, first) for buffer in (1, 2))
            x.read(lambda i: source(mirrored(i)))
            f.loop(0, size, 1, substitute)
            x.write(lambda i: target(mirrored(i)))

        return self.as_tasks(f, task, blocks)


def _suits(a: Array) -> bool:
    is_real = a.dtype in (dtypes.float32, dtypes.float64) and a.size > 0
    return is_real and min(a.shape[-2:]) > MAX_UNROLLED_STEPS and max(a.shape[-2:]) <= _MAX_SIZE


def _lower_lu(a: Array) -> list[Array] | None:
    types = tuple(linalg.lu.result_types([a.type], {}))
    return library_call(a, kernel=_Lu(types[0]), types=types) if _suits(a) else None


def _lower_cholesky(a: Array) -> Array | None:
    if not _suits(a):
        return None
    type = ArrayType(a.shape, a.dtype)
    return swap_last(library_call(swap_last(a), kernel=_Cholesky(type), types=(type,))[0])


def _lower_triangular_solve(
    a: Array, b: Array, *, lower: bool, transposed: bool, unit_diagonal: bool
) -> Array | None:
    if not _suits(a) or not b.size:
        return None
    kernel = _Substitution(ArrayType(b.shape, b.dtype), lower != transposed, unit_diagonal)
    a = swap_last(a) if transposed else a
    return library_call(a, b, kernel=kernel, types=(kernel.type,))[0]


LOWERINGS: dict[Any, Any] = {
    linalg.lu: _lower_lu,
    linalg.cholesky: _lower_cholesky,
    linalg.triangular_solve: _lower_triangular_solve,
}

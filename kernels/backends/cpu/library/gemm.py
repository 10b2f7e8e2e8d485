"""Matmuls as blocked GEMM: how each is cut into tasks and cache blocks, and its small driver.

A task packs a block of the right operand into panels one tile wide, unless its layout will do.
The left operand is read in place, through tables of offsets, so a convolution's im2col matrix is
never materialized. The order of each sum depends on the shapes alone, never on the threads.
"""

import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace

from functrace.core.settings import config
from functrace.core.types import ceil_div
from functrace.kernels.backends.cpu.library import microkernels
from functrace.kernels.backends.cpu.library.microkernels import Left, Matrix, packed_width
from functrace.kernels.backends.cpu.library.terms import Terms
from functrace.kernels.backends.cpu.llvm.builder import Function, Integer, Value
from functrace.kernels.backends.cpu.llvm.instructions import element_of
from functrace.kernels.backends.cpu.threads.layout import WORKSPACE_BYTES
from functrace.kernels.backends.cpu.threads.pool import TaskFunction, task_function
from functrace.kernels.ir.plan import Layout, Matmul
from functrace.kernels.ir.sizes import varies

_DEPTH = 400  # of a block: a panel of the right operand then stays in the first-level cache
_SHALLOW = 96  # if the left operand is read across its rows: its cache lines then stay there too
_MAX_RUN = 2 * _DEPTH  # so that each part of a sum has a whole run
_STRIPS = 8  # of a block of the left operand, which stays in the second-level cache
_RIGHT_BLOCK_BYTES = 272 << 10
_CLOSE_ROWS_BYTES = 512  # rows further apart than this crowd into a few cache sets
_FAR_ROWS_BYTES = 2048
_TALL = 840  # rows, which every height of a tile divides
_WIDE = 1 << 10  # columns, which fill the widest tile
_MIN_TASK = 1 << 16  # multiplications


def reads_layout(batch: tuple[int, ...], rows: int, columns: int, layout: Layout) -> bool:
    return 1 in (layout.row_stride, layout.column_stride)


def reads_nested(columns: int, layout: Layout) -> bool:
    run = columns // math.prod(extent for extent, _ in layout.outer_columns)
    in_runs = not layout.outer_columns or 4 <= run <= _MAX_RUN
    return in_runs and 1 in (layout.row_stride, layout.column_stride)


def split_k(batches: int, m: int, n: int, k: int) -> int:
    """Split-K lets threads share a matmul with a small result and a long sum."""
    affordable = (m + n) * k // (8 * m * n)
    return max(1, min(32 // batches, k // (2 * _DEPTH), affordable))


def _even_block(length: int, most: int, multiple: int = 1) -> int:
    """A block length of at most about `most` that leaves the last block nearly full."""
    return ceil_div(length, ceil_div(length, most) * multiple) * multiple


def _is_crowded(stride: int) -> bool:
    """Whether rows so many bytes apart fall into few cache sets, or lie in too many pages."""
    return stride % _CLOSE_ROWS_BYTES == 0 or stride > _FAR_ROWS_BYTES


@functools.lru_cache(1024)
def _block_lengths(length: int, most: int) -> list[int]:
    """The candidates for cutting an axis evenly, shortest first."""
    counts = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512]
    return sorted({_even_block(length, min(most, ceil_div(length, count))) for count in counts})


class Blocking(SimpleNamespace):
    """A task computes `tall` rows of `wide` panels, `depth` terms of the sums at a time."""

    def __init__(self, matmul: Matmul, any_size: bool = False) -> None:
        """In code for `any_size`, large matmuls all have one tile, which changes no sum."""
        dtype, m, n, k = matmul.dtype, matmul.m, matmul.n, matmul.k
        a, b, size = matmul.a_layout, matmul.b_layout, matmul.dtype.itemsize
        tall, wide = _TALL if any_size and m > 32 else m, _WIDE if any_size and n > 32 else n
        usual = microkernels.panel_width(dtype, wide)
        self.width = b.panel or (usual if any_size else microkernels.best_width(dtype, m, n))
        # Only code for one size knows how many columns its last panel has.
        widest, rest = (self.width, 0) if any_size else (min(self.width, n), n % self.width)
        self.height = microkernels.tile_height(dtype, tall, widest, any_size)
        self.panels = ceil_div(n, self.width)
        self.run = k // math.prod(extent for extent, _ in a.outer_columns)
        unit = self.run if a.outer_columns else 1
        self.part = ceil_div(k // unit, matmul.parts) * unit
        is_across = a.row_stride == 1 and not (a.outer_rows or a.outer_columns)
        self.packs_left = is_across and _is_crowded(a.column_stride * size)
        is_shallow = a.row_stride == 1 and not self.packs_left
        self.depth = _even_block(self.part, _SHALLOW if is_shallow else _DEPTH, unit)
        self.transposes_right = b.column_stride != 1
        little_reuse = m <= 2 * self.height and k * n * size <= _RIGHT_BLOCK_BYTES
        close = b.row_stride <= self.width or b.row_stride * size < _CLOSE_ROWS_BYTES and m < 64
        reads_in_place = b.panel or close or little_reuse
        self.packs_right = self.transposes_right or not reads_in_place
        self.panel_size = microkernels.panel_size(dtype, self.depth, self.width)
        self.strip_size = microkernels.panel_size(dtype, self.depth, self.height)
        self.tall, self.wide = self._cut(matmul)
        self.rows = min(self.tall, m)
        self.block_rows = _even_block(self.rows, _STRIPS * self.height, self.height)
        is_own = rest and self.panels > 1
        rows = min(self.block_rows, m)
        self.last_height = microkernels.tile_height(dtype, rows, rest) if is_own else self.height
        assert self.wide * self.panel_size * size <= WORKSPACE_BYTES // 2

    def _cut(self, matmul: Matmul) -> tuple[int, int]:
        """Larger tasks fetch and pack less for each FMA; more tasks share out better."""
        strips, others = ceil_div(matmul.m, self.height), math.prod(matmul.batch) * matmul.parts
        widest = max(1, _RIGHT_BLOCK_BYTES // (self.panel_size * matmul.dtype.itemsize))
        threads = config.num_threads

        def time(cut: tuple[int, int]) -> float:
            rows, columns = cut[0] * self.height, cut[1] * self.width
            tasks = others * ceil_div(strips, cut[0]) * ceil_div(self.panels, cut[1])
            fetching = rows * (16 if self.packs_left else 6) + columns * (3 + 9 * self.packs_right)
            each = (rows * columns + fetching) * self.part + _MIN_TASK / 8
            return each * (ceil_div(tasks, threads) + (0.25 if threads > 1 else 0))

        heights, widths = _block_lengths(strips, strips), _block_lengths(self.panels, widest)
        tall, wide = min(((h, w) for h in heights for w in widths), key=time)
        return tall * self.height, wide


def _nested_offset(
    f: Function, index: Value, length: int, outer: Sequence[tuple[int, int]], stride: int
) -> Value:
    extents, strides = zip(*outer)
    digits = f.digits(index, (*extents, length // math.prod(extents)))
    return f.affine(*zip(digits, (*strides, stride)))


class _Driver:
    def __init__(self, matmul: Matmul, name: str, cut: Blocking, terms: Terms) -> None:
        self.matmul, self.cut, self.f = matmul, cut, task_function(name)
        self.element, f = element_of(matmul.dtype), self.f
        self.terms, self.left_element = terms, terms.left_element(matmul.dtype)
        cut.packs_left = cut.packs_left and terms == Terms.PLAIN
        cut.height, cut.width = int(cut.height), int(cut.width)  # each tile has its own code
        self.a, self.b, self.c = (f.word(f.arguments[0], number) for number in (1, 2, 3))
        self.packed_right = f.arguments[3]
        self.packed_left = f.at(f.arguments[3], "i8", WORKSPACE_BYTES // 2)
        blocks = ceil_div(matmul.m, cut.tall), ceil_div(cut.panels, cut.wide)
        self.counts = (matmul.parts, *matmul.batch, *blocks)

    def own_work(self) -> int:
        """Roughly how many instructions the driver runs outside the microkernels."""
        cut, matmul = self.cut, self.matmul
        layout, rows = matmul.a_layout, cut.rows
        for_rows = ceil_div(rows, cut.block_rows) * (20 + 30 * cut.wide)
        for_rows += 15 * len(layout.outer_rows) * rows
        for_block = 30 + for_rows + 15 * len(layout.outer_columns) * (cut.depth // cut.run)
        for_task = 15 * len(self.counts) + ceil_div(cut.part, cut.depth) * for_block
        return math.prod(self.counts) * for_task

    def task(self, number: Value) -> None:
        f, cut, matmul = self.f, self.cut, self.matmul
        a_layout, b_layout, m, n = matmul.a_layout, matmul.b_layout, matmul.m, matmul.n
        part, *batch, block_row, block_column = f.digits(number, self.counts)
        a, b = (
            f.at(base, element, f.affine(*zip(batch, x.batch_strides), offset=x.offset))
            for base, element, x in (
                (self.a, self.left_element, a_layout),
                (self.b, self.element, b_layout),
            )
        )
        matrix = f.binary("udiv", number, self.counts[-2] * self.counts[-1])
        top, left = f.affine((block_row, cut.tall)), f.affine((block_column, cut.wide * cut.width))
        bottom = f.least(f.binary("add", top, cut.tall), m)
        columns = f.least(f.binary("sub", n, left), cut.wide * cut.width)
        c = f.at(self.c, self.element, f.affine((matrix, m * n), (left, 1)))
        first, end = self._span_of(part)

        def block(start: Value) -> None:
            depth = f.least(f.binary("sub", end, start), cut.depth)
            right, panel_stride = self._right(b, start, depth, left, columns)
            segments = self._segments(start, depth)

            def some_rows(row: Value) -> None:
                rows = f.least(f.binary("sub", bottom, row), cut.block_rows)
                operand = self._left(a, row, rows, start, depth, segments)
                out = f.at(c, self.element, f.affine((row, n)))
                adding = f.binary("sub", start, first)
                self._panels(operand, right, panel_stride, out, rows, columns, adding)

            f.loop(top, bottom, cut.block_rows, some_rows)

        f.loop(first, end, cut.depth, block)

    def _span_of(self, part: Value) -> tuple[Value, Value]:
        """The terms of the sums that one part adds up: whole runs, and never none."""
        f, unit = self.f, self.cut.run if self.matmul.a_layout.outer_columns else 1
        count, parts = self.matmul.k // unit, self.matmul.parts
        first, end = (
            f.binary("udiv", f.affine((part, count), offset=k * count), parts) for k in (0, 1)
        )
        return f.affine((first, unit)), f.affine((end, unit))

    def _right(
        self, b: Value, start: Value, depth: Value, left: Value, columns: Value
    ) -> tuple[Matrix, int]:
        """The block's first panel, and the distance to the next."""
        f, cut, layout = self.f, self.cut, self.matmul.b_layout
        between = layout.panel_stride if layout.panel else cut.width * layout.column_stride
        panel = f.binary("udiv", left, cut.width)
        corner = f.at(b, self.element, f.affine((start, layout.row_stride), (panel, between)))
        if not cut.packs_right:
            return Matrix(corner, layout.row_stride), between
        dtype, transposed = self.matmul.dtype, cut.transposes_right
        source = Matrix(corner, layout.column_stride if transposed else layout.row_stride)
        places = self.packed_right, cut.width, cut.panel_size
        microkernels.pack(f, dtype, source, (depth, columns), *places, transposed=transposed)
        return Matrix(self.packed_right, packed_width(cut.width)), cut.panel_size

    def _filled(self, most: int, count: Value, entry: Callable[[Value], Value]) -> Value:
        f, table = self.f, self.f.allocate("i64", most)
        f.loop(0, count, 1, lambda i: f.store(f.at(table, "i64", i), entry(i)))
        return table

    def _offsets(self, rows: Value, height: int, stride: int) -> Value:
        """Where each row of a block starts, in strips of `height` that lie `stride` apart."""
        f, most = self.f, self.cut.block_rows
        if not varies(most):
            return f.table([i // height * stride + i % height for i in range(most)])
        entry = lambda i: f.affine(*zip(f.digits(i, (most, height)), (stride, 1)))
        return self._filled(most, rows, entry)

    def _segments(self, start: Value, depth: Value) -> tuple[Value, Integer, Integer]:
        f, run, layout = self.f, self.cut.run, self.matmul.a_layout
        if not layout.outer_columns:
            return f.table([0]), 1, depth

        def entry(i: Value) -> Value:
            k = f.affine((i, run), offset=start)
            return _nested_offset(f, k, self.matmul.k, layout.outer_columns, 0)

        count = f.binary("udiv", depth, run)
        return self._filled(self.cut.depth // run, count, entry), count, run

    def _left(
        self,
        a: Value,
        row: Value,
        rows: Value,
        start: Value,
        depth: Value,
        segments: tuple[Value, Integer, Integer],
    ) -> Left:
        f, cut, layout = self.f, self.cut, self.matmul.a_layout
        offset = f.affine(
            (row, 0 if layout.outer_rows else layout.row_stride),
            (start, 0 if layout.outer_columns else layout.column_stride),
        )
        corner = f.at(a, self.left_element, offset)
        if cut.packs_left:
            source = Matrix(corner, layout.column_stride)
            places = self.packed_left, cut.height, cut.strip_size
            microkernels.pack(f, self.matmul.dtype, source, (depth, rows), *places)
            table = self._offsets(rows, cut.height, cut.strip_size)
            return Left(self.packed_left, table, *segments, packed_width(cut.height))
        if layout.outer_rows:

            def entry(i: Value) -> Value:
                m, index = self.matmul.m, f.binary("add", row, i)
                return _nested_offset(f, index, m, layout.outer_rows, layout.row_stride)

            table = self._filled(cut.block_rows, rows, entry)
        else:
            table = self._offsets(rows, 1, layout.row_stride)
        return Left(corner, table, *segments, layout.column_stride)

    def _panels(
        self,
        a: Left,
        b: Matrix,
        panel_stride: int,
        c: Value,
        rows: Value,
        columns: Value,
        adding: Value,
    ) -> None:
        f, cut, n = self.f, self.cut, self.matmul.n

        def one_panel(column: Value) -> None:
            panel = f.affine((f.binary("udiv", column, cut.width), panel_stride))
            right = b._replace(start=f.at(b.start, self.element, panel))
            out = Matrix(f.at(c, self.element, column), n)
            for width, test in (n % cut.width, "icmp slt"), (cut.width, "icmp sge"):
                if not varies(n) and not 0 < width <= n:
                    continue
                with f.when(f.binary(test, f.binary("sub", columns, column), cut.width)):
                    tile = int(cut.last_height) if test == "icmp slt" else cut.height, width
                    microkernels.multiply_panel(
                        f,
                        self.matmul.dtype,
                        tile,
                        a,
                        right,
                        out,
                        rows,
                        adding,
                        self.terms,
                        cut.width,
                    )

        f.loop(0, columns, cut.width, one_panel)


def emit_matmul(
    matmul: Matmul, name: str, cut: Blocking | None = None, terms: Terms = Terms.PLAIN
) -> TaskFunction:
    """The arguments are the call's context, then the addresses of a, b and the result."""
    driver = _Driver(matmul, name, cut or Blocking(matmul), terms)
    f, vectors = driver.f, ceil_div(matmul.n, microkernels.lanes_of(matmul.dtype))
    f.loop(f.arguments[1], f.arguments[2], 1, driver.task)
    f.do("ret void")
    f.own_work = driver.own_work()
    work = math.prod(matmul.batch) * (matmul.m + 4) * vectors * matmul.k // 2
    return TaskFunction(f, math.prod(driver.counts), work)

"""Attention and its gradient in cache-sized blocks, skipping what the window hides.

A block of scores has a row for each key and a column for each query, so every statistic of a
query is one lane of a vector. `primitives/attention.py` says what the operands mean.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.types import ArrayType, ceil_div, row_major_strides
from functrace.kernels.backends.cpu.library import microkernels
from functrace.kernels.backends.cpu.llvm.builder import Integer, Value, constant, constants
from functrace.kernels.backends.cpu.llvm.instructions import (
    arithmetic,
    element_of,
    expanded,
    literal,
)
from functrace.kernels.backends.cpu.threads.layout import WORKSPACE_BYTES
from functrace.kernels.backends.cpu.threads.pool import TaskFunction, task_function
from functrace.kernels.ir.plan import Layout
from functrace.kernels.ir.primitives import library_call
from functrace.kernels.ir.scalar import Op
from functrace.kernels.lowering import math as maths
from functrace.primitives.attention import attention, attention_backward, by_name
from functrace.primitives.attention_blocks import Options, row_terms
from functrace.primitives.elementary import log
from functrace.primitives.movement import pad_axis, permuted, slice_axis, swap_last
from functrace.primitives.operators import where
from functrace.primitives.pointwise import converted
from functrace.primitives.reductions import sum_over

_KEYS = 96  # in a block
_MIN_QUERIES = 6  # with fewer, most lanes would be idle
_MAX_HEAD = 256  # so that all the blocks fit in a thread's workspace
_MAX_ROW_BYTES = 1024  # of a head, for which a tall block of queries fits there too
_MIN_TASKS = 16


@dataclass(frozen=True)
class _Attention:
    """`arrays` names the operands and then the results. Along the queries, the statistics, the bias
    and the mask are padded to whole blocks; and the last two have the keys first."""

    options: Options
    arrays: tuple[tuple[str, ArrayType], ...]
    queries: int  # in a block
    parts: int = 0  # of the keys' gradients; 0 for the forward pass

    @property
    def operations(self) -> int:
        """Those of its matmuls, for the scores inside the window."""
        types, (_, left, right, *_) = dict(self.arrays), self.options
        query, keys = types["query"], types["key"].shape[1]
        rows = np.arange(query.shape[1])
        first = 0 if left is None else np.maximum(rows - left, 0)
        end = np.full_like(rows, keys) if right is None else np.minimum(rows + right + 1, keys)
        scores = int(np.maximum(end - first, 0).sum())
        return 2 * (5 if self.parts else 2) * scores * query.size // len(rows)

    def reads_layout(self, position: int, layout: Layout) -> bool:
        return layout.column_stride == 1

    def emit(self, name: str, layouts: Sequence[Layout | None]) -> TaskFunction:
        return (_Backward if self.parts else _Forward)(self, name, layouts).emit()


class _Blocks:
    """What the forward and backward passes share, with the current head and query block."""

    def __init__(self, kernel: _Attention, name: str, layouts: Sequence[Layout | None]) -> None:
        self.kernel, self.types, self.f = kernel, dict(kernel.arrays), task_function(name)
        self.layouts = dict(zip(self.types, layouts))
        self.starts = {x: self.f.word(self.f.arguments[0], n) for n, x in enumerate(self.types, 1)}
        self.batches, self.length, self.heads, self.width = self.types["query"].shape
        _, self.keys, self.key_heads, _ = self.types["key"].shape
        self.dtype = self.types["query"].dtype
        self.element, self.lanes = element_of(self.dtype), 2 * microkernels.lanes_of(self.dtype)
        self.panel = microkernels.panel_width(self.dtype, kernel.queries)
        self.panel_size = microkernels.panel_size(self.dtype, self.width, self.panel)
        self.blocks, self.used = ceil_div(self.length, kernel.queries), 0
        self.batch = self.head = self.top = self.rows = constant(0)
        self.key_rows, self.value_rows = (self.matrix(_KEYS, self.width) for _ in range(2))
        self.scores = self.matrix(_KEYS, kernel.queries)

    def reserve(self, count: int) -> Value:
        start, self.used = self.used, self.used + ceil_div(count * self.dtype.itemsize, 64) * 64
        assert self.used <= WORKSPACE_BYTES
        return self.f.at(self.f.arguments[3], "i8", start)

    def matrix(self, rows: int, columns: int) -> microkernels.Matrix:
        """Its rows are an odd number of cache lines apart, so they spread over the cache."""
        line = 64 // self.dtype.itemsize
        pitch = (ceil_div(columns, line) | 1) * line
        return microkernels.Matrix(self.reserve(rows * pitch), pitch)

    def strides(self, name: str) -> tuple[int, ...]:
        shape, layout = self.types[name].shape, self.layouts.get(name)
        own = layout.strides if layout else row_major_strides(shape)
        return tuple(stride * (length > 1) for stride, length in zip(own, shape))

    def place(self, name: str, *point: Integer) -> Value:
        layout, element = self.layouts.get(name), "i8" if name == "mask" else self.element
        offset = self.f.affine(
            *zip(point, self.strides(name)), offset=layout.offset if layout else 0
        )
        return self.f.at(self.starts[name], element, offset)

    def of_head(self, name: str, first: Value, head: Value) -> microkernels.Matrix:
        return microkernels.Matrix(self.place(name, self.batch, first, head), self.strides(name)[1])

    def at(self, matrix: microkernels.Matrix, row: Integer, column: Integer = 0) -> Value:
        offset = self.f.affine((row, matrix.row_stride), offset=column)  # type: ignore[arg-type]
        return self.f.at(matrix.start, self.element, offset)

    def vector(self, pointer: Value) -> Value:
        return self.f.load(pointer, self.element, self.lanes)

    def number(self, value: float, lanes: int | None = None) -> Value:
        return literal(
            float(self.dtype.type(value)), self.dtype, self.lanes if lanes is None else lanes
        )

    def map_rows(
        self,
        count: Integer,
        source: microkernels.Matrix | None,
        target: microkernels.Matrix,
        factors: Value | None = None,
    ) -> None:
        """Rows of a head become those of `source`, or zeros, each times its one of `factors`."""
        f = self.f

        def one_row(row: Value) -> None:
            x = self.number(0, self.width)
            x = f.load(self.at(source, row), self.element, self.width) if source else x
            if factors:
                factor = f.load(f.at(factors, self.element, row), self.element)
                x = f.binary("fmul", x, f.splat(factor, self.width))
            f.store(self.at(target, row), x)

        f.loop(0, count, 1, one_row)

    def begin_queries(self, batch: Value, head: Value, block: Value) -> None:
        f, size = self.f, self.kernel.queries
        self.batch, self.head, self.top = batch, head, f.affine((block, size))
        self.rows = f.least(f.binary("sub", self.length, self.top), size)

    def transposed(self, name: str) -> Value:
        """The block's rows of an array like the query, as panels of columns."""
        panels = self.reserve(ceil_div(self.kernel.queries, self.panel) * self.panel_size)
        source, shape = self.of_head(name, self.top, self.head), (self.width, self.rows)
        microkernels.pack(
            self.f, self.dtype, source, shape, panels, self.panel, self.panel_size, transposed=True
        )
        return panels

    def _left(
        self, matrix: microkernels.Matrix, most: int, depth: Integer, transposed: bool
    ) -> microkernels.Left:
        assert not isinstance(matrix.row_stride, Value)
        down, along = (1, matrix.row_stride) if transposed else (matrix.row_stride, 1)
        rows = self.f.table([i * down for i in range(most)])
        return microkernels.Left(matrix.start, rows, self.f.table([0]), 1, depth, along)

    def score(
        self, rows: microkernels.Matrix, count: Value, panels: Value, out: microkernels.Matrix
    ) -> None:
        """out[key, query] = the dot product of a key's row and a query's column."""
        f, left = self.f, self._left(rows, _KEYS, self.width, False)
        tile = microkernels.tile_height(self.dtype, _KEYS, self.panel), self.panel

        def one_panel(column: Value) -> None:
            offset = f.affine((f.binary("udiv", column, self.panel), self.panel_size))
            right = microkernels.Matrix(f.at(panels, self.element, offset), self.panel)
            target = out._replace(start=self.at(out, 0, column))
            microkernels.multiply_panel(f, self.dtype, tile, left, right, target, count, 0)

        f.loop(0, self.rows, self.panel, one_panel)

    def mix(
        self,
        weights: microkernels.Matrix,
        count: Value,
        rows: microkernels.Matrix,
        out: microkernels.Matrix,
        *,
        by: str,
    ) -> None:
        """Add a weighted sum of `rows` to each row of `out`: a key's or a query's, as `by` says."""
        most, length, depth = _KEYS, count, self.rows
        if by == "query":
            most, length, depth = self.kernel.queries, self.rows, count
        left, panel = (
            self._left(weights, most, depth, by == "query"),
            microkernels.panel_width(self.dtype, self.width),
        )
        for column in range(0, self.width, panel):
            tile = (
                microkernels.tile_height(self.dtype, most, panel),
                min(panel, self.width - column),
            )
            right, target = (x._replace(start=self.at(x, 0, column)) for x in (rows, out))
            microkernels.multiply_panel(self.f, self.dtype, tile, left, right, target, length, 1)

    def for_visible_keys(self, body: Callable[[Value, Value], None]) -> None:
        """`body(first, count)` for each block of keys, once their rows have been copied."""
        f, options, start, end = self.f, self.kernel.options, constant(0), constant(self.keys)
        if options.left is not None:
            start = f.intrinsic("smax", start, f.binary("sub", self.top, options.left))
        if options.right is not None:
            end = f.least(end, f.affine((self.top, 1), (self.rows, 1), offset=options.right))
        if "lengths" in self.types:
            length = f.load(f.at(self.starts["lengths"], "i32", self.batch), "i32")
            end = f.least(end, f.cast("sext", length, "i64"))
        key_head = f.binary("udiv", self.head, self.heads // self.key_heads)

        def block(first: Value) -> None:
            count = f.least(f.binary("sub", end, first), _KEYS)
            for name, rows in ("key", self.key_rows), ("value", self.value_rows):
                self.map_rows(count, self.of_head(name, first, key_head), rows)
            body(first, count)

        with f.when(f.binary("icmp slt", start, end)):
            f.loop(start, end, _KEYS, block)

    def _per_score(self, name: str, key: Value, query: Value) -> Value:
        lanes = self.lanes if self.types[name].shape[3] > 1 else 0
        element = "i8" if name == "mask" else self.element
        found = self.f.load(self.place(name, self.batch, self.head, key, query), element, lanes)
        return self.f.splat(found, self.lanes)

    def finished(self, first: Value, row: Value, column: Value) -> tuple[Value, Value]:
        """A vector of scaled and biased scores, -inf where hidden, and which ones are not."""
        f, options, lanes = self.f, self.kernel.options, self.lanes
        key, query = f.binary("add", first, row), f.binary("add", self.top, column)
        x = f.binary(
            "fmul", self.vector(self.at(self.scores, row, column)), self.number(options.scale)
        )
        if "bias" in self.types:
            x = f.binary("fadd", x, self._per_score("bias", key, query))
        seen = constant(1, "i1", lanes)
        ahead = f.splat(f.cast("trunc", f.binary("sub", key, query), "i32"), lanes)
        for test, bound, sign in ("icmp sge", options.left, -1), ("icmp sle", options.right, 1):
            if bound is not None:
                limits = constants(range(sign * bound, sign * bound + lanes), "i32")
                seen = f.binary("and", seen, f.binary(test, ahead, limits))
        if "mask" in self.types:
            seen = f.binary(
                "and", seen, f.binary("icmp ne", self._per_score("mask", key, query), 0)
            )
        return f.select(seen, x, self.number(-math.inf)), seen

    def exp(self, x: Value) -> Value:
        return expanded(self.f, maths.exp, self.dtype, x)

    def as_tasks(
        self, counts: Sequence[int], task: Callable[..., None], products: int
    ) -> TaskFunction:
        f = self.f
        f.loop(f.arguments[1], f.arguments[2], 1, lambda number: task(*f.digits(number, counts)))
        f.do("ret void")
        scores = self.batches * self.heads * self.length * self.keys
        return TaskFunction(
            f, math.prod(counts), scores * (products * self.width + 30) // self.lanes
        )


class _Forward(_Blocks):
    def emit(self) -> TaskFunction:
        return self.as_tasks((self.batches, self.heads, self.blocks), self._task, 2)

    def _task(self, batch: Value, head: Value, block: Value) -> None:
        f, size = self.f, self.kernel.queries
        self.begin_queries(batch, head, block)
        panels, output, factors = (
            self.transposed("query"),
            self.matrix(size, self.width),
            self.reserve(size),
        )
        peaks, totals = (self.place(name, batch, head, self.top) for name in ("peak", "total"))
        f.store(peaks, self.number(-math.inf, size))
        f.store(totals, self.number(0, size))
        self.map_rows(self.rows, None, output)

        def attend(first: Value, count: Value) -> None:
            self.score(self.key_rows, count, panels, self.scores)
            f.loop(
                0,
                self.rows,
                self.lanes,
                lambda at: self._weigh(first, count, at, peaks, totals, factors),
            )
            self.map_rows(self.rows, output, output, factors)
            self.mix(self.scores, count, self.value_rows, output, by="query")

        self.for_visible_keys(attend)
        total, one = f.load(totals, self.element, size), self.number(1, size)
        empty = f.binary("fcmp oeq", total, 0)
        f.store(factors, f.binary("fdiv", one, f.select(empty, one, total)))
        self.map_rows(self.rows, output, self.of_head("output", self.top, head), factors)

    def _weigh(self, first: Value, count: Value, column: Value, *statistics: Value) -> None:
        """Turn scores into weights relative to the new peaks, and note how the old ones shrink."""
        f = self.f
        peaks, totals, factors = (f.at(x, self.element, column) for x in statistics)

        def find_peak(row: Value, peak: Value) -> list[Value]:
            x, _ = self.finished(first, row, column)
            f.store(self.at(self.scores, row, column), x)
            return [arithmetic(f, Op.MAX, self.dtype, x, peak)]

        def exponentiate(row: Value, total: Value) -> list[Value]:
            place = self.at(self.scores, row, column)
            f.store(place, weight := self.exp(f.binary("fsub", self.vector(place), shift)))
            return [f.binary("fadd", total, weight)]

        old = self.vector(peaks)
        (peak,) = f.loop(0, count, 1, find_peak, old)
        shift = f.select(f.binary("fcmp oeq", peak, self.number(-math.inf)), self.number(0), peak)
        (total,) = f.loop(0, count, 1, exponentiate, self.number(0))
        factor = self.exp(f.binary("fsub", old, shift))
        f.store(totals, f.intrinsic("fma", self.vector(totals), factor, total))
        f.store(peaks, peak)
        f.store(factors, factor)


class _Backward(_Blocks):
    def emit(self) -> TaskFunction:
        return self.as_tasks((self.kernel.parts, self.batches, self.key_heads), self._task, 5)

    def _task(self, part: Value, batch: Value, key_head: Value) -> None:
        f, group = self.f, self.heads // self.key_heads
        d_keys, d_values = (
            microkernels.Matrix(self.place(name, part, batch, key_head), self.width)
            for name in ("d_key", "d_value")
        )
        for gradient in d_keys, d_values:
            self.map_rows(self.keys, None, gradient)

        def one_block(member: Value, block: Value) -> None:
            self.begin_queries(batch, f.affine((key_head, group), (member, 1)), block)
            self._pull_back(d_keys, d_values)

        parts = self.kernel.parts
        f.loop(0, group, 1, lambda n: f.loop(part, self.blocks, parts, lambda k: one_block(n, k)))

    def _pull_back(self, d_keys: microkernels.Matrix, d_values: microkernels.Matrix) -> None:
        f, size = self.f, self.kernel.queries
        query_panels, d_output_panels = self.transposed("query"), self.transposed("d_output")
        queries, d_outputs, d_queries = (self.matrix(size, self.width) for _ in range(3))
        d_scores = self.matrix(_KEYS, size)
        for name, rows in ("query", queries), ("d_output", d_outputs):
            self.map_rows(self.rows, self.of_head(name, self.top, self.head), rows)
        self.map_rows(self.rows, None, d_queries)

        def visit(first: Value, count: Value) -> None:
            self.score(self.key_rows, count, query_panels, self.scores)
            self.score(self.value_rows, count, d_output_panels, d_scores)
            f.loop(0, self.rows, self.lanes, lambda at: self._weigh(first, count, at, d_scores))
            d_key, d_value = (x._replace(start=self.at(x, first)) for x in (d_keys, d_values))
            self.mix(self.scores, count, d_outputs, d_value, by="key")
            self.mix(d_scores, count, queries, d_key, by="key")
            self.mix(d_scores, count, self.key_rows, d_queries, by="query")

        self.for_visible_keys(visit)
        self.map_rows(self.rows, d_queries, self.of_head("d_query", self.top, self.head))

    def _weigh(
        self, first: Value, count: Value, column: Value, d_scores: microkernels.Matrix
    ) -> None:
        """Turn scores into weights, and the weights' cotangents into those of the raw scores."""
        f, query = self.f, self.f.binary("add", self.top, column)
        shift, logsum, term = (
            self.vector(self.place(name, self.batch, self.head, query))
            for name in ("shift", "logsum", "term")
        )

        def one_row(row: Value) -> None:
            x, seen = self.finished(first, row, column)
            weight = self.exp(f.binary("fsub", f.binary("fsub", x, shift), logsum))
            f.store(self.at(self.scores, row, column), weight)
            place = self.at(d_scores, row, column)
            change = f.binary("fmul", weight, f.binary("fsub", self.vector(place), term))
            scaled = f.binary("fmul", change, self.number(self.kernel.options.scale))
            f.store(place, f.select(seen, scaled, self.number(0)))

        f.loop(0, count, 1, one_row)


def _block_of_queries(query: Array, key: Array) -> int:
    """How many queries a block has, or 0 if these kernels do not suit."""
    _, length, _, width = query.shape
    if not (query.size and key.size) or length < _MIN_QUERIES or width > _MAX_HEAD:
        return 0
    if query.dtype not in dtypes.FLOATING or length + key.shape[1] >= 2**29:
        return 0
    wide = dtypes.widened(query.dtype)
    is_tall = length > 256 and width * wide.itemsize <= _MAX_ROW_BYTES
    return max(microkernels.panel_width(wide, 1 << 10), 64 if is_tall else 32)


def _call(
    options: Options, size: int, parts: int, results: dict[str, ArrayType], **given: Array | None
) -> list[Array]:
    operands = {name: x for name, x in given.items() if x is not None}
    wide, (_, length, _, _) = dtypes.widened(operands["query"].dtype), operands["query"].shape
    reach = length + operands["key"].shape[1]
    for name, x in operands.items():
        x = converted(x, wide) if x.dtype in dtypes.FLOATING else x
        x = swap_last(x) if name in ("bias", "mask") else x
        by_query = name in ("bias", "mask", "shift", "logsum", "term") and x.shape[-1] > 1
        operands[name] = pad_axis(x, x.ndim - 1, 0, -length % size) if by_query else x
    left, right = (x and max(-reach, min(x, reach)) for x in (options.left, options.right))
    arrays = (*((name, x.type) for name, x in operands.items()), *results.items())
    kernel = _Attention(options._replace(left=left, right=right), arrays, size, parts)
    return library_call(*operands.values(), kernel=kernel, types=tuple(results.values()))


def _forward(options: Options, *, query: Array, key: Array, **others: Array) -> Any:
    if not (size := _block_of_queries(query, key)):
        return None
    (batch, length, heads, _), wide = query.shape, dtypes.widened(query.dtype)
    per_query = ArrayType((batch, heads, length + -length % size), wide)
    results = {"output": ArrayType(query.shape, wide), "peak": per_query, "total": per_query}
    output, *statistics = _call(options, size, 0, results, query=query, key=key, **others)
    peak, total = (slice_axis(x, 2, 0, length) for x in statistics)
    empty = peak == -math.inf
    return [
        converted(output, query.dtype),
        where(empty, 0, peak),
        where(empty, math.inf, log(total)),
    ]


def _backward(
    options: Options,
    *,
    bias_gradient: bool,
    query: Array,
    key: Array,
    output: Array,
    d_logsum: Array | None = None,
    **others: Array,
) -> Any:
    if bias_gradient or not (size := _block_of_queries(query, key)):
        return None
    (batch, keys, key_heads, width), wide = key.shape, dtypes.widened(query.dtype)
    parts = max(1, min(_MIN_TASKS // (batch * key_heads), query.shape[1] // (2 * size)))
    per_key = ArrayType((parts, batch, key_heads, keys, width), wide)
    results = {"d_query": ArrayType(query.shape, wide), "d_key": per_key, "d_value": per_key}
    term = row_terms(output, others["d_output"], d_logsum)
    d_query, *sums = _call(options, size, parts, results, query=query, key=key, term=term, **others)
    gradients = [d_query, *(permuted(sum_over(x, [0]), (0, 2, 1, 3)) for x in sums)]
    return [converted(x, query.dtype) for x in gradients]


LOWERINGS: dict[Any, Any] = {attention: by_name(_forward), attention_backward: by_name(_backward)}

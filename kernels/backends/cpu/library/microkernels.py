"""The microkernels of matmuls. Each is compiled once, and serves every shape."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from functrace.core.dtypes import DType
from functrace.core.types import ceil_div
from functrace.kernels.backends.cpu.library.routines import routine
from functrace.kernels.backends.cpu.library.terms import Terms
from functrace.kernels.backends.cpu.llvm.builder import (
    Function,
    Integer,
    Value,
    constant,
)
from functrace.kernels.backends.cpu.llvm.instructions import element_of
from functrace.kernels.backends.cpu.machine import processor
from functrace.kernels.ir.sizes import varies

_ROWS_AT_ONCE = 8


def lanes_of(dtype: DType) -> int:
    return processor().vector_bytes // dtype.itemsize


def panel_width(dtype: DType, n: int) -> int:
    """How many columns a tile has: the same whole number of vectors for all panels but the last."""
    vectors = ceil_div(n, lanes_of(dtype))
    panels = ceil_div(vectors, processor().registers // 8)
    return lanes_of(dtype) * ceil_div(vectors, panels)


def _pairs_rows(dtype: DType, columns: int) -> bool:
    """Whether the last vector of a tile's row is half empty, and so can serve two rows. That takes
    a blend, which AVX-512 would run on a unit that does FMAs."""
    lanes = lanes_of(dtype)
    is_half = 0 < columns % lanes <= lanes // 2 and columns > lanes
    return is_half and dtype.kind == "f" and processor().vector_bytes == 32


@functools.lru_cache(1024)
def _best_tile(dtype: DType, m: int, columns: int, ragged: bool = False) -> tuple[float, int]:
    """The cycles for each term of m rows, and the height. A core does two FMAs and two loads in a
    cycle, needs eight sums in flight to keep busy, and a register for each."""
    vectors, pairs = ceil_div(columns, lanes_of(dtype)), _pairs_rows(dtype, columns)
    spare = processor().registers - vectors - 1 - (pairs or ragged or dtype.kind == "i")
    sums = {height: height * vectors - pairs * (height // 2) for height in range(1, 9)}
    cycles = lambda height: max(sums[height], height + vectors, 8.5) / 2 + 0.2
    return min((ceil_div(m, h) * cycles(h), h) for h, count in sums.items() if count <= spare)


def tile_height(dtype: DType, m: int, columns: int, ragged: bool = False) -> int:
    """A `ragged` tile, whose width is known only at run time, may need a register for a mask."""
    return _best_tile(dtype, int(m), int(columns), ragged)[1]


def best_width(dtype: DType, m: int, n: int) -> int:
    """As `panel_width`, or a vector more if the tiles then waste less."""
    usual = panel_width(dtype, n)

    def cycles(width: int) -> float:
        whole, rest = divmod(n, width)
        return whole * _best_tile(dtype, m, width)[0] + (rest and _best_tile(dtype, m, rest)[0])

    wider = usual + lanes_of(dtype)
    return wider if n > usual and 1.02 * cycles(wider) < cycles(usual) else usual


class Left(NamedTuple):
    """Element (i, s * run + j) is at `start + rows[i] + starts[s] + j * step`, for s < `runs`."""

    start: Value
    rows: Value
    starts: Value
    runs: Integer
    run: Integer
    step: Integer


class Matrix(NamedTuple):
    """A matrix whose rows are each in one piece."""

    start: Value
    row_stride: Integer


@routine
def _tile_kernel(
    name: str, dtype: DType, height: int, columns: int, ragged: int, kind: int
) -> Function:
    """If `ragged`, one more argument says how many columns the last vector has."""
    element, lanes, terms = element_of(dtype), lanes_of(dtype), Terms(kind)
    narrow, add = terms.left_element(dtype), "fadd" if dtype.kind == "f" else "add"
    kinds = ("ptr", "ptr", "ptr", "i64", "i64", "i64", "ptr", "i64", "ptr", "i64", "i64", "i64")
    f = Function(name, kinds + ("i64",) * ragged)
    a, b, c = Left(*f.arguments[:6]), Matrix(*f.arguments[6:8]), Matrix(*f.arguments[8:10])
    rows, adding, *rest = f.arguments[10:]
    pairs, half = height // 2 * (terms == Terms.PLAIN and _pairs_rows(dtype, columns)), lanes // 2
    # The first column and the length of each vector. The last steps back, and so needs no mask.
    parts: list[tuple[int, Integer]] = [(at, lanes) for at in range(0, columns, lanes)]
    if ragged or columns < lanes:
        parts[-1] = parts[-1][0], rest[0] if ragged else columns
    else:
        length = half if 0 < columns % lanes <= half else lanes
        parts[-1] = columns - length, length
    # Each sum is of a vector of b, for one row of a or for two.
    tile: list[tuple[tuple[int, ...], int]]
    tile = [((i,), j) for i in range(height) for j in range(len(parts) - (i < 2 * pairs))]
    tile += [((2 * i, 2 * i + 1), len(parts) - 1) for i in range(pairs)]
    tile.sort(key=lambda x: x[0][-1])

    def load(place: Value, count: Integer) -> Value:
        if count == half:
            return f.shuffle(f.load(place, element, half), [*range(half)] * 2)
        return f.load_first(place, element, lanes, count)

    def strip(top: Value) -> None:
        # Past the last row, the tile repeats it, and stores the same values again.
        last = f.binary("sub", rows, 1)
        numbers = [f.least(f.binary("add", top, i), last) for i in range(height)]
        lines = [f.at(a.start, narrow, f.word(a.rows, i, "i64")) for i in numbers]

        def step(_: Value, along: Value, row: Value, *sums: Value) -> list[Value]:
            right, updated = [load(f.at(row, element, at), n) for at, n in parts], []
            left = functools.cache(
                lambda i: terms.left_vector(f, f.at(lines[i], narrow, along), dtype, lanes)
            )
            for total, ((i, *other), j) in zip(sums, tile):
                blend = [*range(half), *range(lanes + half, 2 * lanes)]
                factor = f.shuffle(left(i), blend, left(*other)) if other else left(i)
                updated.append(terms.added(f, total, factor, right[j]))
            return [f.binary("add", along, a.step), f.at(row, element, b.row_stride), *updated]

        def segment(number: Value, *state: Value) -> Sequence[Value]:
            return f.loop(0, a.run, 1, step, f.word(a.starts, number, "i64"), *state)[1:]

        zeros = [constant(0, element, lanes)] * len(tile)
        sums = f.loop(0, a.runs, 1, segment, b.start, *zeros)[1:]
        starts = [f.at(c.start, element, f.binary("mul", i, c.row_stride)) for i in numbers]
        pieces = [
            (f.shuffle(x, [*range(half, lanes)] * 2) if position else x, i, j)
            for x, (own, j) in zip(sums, tile)
            for position, i in enumerate(own)
        ]
        sums = [x for x, _, _ in pieces]
        places = [(f.at(starts[i], element, parts[j][0]), parts[j][1]) for _, i, j in pieces]
        for test in "icmp eq", "icmp ne":
            with f.when(f.binary(test, adding, 0)):
                values = [
                    f.binary(add, x, load(place, n)) if test == "icmp ne" else x
                    for x, (place, n) in zip(sums, places)
                ]
                for value, (place, n) in zip(values, places):
                    f.store_first(place, value, n)

    f.loop(0, rows, height, strip)
    return f


def multiply_panel(
    f: Function,
    dtype: DType,
    tile: tuple[int, int],
    a: Left,
    b: Matrix,
    c: Matrix,
    rows: Integer,
    adding: Integer,
    terms: Terms = Terms.PLAIN,
    widest: int = 0,
) -> None:
    """c = a @ b, or c += a @ b if `adding` is not 0. `tile` is (height, the columns of b),
    and columns that vary are at most `widest`, or else those of the usual panel."""
    (height, columns), lanes, arguments = tile, lanes_of(dtype), (*a, *b, *c, rows, adding)
    if not varies(columns):
        f.call(_tile_kernel(dtype, height, columns, False, terms), *arguments)
        return
    last = (columns - 1) % lanes + 1
    for whole in range(0, widest or panel_width(dtype, 1 << 10), lanes):
        with f.when(f.binary("icmp eq", columns - last, whole)):
            f.call(_tile_kernel(dtype, height, whole + lanes, True, terms), *arguments, last)


def _whole_then_ragged(
    f: Function, length: Value, step: int, span: int, move: Callable[[Value, Value | None], None]
) -> None:
    """`move(at, mask)` for every `step`, with a mask where `span` elements would pass the end."""

    def one(at: Value) -> None:
        left = f.binary("sub", length, at)
        with f.when(f.binary("icmp sge", left, span)):
            move(at, None)
        with f.when(f.binary("icmp slt", left, span)):
            move(at, f.first_lanes(left, span))

    f.loop(0, length, step, one)


def packed_width(width: int) -> int:
    """The row stride within a packed panel."""
    return width if width > 8 else 1 << (width - 1).bit_length()


@routine
def _packing_kernel(name: str, dtype: DType, width: int, transposed: int) -> Function:
    element, span, lanes = element_of(dtype), packed_width(width), lanes_of(dtype)
    f = Function(name, ("ptr", "i64", "i64", "i64", "ptr", "i64"))
    source, stride, depth, columns, target, panel_stride = f.arguments

    def place(k: Value, column: Value) -> Value:
        panel = f.binary("mul", f.binary("udiv", column, width), panel_stride)
        within = f.binary("urem", column, width) if transposed else 0
        return f.at(target, element, f.affine((k, span), (panel, 1), offset=within))

    def lines_from(first: Value, count: int, end: Value) -> list[Value]:
        numbers = (
            f.least(f.binary("add", first, j), f.binary("sub", end, 1)) for j in range(count)
        )
        return [f.at(source, element, f.binary("mul", j, stride)) for j in numbers]

    def copy_rows(k: Value) -> None:
        lines = lines_from(k, _ROWS_AT_ONCE, depth)

        def move(column: Value, mask: Value | None) -> None:
            corner = place(k, column)
            for i, line in enumerate(lines):
                row = f.load(f.at(line, element, column), element, span, mask)
                f.store(f.at(corner, element, i * span), row)

        _whole_then_ragged(f, columns, width, span, move)

    def transpose_columns(first: Value) -> None:
        lines = lines_from(first, lanes, columns)

        def move(k: Value, mask: Value | None) -> None:
            block = [f.load(f.at(line, element, k), element, lanes, mask) for line in lines]
            corner = place(k, first)
            for i, row in enumerate(f.transposed(block)):
                f.store(f.at(corner, element, i * span), row)

        _whole_then_ragged(f, depth, lanes, lanes, move)

    if transposed:
        f.loop(0, columns, lanes, transpose_columns)
    else:
        f.loop(0, depth, _ROWS_AT_ONCE, copy_rows)
    return f


def panel_size(dtype: DType, depth: int, width: int) -> int:
    """Elements from one packed panel to the next. An odd size spreads them over the cache."""
    block = max(lanes_of(dtype), _ROWS_AT_ONCE)
    return ceil_div(depth, block) * block * packed_width(width) + 64 // dtype.itemsize


def pack(
    f: Function,
    dtype: DType,
    source: Matrix,
    shape: tuple[Integer, Integer],
    target: Value,
    width: int,
    panel_stride: int,
    *,
    transposed: bool = False,
) -> None:
    """Copy a (depth, columns) matrix into panels. If `transposed`, `source` is its transpose, and
    `width` is a whole number of vectors."""
    f.call(_packing_kernel(dtype, width, transposed), *source, *shape, target, panel_stride)

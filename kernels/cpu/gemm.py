"""Matrix products. Each gets a small driver, and all share a few register-tile routines.

The right operand comes in panels one tile wide, and the left is read where it lies. A task never
splits the sum, so results do not depend on the number of threads.
"""

import functools
import math

from functrace.core.dtypes import DType
from functrace.kernels.cpu.assembler import Function, Value, constant, constants, module_text
from functrace.kernels.cpu.instructions import element_of
from functrace.kernels.cpu.kernel_code import TaskFunction
from functrace.kernels.cpu.machine import Library, compile_module, processor
from functrace.kernels.plan import Product

_PANEL_BYTES = 96 << 10  # of the right operand, reused from the second-level cache
_DEEPEST_BLOCK = 512
_ENOUGH_TASKS = 64


def _lanes(dtype: DType) -> int:
    return processor().vector_bytes // dtype.itemsize


def panel_width(dtype: DType, n: int) -> int:
    """The widest tile, unless a narrower one wastes much less on the last panel."""
    lanes, widest = _lanes(dtype), processor().registers // 8
    cost = lambda vectors: -(-n // (vectors * lanes)) * (vectors + 0.4)
    return lanes * min(range(widest, 0, -1), key=cost)


def _tile_height(m: int, vectors: int) -> int:
    tallest = min(8, (processor().registers - vectors - 1) // vectors, 6 if vectors == 4 else 8)
    strips = -(-m // tallest)
    return -(-m // strips) if strips <= 4 else tallest


@functools.cache
def _tile_routine(dtype: DType, height: int, vectors: int, ragged: bool) -> str:
    """Compile `c[:rows, :columns] (+)= a[:rows, :depth] @ b[:depth]` for one panel b, in strips."""
    element, lanes = element_of(dtype), _lanes(dtype)
    name = f"functrace_tile_{element}_{height}x{vectors}{'_ragged' * ragged}"
    f = Function(
        name, ("ptr", "i64", "i64", "ptr", "i64", "ptr", "i64", "i64", "i64", "i64", "i64")
    )
    a, a_row, a_column, b, b_row, c, c_row, rows, columns, depth, adding = f.arguments
    limit = f.splat(f.cast("trunc", columns, "i32"), lanes)
    masks = [
        f.binary("icmp slt", constants(range(j * lanes, (j + 1) * lanes), "i32"), limit)
        if ragged
        else None
        for j in range(vectors)
    ]

    def strip(top: Value) -> None:
        # Past the last row, the tile repeats it, and stores the same values again.
        numbers = [
            f.least(f.binary("add", top, i), f.binary("sub", rows, 1)) for i in range(height)
        ]
        lines = [f.at(a, element, f.binary("mul", i, a_row)) for i in numbers]

        def step(k: Value, *sums: Value) -> list[Value]:
            row, along = f.at(b, element, f.binary("mul", k, b_row)), f.binary("mul", k, a_column)
            right = [f.load(f.at(row, element, j * lanes), element, lanes) for j in range(vectors)]
            updated = []
            for i, line in enumerate(lines):
                left = f.splat(f.load(f.at(line, element, along), element), lanes)
                updated += [
                    f.intrinsic("fma", left, x, sums[i * vectors + j]) for j, x in enumerate(right)
                ]
            return updated

        sums = f.loop(0, depth, 1, step, *[constant(0, element, lanes)] * (height * vectors))
        starts = [f.at(c, element, f.binary("mul", i, c_row)) for i in numbers]
        places = [
            (f.at(start, element, j * lanes), masks[j]) for start in starts for j in range(vectors)
        ]
        for test in "icmp eq", "icmp ne":
            with f.when(f.binary(test, adding, 0)):
                values = sums
                if test == "icmp ne":
                    values = [
                        f.binary("fadd", x, f.load(p, element, lanes, m))
                        for x, (p, m) in zip(sums, places)
                    ]
                for value, (place, mask) in zip(values, places):
                    f.store(place, value, mask)

    f.loop(0, rows, height, strip)
    f.do("ret void")
    Library(compile_module(module_text([f]))).publish(name)
    return name


def _even_block(length: int, most: int, multiple: int = 1) -> int:
    """A block length of at most about `most` that leaves the last block nearly full."""
    blocks = -(-length // most)
    return -(-length // (blocks * multiple)) * multiple


def emit_product(product: Product, name: str) -> TaskFunction:
    """The arguments are the call's context, then the addresses of a, b and the result."""
    dtype, m, n, k, a, b = (
        product.dtype,
        product.m,
        product.n,
        product.k,
        product.a_layout,
        product.b_layout,
    )
    assert b.column_stride == 1 and b.panel
    element, width, batches = element_of(dtype), b.panel, math.prod(product.batch)
    vectors, panels = width // _lanes(dtype), -(-n // width)
    height = _tile_height(m, vectors)
    depth = _even_block(k, min(_DEEPEST_BLOCK, _PANEL_BYTES // (width * dtype.itemsize)))
    tall, wide = _even_block(m, 24 * height, height), _even_block(panels, 8)
    count = lambda: batches * -(-m // tall) * -(-panels // wide)
    while (
        count() < _ENOUGH_TASKS
        and (wide > 1 or tall > height)
        and tall * wide * width * k > 1 << 17
    ):
        if wide > 1 and (wide * width >= tall or tall == height):
            wide = -(-wide // 2)
        else:
            tall = -(-tall // (2 * height)) * height

    f = Function(name, ("ptr", "i64", "i64"))
    left, right, out = (f.word(f.arguments[0], number) for number in (1, 2, 3))

    def task(number: Value) -> None:
        *batch, block_row, block_column = f.digits(
            number, (*product.batch, -(-m // tall), -(-panels // wide))
        )
        top, first = f.affine((block_row, tall)), f.affine((block_column, wide))
        rows, end = (
            f.least(f.binary("sub", m, top), tall),
            f.least(f.binary("add", first, wide), panels),
        )
        out_strides = [m * n * math.prod(product.batch[i + 1 :]) for i in range(len(batch))]

        def multiply(start: Value, panel: Value) -> None:
            a_at = f.affine(
                *zip(batch, a.batch_strides),
                (top, a.row_stride),
                (start, a.column_stride),
                offset=a.offset,
            )
            b_at = f.affine(
                *zip(batch, b.batch_strides),
                (panel, b.panel_stride),
                (start, b.row_stride),
                offset=b.offset,
            )
            out_at = f.affine(*zip(batch, out_strides), (top, n), (panel, width))
            columns = f.affine((panel, -width), offset=n)
            arguments = (
                *(f.at(left, element, a_at), a.row_stride, a.column_stride),
                *(f.at(right, element, b_at), b.row_stride, f.at(out, element, out_at), n),
                *(rows, f.least(columns, width), f.least(f.binary("sub", k, start), depth), start),
            )
            for ragged in {n < width, n % width > 0}:
                with f.when(f.binary("icmp slt" if ragged else "icmp sge", columns, width)):
                    f.call(_tile_routine(dtype, height, vectors, ragged), *arguments)

        f.loop(0, k, depth, lambda start: f.loop(first, end, 1, functools.partial(multiply, start)))

    f.loop(f.arguments[1], f.arguments[2], 1, task)
    f.do("ret void")
    return TaskFunction(f, count(), batches * m * panels * vectors * k // 2)

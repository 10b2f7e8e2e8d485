"""The tiled matmul, for any sizes, strides and float types.

A workgroup computes one tile of the result, and each of its threads keeps a few rows and columns of
that in registers. The operands pass through workgroup memory in slabs of `DEPTH` terms, in vectors
of four along whichever axis is contiguous. The next slab is fetched while this one is multiplied.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from functrace.core import dtypes
from functrace.core.dtypes import HALF, DType
from functrace.core.types import ceil_div
from functrace.kernels.backend import Product
from functrace.kernels.backends.wgpu.capabilities import Capabilities
from functrace.kernels.backends.wgpu.codegen.expressions import type_of
from functrace.kernels.backends.wgpu.codegen.shaders import Launchable, launchable
from functrace.kernels.backends.wgpu.codegen.storage import Storage
from functrace.kernels.backends.wgpu.parts import Generated, Use
from functrace.kernels.ir.plan import Layout, Matmul

DEPTH = 16
_PITCH = DEPTH // 4 + 1  # vectors between the lines of a slab; being odd, it spreads over the banks
_MAX_TERMS = 1 << 14  # that one accumulator adds in turn
# In cycles: the least that a slab takes, and a second launch. A processor's FMAs and bytes in one.
_SLAB_LATENCY, _LAUNCH, _FMAS, _BYTES = 700, 9000, 128, 12

Digits = Sequence[tuple[int, int]]  # the (extent, stride) of each, outermost first


class Tiling(NamedTuple):
    """A workgroup's `height` and `width`, a thread's `rows` and `columns`, and their efficiency."""

    height: int
    width: int
    rows: int
    columns: int
    efficiency: float

    @property
    def threads(self) -> int:
        return self.height * self.width // (self.rows * self.columns)

    def tiles(self, m: int, n: int) -> int:
        return ceil_div(m, self.height) * ceil_div(n, self.width)


TILINGS = [
    Tiling(32, 32, 4, 4, 0.35),
    Tiling(128, 16, 4, 4, 0.3),
    Tiling(16, 128, 4, 4, 0.3),
    Tiling(64, 64, 4, 4, 0.5),
    Tiling(128, 32, 8, 4, 0.55),
    Tiling(64, 64, 8, 4, 0.65),
    Tiling(64, 128, 8, 8, 0.7),
    Tiling(128, 64, 8, 8, 0.7),
    Tiling(128, 128, 8, 8, 0.75),
]


def _tilings(itemsize: int, capabilities: Capabilities) -> list[Tiling]:
    if capabilities.is_software:  # which would take seconds to compile a larger one
        return TILINGS[:1]
    return [
        x
        for x in TILINGS
        if (x.height + x.width) * _PITCH * 4 * itemsize <= capabilities.shared_bytes
        and x.rows * x.columns * itemsize <= 256
        and x.threads <= capabilities.max_threads
    ]


def _cycles(
    tiling: Tiling, parts: int, processors: int, batches: int, m: int, n: int, k: int
) -> float:
    waves = ceil_div(batches * parts * tiling.tiles(m, n), processors)
    slab = waves * tiling.height * tiling.width * DEPTH / (_FMAS * tiling.efficiency)
    summing = _LAUNCH + parts * batches * m * n * 8 / (processors * _BYTES)
    return (ceil_div(k, parts * DEPTH) + 1) * (slab + _SLAB_LATENCY / waves) + summing * (parts > 1)


@functools.lru_cache(1024)
def split_k(capabilities: Capabilities, product: Product) -> int:
    """Deep products are cut so as to fill the device, and to keep their sums accurate."""
    k = product.k
    least, sizes = ceil_div(k, _MAX_TERMS), (capabilities.processors, *product[2:])
    counts = [least << n for n in range(9) if not n or k >> n >= least * 4 * DEPTH]
    tilings = _tilings(4, capabilities)
    return min(counts, key=lambda parts: min(_cycles(x, parts, *sizes) for x in tilings))


def _digits(outer: Digits, length: int, stride: int) -> Digits:
    return [*outer, (length // math.prod(extent for extent, _ in outer), stride)]


def _offset(index: str, digits: Digits, type: str) -> str:
    terms, below = [], 1
    for place, (extent, stride) in reversed(list(enumerate(digits))):
        digit = index + f" / {below}" * (below > 1) + f" % {extent}" * (place > 0)
        terms += [f"{type}({digit}) * {stride}"] * (stride > 0 and extent > 1)
        below *= extent
    return " + ".join(terms) or f"{type}(0)"


class _Operand:
    """Either operand, as `length` lines of terms. A tile has `side` of those lines."""

    def __init__(
        self, storage: Storage, region: int, step: Matmul, tiling: Tiling, layout: Layout
    ) -> None:
        rows, columns = (step.k, step.n) if region else (step.m, step.k)
        axes = [
            _digits(layout.outer_rows, rows, layout.row_stride),
            _digits(layout.outer_columns, columns, layout.column_stride),
        ]
        self.lines, self.terms = axes[::-1] if region else axes
        self.name, self.length, self.side = (
            "ab"[region],
            (step.m, step.n)[region],
            (tiling.height, tiling.width)[region],
        )
        self.storage, self.region, self.dtype, self.layout = storage, region, step.dtype, layout
        self.batch = list(zip(step.batch, layout.batch_strides))
        self.threads, self.type = tiling.threads, storage.index_type(region)
        self.real = type_of(dtypes.widened(step.dtype))
        self.along_terms = (self.terms[-1][1] or math.inf) <= (self.lines[-1][1] or math.inf)
        near, far = (self.terms, self.lines) if self.along_terms else (self.lines, self.terms)
        others = [stride for extent, stride in (*self.batch, *near[:-1], *far) if extent > 1]
        self.is_aligned = near[-1][1] == 1 and math.gcd(4, near[-1][0], layout.offset, *others) == 4
        self.moves = range(ceil_div(self.side * DEPTH // 4, tiling.threads))

    @property
    def declaration(self) -> str:
        count = self.side * (_PITCH if self.along_terms else DEPTH // 4)
        return f"var<workgroup> {self.name}: array<vec4<{self.real}>, {count}>;"

    def _vector(self, move: int) -> tuple[str, str, str]:
        """Of the vector that a thread moves: its first line and term, and its place in the slab.

        Lines that lie along their terms are dealt out, so that neighbouring threads read
        neighbouring ones although each has four in a row.
        """
        quarter, number = self.side // 4, f"(thread + {move * self.threads})"
        if self.side * DEPTH // 4 < self.threads:  # several threads do the same
            number = f"(thread % {self.side * DEPTH // 4})"
        if not self.along_terms:
            return f"{number} % {quarter} * 4", f"{number} / {quarter}", number
        dealt, part = f"{number} / {DEPTH // 4}", f"{number} % {DEPTH // 4}"
        line = f"{dealt} % {quarter} * 4 + {dealt} / {quarter}"
        return line, f"{part} * 4", f"{dealt} * {_PITCH} + {part}"

    def start(self, first: str) -> Iterator[str]:
        """Lines beyond the last repeat it, and give results that are not stored."""
        name, type = self.name, self.type
        yield f"let {name}_item = {_offset('item', self.batch, type)} + {self.layout.offset};"
        last = self.length - (4 if self.is_aligned and not self.along_terms else 1)
        for move in self.moves:
            for lane in range(1 if self.along_terms or self.is_aligned else 4):
                line = f"min({first} + {self._vector(move)[0]} + {lane}, {last}u)"
                offset = _offset(line, self.lines, type)
                yield f"let {name}{move}_at{lane} = {name}_item + {offset};"
            yield f"var {name}{move}: vec4<{self.real}>;"

    def fetch(self, is_ragged: bool) -> Iterator[str]:
        """The slab from term `k` on, into registers. Terms from `end` on are zero."""
        widened = lambda x: f"from_{self.dtype.name}({x})" if self.dtype in HALF else x
        for move in self.moves:
            own, lanes = f"{self.name}{move}", []
            for lane in range(1 if self.is_aligned else 4):
                term = f"(k + {self._vector(move)[1]} + {lane * self.along_terms})"
                start = f"{own}_at{0 if self.along_terms else lane}"
                load = self.storage.function(self.region, "load", 4 if self.is_aligned else 1)
                value = f"{load}({start} + {_offset(term, self.terms, self.type)})"
                if self.is_aligned:
                    parts = ", ".join(widened(f"x.{part}") for part in "xyzw")
                    text = f"let x = {value}; {own} = vec4({parts});"
                else:
                    text = f"{own}.{'xyzw'[lane]} = {widened(value)};"
                lanes.append(f"if {term} < end " * is_ragged + f"{{ {text} }}")
            yield f"{own} = vec4<{self.real}>(); " * is_ragged + " ".join(lanes)

    def share(self) -> Iterator[str]:
        for move in self.moves:
            yield f"{self.name}[{self._vector(move)[2]}] = {self.name}{move};"

    def read(self, place: str, groups: int, term: int) -> tuple[list[str], list[list[str]]]:
        """Statements, and then a thread's values of term `4 * quad + term`, by fours of lines."""
        name, quarter, reads, values = self.name, self.side // 4, [], []
        for group in range(groups):
            own, first = f"{name}_{group}_", group * quarter // groups
            if not self.along_terms:
                shift = f"quad * {self.side} + {term * quarter + first}"
                reads.append(f"let {own}{term} = {name}[{place} + {shift}];")
                values.append([f"{own}{term}.{part}" for part in "xyzw"])
                continue
            for line in range(4 * (term % 4 == 0)):
                step = (line * quarter + first) * _PITCH + term // 4
                reads.append(
                    f"let {own}{line}_{term // 4} = {name}[{place} * {_PITCH} + quad + {step}];"
                )
            values.append([f"{own}{line}_{term // 4}.{'xyzw'[term % 4]}" for line in range(4)])
        return reads, values


def _products(a: _Operand, b: _Operand, tiling: Tiling) -> Iterator[str]:
    unrolled = 4 if a.storage.capabilities.is_software else DEPTH
    is_rolled = unrolled < DEPTH
    yield (
        f"for (var quad = 0u; quad < {DEPTH // 4}; quad++) {{"
        if is_rolled
        else "{ const quad = 0u;"
    )
    for term in range(unrolled):
        left_reads, left = a.read("down", tiling.rows // 4, term)
        right_reads, right = b.read("across", tiling.columns // 4, term)
        yield from left_reads + right_reads
        for row, x in enumerate(value for group in left for value in group):
            for group, y in enumerate(right):
                yield f"c{row}_{group} = fma(vec4({x}), vec4({', '.join(y)}), c{row}_{group});"
    yield "}"


def _stores(storage: Storage, step: Matmul, tiling: Tiling) -> Iterator[str]:
    dtype, type, (m, n) = storage.regions[2].dtype, storage.index_type(2), (step.m, step.n)
    narrowed = lambda x: f"to_{dtype.name}({x})" if dtype in HALF else x
    for row in range(tiling.rows):
        for group in range(tiling.columns // 4):
            y = f"(top + down * 4 + {row // 4 * tiling.height // (tiling.rows // 4) + row % 4})"
            x = f"(left + across * 4 + {group * tiling.width // (tiling.columns // 4)})"
            values = [narrowed(f"c{row}_{group}.{part}") for part in "xyzw"]
            for lane, value in enumerate([f"vec4({', '.join(values)})"] if n % 4 == 0 else values):
                store = storage.function(2, "store", 4 if n % 4 == 0 else 1)
                place = f"({type}(matrix) * {m} + {type}({y})) * {n} + {type}({x}) + {lane}"
                yield f"if {y} < {m} && {x} + {lane} < {n} {{ {store}({place}, {value}); }}"


def _shader(step: Matmul, tiling: Tiling, storage: Storage) -> Launchable:
    a, b = (
        _Operand(storage, k, step, tiling, x) for k, x in enumerate((step.a_layout, step.b_layout))
    )
    batches, tiles, wide = (
        math.prod(step.batch),
        tiling.tiles(step.m, step.n),
        ceil_div(step.n, tiling.width),
    )
    share = ceil_div(step.k, step.parts * DEPTH) * DEPTH
    is_ragged = share * step.parts != step.k
    # A subgroup covers a patch of the tile, and so reads few distinct vectors of each slab.
    side = tiling.width // tiling.columns
    patch = min(side, 8)
    fetch = [*a.fetch(is_ragged), *b.fetch(is_ragged)]
    inside = [
        *a.share(),
        *b.share(),
        "workgroupBarrier();",
        f"k += {DEPTH}u;",
        f"slab++; if slab < {share // DEPTH} {{",
        *(f"  {line}" for line in fetch),
        "}",
        *_products(a, b, tiling),
        f"if slab == {share // DEPTH} {{ break; }}",
        "workgroupBarrier();",
    ]
    sums = [f"c{row}_{group}" for row in range(tiling.rows) for group in range(tiling.columns // 4)]
    lines = [
        f"let matrix = group / {tiles}; let item = matrix % {batches};",
        f"let top = group % {tiles} / {wide} * {tiling.height};",
        f"let left = group % {wide} * {tiling.width};",
        f"let across = thread / 32 % {side // patch} * {patch} + thread % {patch};",
        f"let down = thread / {32 * side // patch} * {32 // patch} + thread % 32 / {patch};",
        f"var k = matrix / {batches} * {share}; let end = min(k + {share}, {step.k}u);",
        *a.start("top"),
        *b.start("left"),
        *(f"var {name} = vec4<{a.real}>();" for name in sums),
        *fetch,
        "var slab = 0u;",
        "loop {",
        *(f"  {line}" for line in inside),
        "}",
        *_stores(storage, step, tiling),
    ]
    head, groups = f"{a.declaration}\n{b.declaration}", step.parts * batches * tiles
    made = launchable(storage, "\n".join(lines), groups, tiling.threads, head)
    return made._replace(shader=made.shader._replace(is_checked=False))  # checks would cost a tenth


def best_tiling(step: Matmul, capabilities: Capabilities) -> Tiling:
    sizes = step.parts, capabilities.processors, math.prod(step.batch), step.m, step.n, step.k
    tilings = _tilings(dtypes.widened(step.dtype).itemsize, capabilities)
    return min(tilings, key=lambda tiling: _cycles(tiling, *sizes))


def tiled_seconds(step: Matmul, capabilities: Capabilities, hertz: float) -> float:
    sizes = step.parts, capabilities.processors, math.prod(step.batch), step.m, step.n, step.k
    return _cycles(best_tiling(step, capabilities), *sizes) / hertz


def matmul_part(step: Matmul, capabilities: Capabilities) -> Generated:
    result: DType = dtypes.widened(step.dtype) if step.parts > 1 else step.dtype
    uses = Use(0, step.dtype), Use(1, step.dtype), Use(2, result, True)
    generate = functools.partial(_shader, step, best_tiling(step, capabilities))
    return Generated(uses, generate, 2 * math.prod(step.batch) * step.m * step.n * step.k)

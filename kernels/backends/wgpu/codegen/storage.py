"""Reading and writing arrays in WGSL, which has no types of 8 or 16 bits and no pointer casts.

Memory is declared as cells of 32-bit words, and each kind of access to an array is a function that
packs or unpacks them. The type of a block's cells is settled last, when all accesses are known: as
wide a vector as no store splits, or an atomic word if threads must share words.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from functrace.core import dtypes
from functrace.core.dtypes import INTEGER, DType, float32, float64
from functrace.core.types import ceil_div
from functrace.kernels.backends.wgpu.capabilities import Capabilities, UnsupportedError
from functrace.kernels.backends.wgpu.codegen.expressions import (
    combined,
    from_bits,
    to_bits,
    type_of,
)
from functrace.kernels.ir.scalar import Op

_VECTORS = {1: "u32", 2: "vec2u", 4: "vec4u"}
_ATOMICS = {Op.ADD: "Add", Op.MIN: "Min", Op.MAX: "Max", Op.AND: "And", Op.OR: "Or", Op.XOR: "Xor"}


class Block(NamedTuple):
    """Memory that a shader declares: a workgroup's, or else a binding for each of its pages."""

    size: int
    written: bool
    is_shared: bool = False


class Region(NamedTuple):
    """An array in the block of that number, `offset` bytes on, which is a multiple of 16."""

    dtype: DType
    block: int
    offset: int = 0


class _Access(NamedTuple):
    region: int
    kind: str  # "load", "store", or an `Op` to combine with
    width: int

    @property
    def name(self) -> str:
        return f"{self.kind}{self.region}" + f"x{self.width}" * (self.width > 1)


class _Cells(NamedTuple):
    """`words` make a cell. If it is atomic, `atom` is its scalar type."""

    words: int
    atom: str = ""

    @property
    def type(self) -> str:
        return f"atomic<{self.atom}>" if self.atom else _VECTORS[self.words]

    def as_atom(self, bits: str) -> str:
        return bits if self.atom[0] == "u" else f"bitcast<{self.atom}>({bits})"

    def as_bits(self, atom: str) -> str:
        return atom if self.atom[0] == "u" else f"bitcast<u{self.atom[1:]}>({atom})"


def page_count(size: int, capabilities: Capabilities) -> int:
    return max(ceil_div(size, capabilities.page_bytes), 1)


class Storage:
    """The arrays of one shader. An index counts elements, and is a multiple of the width."""

    def __init__(
        self, blocks: Sequence[Block], regions: Sequence[Region], capabilities: Capabilities
    ) -> None:
        self.blocks, self.regions, self.capabilities = list(blocks), list(regions), capabilities
        self._accesses: dict[_Access, None] = {}

    def add_shared(self, dtype: DType, count: int) -> int:
        self.blocks.append(Block(count * dtype.itemsize, True, True))
        self.regions.append(Region(dtype, len(self.blocks) - 1))
        return len(self.regions) - 1

    def index_type(self, region: int) -> str:
        dtype, block, _ = self.regions[region]
        return "u32" if self.blocks[block].size <= dtype.itemsize << 31 else "u64"

    def is_in_words(self, dtype: DType) -> bool:
        """Whether elements are held as their two words, for want of their type."""
        return dtype == float64 and not self.capabilities.has_float64

    def value_type(self, region: int, width: int = 1) -> str:
        dtype = self.regions[region].dtype
        type = "vec2u" if self.is_in_words(dtype) else type_of(dtype)
        if width == 1:
            return type
        return (
            f"vec{width}<{type}>" if width <= 4 and type != "vec2u" else f"array<{type}, {width}>"
        )

    def function(self, region: int, kind: str, width: int = 1) -> str:
        """The name of `load(index)`, `store(index, value)` or, for an `Op`, its atomic form."""
        self._accesses[access := _Access(region, kind, width)] = None
        return access.name

    @property
    def access(self) -> str:
        """As a `Shader` has it."""
        bound = [block for block in self.blocks if not block.is_shared]
        return "".join("rw"[x.written] * page_count(x.size, self.capabilities) for x in bound)

    def declarations(self) -> str:
        lines, functions, binding = [], [], 0
        for number, block in enumerate(self.blocks):
            own = [x for x in self._accesses if self.regions[x.region].block == number]
            cells = self._cells(own)
            if block.is_shared:
                names, count = [f"block{number}"], max(ceil_div(block.size, 4 * cells.words), 1)
                lines.append(f"var<workgroup> {names[0]}: array<{cells.type}, {count}>;")
            else:
                count = page_count(block.size, self.capabilities)
                names = [f"block{number}" + f"_{page}" * (count > 1) for page in range(count)]
                space = f"storage, {'read_write' if block.written else 'read'}"
                lines += [
                    f"@group(0) @binding({k}) var<{space}> {name}: array<{cells.type}>;"
                    for k, name in enumerate(names, binding)
                ]
                binding += count
            functions += [self._definition(access, cells, names) for access in own]
        return "\n".join(lines + functions)

    def _cells(self, accesses: Sequence[_Access]) -> _Cells:
        types = {self.regions[x.region].dtype for x in accesses}
        size = lambda x: self.regions[x.region].dtype.itemsize * x.width
        combining = [x for x in accesses if isinstance(x.kind, Op)]
        stored = min((size(x) for x in accesses if x.kind == "store"), default=16)
        if not combining:
            widest = max([4, *map(size, accesses)])
            return _Cells(1, "u32") if stored < 4 else _Cells(min(widest, stored, 16) // 4)
        if any(size(x) == 8 for x in combining):
            if not self.capabilities.has_int64_atomics or {x.itemsize for x in types} != {8}:
                raise UnsupportedError("the adapter has no 64-bit atomics")
            return _Cells(2, "i64" if types == {dtypes.int64} else "u64")
        is_shared = self.blocks[self.regions[accesses[0].region].block].is_shared
        only_adds = types == {float32} and all(x.kind == Op.ADD for x in combining)
        if only_adds and self.capabilities.has_float32_atomics and not is_shared:
            return _Cells(1, "f32")
        return _Cells(1, "i32" if types == {dtypes.int32} else "u32")

    def _definition(self, access: _Access, cells: _Cells, pages: Sequence[str]) -> str:
        dtype, _, offset = self.regions[access.region]
        type, index = self.value_type(access.region, access.width), self.index_type(access.region)
        head = f"fn {access.name}(index: {index}"
        head += f") -> {type}" if access.kind == "load" else f", value: {type})"
        write = {"load": self._load, "store": self._store}.get(access.kind, self._combine)
        bodies = [" ".join(write(access, dtype, cells, page)) for page in pages]
        place = "index" + f" + {offset // dtype.itemsize}" * bool(offset)
        if len(pages) == 1:
            return f"{head} {{ let i = {place}; {bodies[0]} }}"
        length = self.capabilities.page_bytes // dtype.itemsize
        labels = [*(f"case {k}u" for k in range(len(pages) - 1)), "default"]
        cases = "".join(f"    {label}: {{ {body} }}\n" for label, body in zip(labels, bodies))
        start = f"  let i = u32(({place}) % {length});\n  switch u32(({place}) / {length})"
        return f"{head} {{\n{start} {{\n{cases}  }}\n}}"

    def _cell(self, dtype: DType, cells: _Cells, page: str, shift: int = 0) -> str:
        """The cell that has element `i`, or one so many further on."""
        size, own = dtype.itemsize, 4 * cells.words
        first = "i" if size == own else f"i / {own // size}" if size < own else f"i * {size // own}"
        return f"{page}[{first}{f' + {shift}' * bool(shift)}]"

    def _load(self, access: _Access, dtype: DType, cells: _Cells, page: str) -> Iterator[str]:
        size, count = dtype.itemsize, ceil_div(dtype.itemsize * access.width, 4)
        if count < cells.words:
            first = f"i / {4 // size}" if size < 4 else f"i * {size // 4}"
            cell = self._cell(dtype, cells, page)
            words = [f"{cell}[({first} + {k}) % {cells.words}]" for k in range(count)]
        else:
            words = []
            for k in range(count // cells.words):
                cell = self._cell(dtype, cells, page, k)
                yield f"let c{k} = {cells.as_bits(f'atomicLoad(&{cell})') if cells.atom else cell};"
                if cells.atom and cells.words == 2:
                    words += [f"u32(c{k})", f"u32(c{k} >> 32)"]
                else:
                    words += (
                        [f"c{k}.{x}" for x in "xyzw"[: cells.words]]
                        if cells.words > 1
                        else [f"c{k}"]
                    )
        if self.is_in_words(dtype):
            values = [f"vec2({low}, {high})" for low, high in zip(words[::2], words[1::2])]
        elif size == 8:
            pairs = zip(words[::2], words[1::2])
            values = [
                from_bits(f"(u64({low}) | (u64({high}) << 32))", dtype) for low, high in pairs
            ]
        elif size == 4:
            values = [from_bits(word, dtype) for word in words]
        else:
            start = f"i % {4 // size} * {8 * size} + " * (size * access.width < 4)
            values = [
                from_bits(
                    f"(({words[k // 4]} >> ({start}{k % 4 * 8})) & {256**size - 1:#x})", dtype
                )
                for k in range(0, size * access.width, size)
            ]
        whole = f"{self.value_type(access.region, access.width)}({', '.join(values)})"
        yield f"return {values[0] if access.width == 1 else whole};"

    def _store(self, access: _Access, dtype: DType, cells: _Cells, page: str) -> Iterator[str]:
        size, width = dtype.itemsize, access.width
        values = [f"value[{k}]" for k in range(width)] if width > 1 else ["value"]
        bits = [to_bits(x, dtype) for x in values]
        if self.is_in_words(dtype):
            words = [f"{x}.{part}" for x in values for part in "xy"]
        elif size == 8:
            halves = [word for x in bits for word in (f"u32({x})", f"u32({x} >> 32)")]
            words = bits if cells.atom and cells.words == 2 else halves
        else:
            placed = [
                f"({x} << {k * size % 4 * 8})" if k * size % 4 else x for k, x in enumerate(bits)
            ]
            words = [" | ".join(placed[k : k + 4 // size]) for k in range(0, width, 4 // size)]
        if size * width < 4:  # other threads may be storing the rest of the word
            cell, mask = self._cell(dtype, cells, page), 256 ** (size * width) - 1
            yield f"let shift = i % {4 // size} * {8 * size};"
            yield f"atomicAnd(&{cell}, ~({mask:#x}u << shift));"
            yield f"atomicOr(&{cell}, ({words[0]}) << shift);"
        elif cells.atom:
            for k, word in enumerate(words):
                yield f"atomicStore(&{self._cell(dtype, cells, page, k)}, {cells.as_atom(word)});"
        else:
            for k in range(len(words) // cells.words):
                own = words[k * cells.words : (k + 1) * cells.words]
                yield f"{self._cell(dtype, cells, page, k)} = {cells.type}({', '.join(own)});"

    def _combine(self, access: _Access, dtype: DType, cells: _Cells, page: str) -> Iterator[str]:
        op, cell, size = Op(access.kind), self._cell(dtype, cells, page), dtype.itemsize
        is_native = cells.atom == type_of(dtype) and size >= 4 and op in _ATOMICS
        if is_native and (dtype in INTEGER or op == Op.ADD):
            yield f"atomic{_ATOMICS[op]}(&{cell}, value);"
            return
        old, mask = cells.as_bits("old"), 256**size - 1
        if size < 4:
            yield f"let shift = i % {4 // size} * {8 * size};"
        own = from_bits(f"(({old} >> shift) & {mask:#x})" if size < 4 else old, dtype)
        new = to_bits(f"({combined(op, dtype, own, 'value')})", dtype)
        new = f"({old} & ~({mask:#x}u << shift)) | ({new} << shift)" if size < 4 else new
        yield f"var old = atomicLoad(&{cell});"
        yield f"loop {{ let wanted = {cells.as_atom(new)}; if wanted == old {{ break; }}"
        yield f"let found = atomicCompareExchangeWeak(&{cell}, old, wanted);"
        yield "if found.exchanged { break; } old = found.old_value; }"

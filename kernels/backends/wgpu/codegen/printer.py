"""Printing a kernel of the GPU IR as WGSL."""

from collections.abc import Iterator, Mapping, Sequence

from functrace.core import dtypes
from functrace.kernels.backends.gpu import ir
from functrace.kernels.backends.gpu.ir import Barrier, GpuKernel, Memory, Space
from functrace.kernels.backends.wgpu.capabilities import UnsupportedError
from functrace.kernels.backends.wgpu.codegen.expressions import (
    as_type,
    cast,
    combined,
    expression,
    guarded,
    held_as,
    literal,
    type_of,
)
from functrace.kernels.backends.wgpu.codegen.shaders import Launchable, launchable
from functrace.kernels.backends.wgpu.codegen.storage import Storage
from functrace.kernels.ir.scalar import Const, Node, Op


def _phases(statements: Sequence[ir.Statement]) -> Iterator[list[ir.Statement]]:
    """In order. A loop is one phase, as any of its statements may come before any other."""
    for s in statements:
        yield from _phases(s.body) if isinstance(s, ir.If) else [list(ir.walk([s]))]


def _orders_storage(body: Sequence[ir.Statement], storage: Storage) -> Iterator[bool]:
    """For each barrier of the block, whether it must order global memory, which is slow: that is,
    whether it separates two accesses to one array, of which one writes."""
    barriers: list[int] = []
    accesses: dict[int, list[tuple[int, bool]]] = {}
    for time, phase in enumerate(_phases(body)):
        for s in phase:
            if s is Barrier.BLOCK:
                barriers.append(time)
            elif isinstance(s, (ir.Read, ir.Write)) and s.memory.space == Space.GLOBAL:
                block = storage.regions[s.memory.number].block
                accesses.setdefault(block, []).append((time, isinstance(s, ir.Write)))
    spans = [
        (own[0][0], own[-1][0])
        for own in accesses.values()
        if len(own) > 1 and any(writes for _, writes in own)
    ]
    return (any(first <= time <= last for first, last in spans) for time in barriers)


class _Printer:
    def __init__(self, kernel: GpuKernel, storage: Storage, counters: Mapping[int, int]) -> None:
        self.storage, self.counters = storage, counters
        self.lines: list[str] = []
        self.depth = self.count = 0
        self.names: dict[Node, str] = {}
        self.regions = {memory: self._declare(memory) for memory in kernel.memories}
        self.orders_storage = _orders_storage(kernel.body, storage)
        self.define(kernel.block, f"{held_as(kernel.block)}(group)")
        self.define(kernel.thread, "i32(thread)")

    def _declare(self, memory: Memory) -> int:
        if memory.space == Space.SHARED:
            return self.storage.add_shared(memory.dtype, memory.size)
        self.line(f"var own{memory.number}: array<{type_of(memory.dtype)}, {memory.size}>;")
        return -1

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def fresh(self) -> str:
        self.count += 1
        return f"v{self.count}"

    def define(self, node: Node, text: str, keyword: str = "let") -> str:
        self.names[node] = name = self.fresh()
        self.line(f"{keyword} {name} = {text};")
        return name

    def name(self, node: Node) -> str:
        if isinstance(node, Const):
            return literal(node.value, node.dtype, held_as(node))
        return self.names[node]

    def as_type(self, node: Node, type: str) -> str:
        return as_type(node, self.name(node), type)

    def region_of(self, memory: Memory) -> int:
        return memory.number if memory.space == Space.GLOBAL else self.regions[memory]

    def run(self, statements: Sequence[ir.Statement]) -> None:
        for s in statements:
            if isinstance(s, Node):
                self.define(s, self._value(s))
            elif isinstance(s, ir.Write):
                self._write(s)
            elif isinstance(s, ir.For):
                self._loop(s)
            elif isinstance(s, ir.If):
                self.line(f"if {self.name(s.condition)} {{")
                self.depth += 1
                self.run(s.body)
                self.depth -= 1
                self.line("}")
            elif s is Barrier.GRID:
                raise UnsupportedError("WGSL has no barrier of a whole grid")
            elif s is Barrier.SUBGROUP:
                # Where the size is only a lower bound, a part of the real subgroup may have left.
                if not self.storage.capabilities.runs_in_lockstep:
                    self.line("subgroupBarrier();")
            else:
                self.line("workgroupBarrier();" + " storageBarrier();" * next(self.orders_storage))

    def _value(self, node: Node) -> str:
        if isinstance(node, ir.Read):
            return self._read(node)
        operands, first = list(map(self.name, node.operands)), node.operands[0]
        if isinstance(node, ir.Element):
            return f"{operands[0]}[{node.position}]"
        if isinstance(node, ir.Quotients):
            return self._quotients(node)
        is_narrowing = node.op == Op.CONVERT and node.dtype == dtypes.float32
        if is_narrowing and self.storage.is_in_words(first.dtype) and not isinstance(first, Const):
            return f"from_float64({operands[0]})"
        if any(self.storage.is_in_words(x.dtype) for x in (node, *node.operands)):
            raise UnsupportedError("the adapter has no float64")
        if isinstance(node, ir.Shuffle):
            return _shuffled(self.as_type(first, held_as(node)), held_as(node), node.distance)
        return expression(node, operands)

    def _quotients(self, node: ir.Quotients) -> str:
        """They share one test of whether any is near an end of the range."""
        texts, count = [guarded(x, self.name(x)) for x in node.operands], len(node.operands) // 3
        rows = [texts[k::count] for k in range(count)]
        listed = lambda values: f"array<f32, {count}>({', '.join(values)})"
        name, doubt, least = self.fresh(), literal(0, dtypes.float32), "0xffffffffu"
        self.line(f"var {name} = {listed(f'quotient_f32({x}, {y}, {r})' for x, y, r in rows)};")
        for k, x in enumerate(node.operands[:count]):
            doubt = f"fma({name}[{k}], {literal(0, dtypes.float32)}, {doubt})"
            least = f"min({least}, rank_f32({self.name(x)}))"
        slowly = listed(f"scaled_quotient_f32({x}, {y})" for x, y, _ in rows)
        test = f"is_nan_f32({doubt}) | ({least} < rank_f32(0x1p-60f))"
        self.line(f"if {test} {{ {name} = {slowly}; }}")
        return name

    def _read(self, node: ir.Read) -> str:
        memory, (index, *mask) = node.memory, node.operands
        if memory.space == Space.GLOBAL and memory.number in self.counters:
            type, text = "i64", f"i64(counters.of{self.counters[memory.number]})"
        elif memory.space == Space.PRIVATE:
            type = type_of(memory.dtype)
            own = [f"own{memory.number}[{self.name(index)} + {k}]" for k in range(node.width)]
            type, text = (type, own[0]) if node.width == 1 else (f"array<{type}, {node.width}>", "")
            text = text or f"{type}({', '.join(own)})"
        else:
            region = self.region_of(memory)
            type = self.storage.value_type(region, node.width)
            place = self.as_type(index, self.storage.index_type(region))
            text = f"{self.storage.function(region, 'load', node.width)}({place})"
        if not mask:
            return text
        # A zero that the driver could see would let it fold a product with the value.
        is_plain = "array" not in type and "vec2u" not in type
        zero = f"{type}({literal(0, memory.dtype) * is_plain})"
        if is_plain:  # every access is kept within its buffer, so this needs no branch
            return f"select({zero}, {text}, {self.name(mask[0])})"
        self.line(f"var {(name := self.fresh())} = {zero};")
        self.line(f"if {self.name(mask[0])} {{ {name} = {text}; }}")
        return name

    def _write(self, write: ir.Write) -> None:
        memory, dtype = write.memory, write.memory.dtype
        if self.storage.is_in_words(dtype) and any(isinstance(x, Const) for x in write.values):
            raise UnsupportedError("the adapter has no float64")
        values = [self.as_type(x, type_of(dtype)) for x in write.values]
        if memory.space == Space.PRIVATE:
            places = [
                f"own{memory.number}[{self.name(write.index)} + {k}]" for k in range(len(values))
            ]
            if write.combine:
                values = [combined(write.combine, dtype, *pair) for pair in zip(places, values)]
            texts = [f"{place} = {value};" for place, value in zip(places, values)]
        else:
            region = self.region_of(memory)
            index = self.as_type(write.index, self.storage.index_type(region))
            if write.combine:
                function = self.storage.function(region, write.combine)
                texts = [f"{function}({index} + {k}, {x});" for k, x in enumerate(values)]
            else:
                whole = f"{self.storage.value_type(region, len(values))}({', '.join(values)})"
                texts = [
                    f"{self.storage.function(region, 'store', len(values))}({index}, {whole});"
                ]
        text = " ".join(texts)
        self.line(f"if {self.name(write.mask)} {{ {text} }}" if write.mask else text)

    def _loop(self, loop: ir.For) -> None:
        types = [held_as(carry.state) for carry in loop.carries]
        if any(self.storage.is_in_words(carry.state.dtype) for carry in loop.carries):
            raise UnsupportedError("the adapter has no float64")
        held = [self.fresh() for _ in loop.carries]
        for name, type, carry in zip(held, types, loop.carries):
            self.line(f"var {name} = {self.as_type(carry.initial, type)};")
        if loop.count is None:
            self.line(f"while {held[0]} {{")
        else:
            type = max(held_as(loop.variable), held_as(loop.count))
            number, count = self.fresh(), self.as_type(loop.count, type)
            self.line(f"for (var {number} = {type}(0); {number} < {count}; {number}++) {{")
        self.depth += 1
        if loop.count is not None:
            self.define(loop.variable, cast(number, type, held_as(loop.variable)))
        for name, carry in zip(held, loop.carries):
            self.define(carry.state, name)
        self.run(loop.body)
        for name, type, carry in zip(held, types, loop.carries):
            self.line(f"{name} = {self.as_type(carry.next, type)};")
        self.depth -= 1
        self.line("}")
        for name, type, carry in zip(held, types, loop.carries):
            self.define(carry.result, cast(name, type, held_as(carry.result)))


def _shuffled(value: str, type: str, distance: int) -> str:
    """Only numbers of 32 bits can be shuffled everywhere."""
    shuffle = lambda word: f"subgroupShuffleXor({word}, {distance}u)"
    if type == "bool":
        return f"{shuffle(f'u32({value})')} != 0"
    if type.endswith("32"):
        return shuffle(value)
    low, high = (shuffle(f"u32(bitcast<u64>({value}){shift})") for shift in ("", " >> 32"))
    return f"bitcast<{type}>(u64({low}) | (u64({high}) << 32))"


def print_kernel(kernel: GpuKernel, storage: Storage, counters: Sequence[int] = ()) -> Launchable:
    """`storage` has a region for each slot. The slots in `counters` are those of loops, whose
    values come as immediates. Raises an `UnsupportedError` if the adapter lacks something."""
    printer = _Printer(kernel, storage, {slot: k for k, slot in enumerate(counters)})
    printer.run(kernel.body)
    geometry = kernel.block.extent, kernel.thread.extent
    return launchable(storage, "\n".join(printer.lines), *geometry, counters=len(counters))

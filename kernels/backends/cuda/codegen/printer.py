"""Prints the GPU IR as CUDA C."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from functrace.kernels.backends.cuda.codegen import expressions
from functrace.kernels.backends.cuda.codegen.early_loads import Wait, with_wait
from functrace.kernels.backends.cuda.codegen.expressions import c_type, held_as, literal
from functrace.kernels.backends.cuda.codegen.prefetches import Prefetch
from functrace.kernels.backends.gpu import ir
from functrace.kernels.backends.gpu.ir import Barrier, GpuKernel, Memory, Space
from functrace.kernels.ir.loop import Slot
from functrace.kernels.ir.scalar import Call, Const, Node

_PREFIXES = {Space.GLOBAL: "s", Space.SHARED: "shared", Space.PRIVATE: "totals"}
_BARRIERS = {Barrier.SUBGROUP: "__syncwarp();", Barrier.BLOCK: "__syncthreads();"}
_BARRIERS[Barrier.GRID] = "grid_barrier((uint32*)word0);"
_MAX_EARLY_BLOCKS = 600  # with more, most start long after the kernel before has ended
# The compiler hoists every step's index arithmetic out of a persistent loop. Beyond this it spills.
_MAX_HOISTING_LINES = 1500
# Each is inlined with its reduction of huge arguments: 2 KB of code, and 20 ms or more of NVRTC's.
_MAX_INLINED_SINES = 96


def _name(memory: Memory) -> str:
    return f"{_PREFIXES[memory.space]}{memory.number}"


def _is_sine(s: ir.Statement) -> bool:
    return isinstance(s, Call) and s.name in ("sin", "cos", "tan")


class _Printer:
    def __init__(self, names: Mapping[Node, str], inlines_sines: bool) -> None:
        self.inlines_sines = inlines_sines
        self.names, self.numbers = dict(names), itertools.count()
        self.lines: list[str] = []
        self.indent = "  "

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def text(self, node: Node) -> str:
        return literal(node.value, held_as(node)) if isinstance(node, Const) else self.names[node]

    def declare(self, type: str, text: str, prefix: str = "v") -> str:
        name = f"{prefix}{next(self.numbers)}"
        self.line(f"{type} {name} = {text};")
        return name

    def body(self, header: str, statements: Sequence[ir.Statement]) -> None:
        """Opens a block, which the caller closes."""
        self.line(header + "{")
        self.indent += "  "
        self.statements(statements)

    def close(self) -> None:
        self.indent = self.indent[2:]
        self.line("}")

    def statements(self, statements: Sequence[ir.Statement]) -> None:
        for s in statements:
            if isinstance(s, Node):
                self.names[s] = self.node(s)
            elif isinstance(s, ir.Write):
                self.line(f"if ({self.text(s.mask)}) {self.write(s)}" if s.mask else self.write(s))
            elif isinstance(s, ir.For):
                self.loop(s)
            elif isinstance(s, ir.If):
                always = s.condition.is_const(True)
                self.body("" if always else f"if ({self.text(s.condition)}) ", s.body)
                self.close()
            elif isinstance(s, Prefetch):
                places = (
                    f"{_name(x.memory)} + {self.text(x.operands[0])} + {k}" for x, k in s.reads
                )
                calls = " ".join(f"prefetch({place});" for place in places)
                self.line(f"if ({self.text(s.variable)} < {s.end}) {{ {calls} }}")
            elif isinstance(s, Wait):
                zero = self.declare("const uint32", "await_earlier_kernel(outputs)")
                self.line(" ".join(f"s{k} += {zero};" for k in s.slots))
            else:
                self.line(_BARRIERS[s])

    def node(self, node: Node) -> str:
        type, operands = c_type(held_as(node)), list(map(self.text, node.operands))
        if isinstance(node, ir.Element):
            text = f"{operands[0]}.at[{node.position}]"
            is_short = node.dtype.kind in "iub" and node.dtype.itemsize < 4
            return self.declare(f"const {type}", f"opaque({text})") if is_short else text
        if isinstance(node, ir.Read):
            text, zero = f"{_name(node.memory)}[{operands[0]}]", literal(0, node.dtype)
            if node.width > 1:
                type = f"VectorOf<{type}, {node.width}>"
                text, zero = f"*(const {type}*)&{text}", f"{type}{{}}"
            text = f"{operands[1]} ? {text} : {zero}" if operands[1:] else text
        elif isinstance(node, ir.Quotients):
            count = len(operands) // 3
            vectors = (", ".join(operands[k * count : (k + 1) * count]) for k in range(3))
            type, text = "auto", f"divide<{count}>({', '.join(f'{{{x}}}' for x in vectors)})"
        elif isinstance(node, ir.Shuffle):
            text = f"__shfl_xor_sync(~0u, {operands[0]}, {node.distance})"
        elif isinstance(node, Call) and _is_sine(node) and not self.inlines_sines:
            text = f"called_{node.name}({operands[0]})"
        else:
            text = expressions.expression(node, operands)
        return self.declare(f"const {type}", text)

    def write(self, s: ir.Write) -> str:
        dtype, place = s.memory.dtype, f"{_name(s.memory)}[{self.text(s.index)}]"
        value = ", ".join(map(self.text, s.values))
        if len(s.values) > 1:
            type = f"VectorOf<{c_type(dtype)}, {len(s.values)}>"
            if s.combine:
                return f"add_atomically(&{place}, {type}{{{value}}});"
            return f"*({type}*)&{place} = {{{value}}};"
        if s.combine:
            is_shared = s.memory.space == Space.SHARED
            return expressions.atomic_update(s.combine, dtype, f"&{place}", value, is_shared)
        return f"{place} = {value};"

    def loop(self, loop: ir.For) -> None:
        for state, initial, _, result in loop.carries:
            name = self.declare(c_type(state.dtype), self.text(initial), "c")
            self.names[state] = self.names[result] = name
        name = self.names[loop.variable] = f"i{next(self.numbers)}"
        more = (
            f"{name} < {self.text(loop.count)}" if loop.count else self.text(loop.carries[0].state)
        )
        self.line(f"#pragma unroll {loop.unroll}")
        self.body(
            f"for ({c_type(held_as(loop.variable))} {name} = 0; {more}; ++{name}) ", loop.body
        )
        states = {carry.state for carry in loop.carries}
        following = [
            self.declare("const auto", self.text(x), "n") if x in states else self.text(x)
            for _, _, x, _ in loop.carries
        ]
        for carry, text in zip(loop.carries, following):
            self.line(f"{self.text(carry.state)} = {text};")
        self.close()


def print_statements(statements: Sequence[ir.Statement], names: Mapping[Node, str]) -> list[str]:
    """`names` has the expression of each node that they use and do not define."""
    printer = _Printer(names, sum(map(_is_sine, ir.walk(statements))) <= _MAX_INLINED_SINES)
    printer.statements(statements)
    return printer.lines


class Hazards(NamedTuple):
    """Of a kernel's loaded slots: those whose memory it also stores to, and those that are settled,
    as no kernel that may still run when it starts writes there."""

    overwritten: frozenset[int] = frozenset()
    settled: frozenset[int] = frozenset()


def _body(
    kernel: GpuKernel, pointers: Sequence[str], statements: Sequence[Any], first_block: int = 0
) -> list[str]:
    block = "blockIdx.x" + f" - {first_block}" * bool(first_block)
    lines = [*pointers, f"const int32 block = {block}, thread = threadIdx.x;"]
    for memory in kernel.memories:
        space = "__shared__ __align__(16) " * (memory.space == Space.SHARED)
        spare = -memory.size % (16 // memory.dtype.itemsize) if space else 0  # for the last vector
        lines.append(f"{space}{c_type(memory.dtype)} {_name(memory)}[{memory.size + spare}];")
    names: dict[Node, str] = {kernel.block: "block", kernel.thread: "thread"}
    return [*(f"  {line}" for line in lines), *print_statements(statements, names)]


def _function(macro: str, name: str, kernel: GpuKernel, words: int, body: Sequence[str]) -> str:
    threads = kernel.thread.extent
    bounds = f"LAUNCH_BOUNDS({threads}, {kernel.min_blocks})" if kernel.min_blocks > 1 else threads
    return "\n".join([f"{macro}({name}, {bounds}, {words}) {{", *body, "}\n"])


def _pointers(kernel: GpuKernel, hazards: Hazards, places: Sequence[object]) -> list[str]:
    return [
        pointer(f"s{k}", slot, str(place), k in hazards.overwritten)
        for k, (slot, place) in enumerate(zip(kernel.slots, places, strict=True))
    ]


def print_kernel(name: str, kernel: GpuKernel, hazards: Hazards, copies: int) -> str:
    """One launch can run it on up to `copies` sets of buffers, one for each blockIdx.y."""
    count = len(kernel.slots)
    first = f"blockIdx.y * {count} + " * (copies > 1)
    pointers = _pointers(kernel, hazards, [f"{first}{k}" for k in range(count)])
    if not hazards.settled or kernel.block.extent > _MAX_EARLY_BLOCKS:
        return _function(
            "KERNEL", name, kernel, count * copies, _body(kernel, pointers, kernel.body)
        )
    body = _body(kernel, pointers, with_wait(kernel, hazards.settled))
    return _function("EARLY_KERNEL", name, kernel, count * copies, body)


def print_side_by_side(
    name: str, parts: Sequence[tuple[GpuKernel, Hazards, Sequence[int]]], words: int
) -> str:
    """Kernels that each take a range of the blocks, and have their slots at those `words`."""
    lines, start, threads = [], 0, max(kernel.thread.extent for kernel, _, _ in parts)
    for kernel, hazards, places in parts:
        end = start + kernel.block.extent
        lines.append(f"  {'} else ' * bool(start)}if (blockIdx.x < {end}) {{")
        if kernel.thread.extent < threads:
            lines.append(f"    if (threadIdx.x >= {kernel.thread.extent}) return;")
        statements = with_wait(kernel, hazards.settled)
        body = _body(kernel, _pointers(kernel, hazards, places), statements, start)
        lines += [f"  {line}" for line in body]
        start = end
    return "\n".join([f"EARLY_KERNEL({name}, {threads}, {words}) {{", *lines, "  }", "}\n"])


def print_persistent(
    name: str, kernel: GpuKernel, words: int, places: Sequence[tuple[int, int]]
) -> str:
    """Each slot has a place: one of the kernel's `words`, and a distance in bytes from there. The
    first word is the address of the counter for barriers."""
    written = {0, *(word for (word, _), slot in zip(places, kernel.slots) if slot.written)}
    pointers = [
        f"const auto word{k} = SLOT({'outputs' if k in written else 'inputs'}, {k});"
        for k in range(words)
    ]
    for k, (slot, (word, distance)) in enumerate(zip(kernel.slots, places)):
        pointers.append(f"const auto s{k} = ({c_type(slot.dtype)}*)(word{word} + {distance}ll);")
    body = _body(kernel, pointers, kernel.body)
    if len(body) > _MAX_HOISTING_LINES:  # each step is a bare block
        anew = f" const int32 thread = thread_anew<{kernel.thread.extent}>();"
        body = [line + anew * (line.strip() == "{") for line in body]
    return _function("KERNEL", name, kernel, words, body)


def pointer(name: str, slot: Slot, place: str, overwritten: bool) -> str:
    """The declaration of a slot's address."""
    type = f"{'' if slot.written else 'const '}{c_type(slot.dtype)}*"
    address = f"SLOT({'outputs' if slot.written or overwritten else 'inputs'}, {place})"
    return f"{type} {name} = ({type}){address};  // [{slot.size}]"

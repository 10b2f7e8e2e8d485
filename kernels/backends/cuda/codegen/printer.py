"""Prints the GPU IR as CUDA C."""

import itertools
from collections.abc import Mapping, Sequence

from functrace.kernels.backends.cuda.codegen import expressions
from functrace.kernels.backends.cuda.codegen.expressions import c_type, held_as, literal
from functrace.kernels.backends.gpu import ir
from functrace.kernels.backends.gpu.ir import Barrier, GpuKernel, Memory, Space
from functrace.kernels.ir.loop import Slot
from functrace.kernels.ir.scalar import Call, Const, Node

_PREFIXES = {Space.GLOBAL: "s", Space.SHARED: "shared", Space.PRIVATE: "totals"}
_BARRIERS = {Barrier.SUBGROUP: "__syncwarp();", Barrier.BLOCK: "__syncthreads();"}
_BARRIERS[Barrier.GRID] = "grid_barrier((uint32*)word0);"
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


def _function(name: str, kernel: GpuKernel, words: int, pointers: Sequence[str]) -> str:
    threads = kernel.thread.extent
    bounds = f"LAUNCH_BOUNDS({threads}, {kernel.min_blocks})" if kernel.min_blocks > 1 else threads
    lines = [*pointers, "const int32 block = blockIdx.x, thread = threadIdx.x;"]
    for memory in kernel.memories:
        space = "__shared__ __align__(16) " * (memory.space == Space.SHARED)
        spare = -memory.size % (16 // memory.dtype.itemsize) if space else 0  # for the last vector
        lines.append(f"{space}{c_type(memory.dtype)} {_name(memory)}[{memory.size + spare}];")
    body = print_statements(kernel.body, {kernel.block: "block", kernel.thread: "thread"})
    header = f"KERNEL({name}, {bounds}, {words}) {{"
    return "\n".join([header, *(f"  {line}" for line in lines), *body, "}\n"])


def print_kernel(name: str, kernel: GpuKernel, overwritten: frozenset[int], copies: int) -> str:
    """The source of a kernel. Its `overwritten` slots are loaded from memory that it also stores
    to. One launch can run it on up to `copies` sets of buffers, one for each blockIdx.y."""
    count = len(kernel.slots)
    first = f"blockIdx.y * {count} + " * (copies > 1)
    pointers = [
        pointer(f"s{k}", slot, f"{first}{k}", k in overwritten)
        for k, slot in enumerate(kernel.slots)
    ]
    return _function(name, kernel, count * copies, pointers)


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
    return _function(name, kernel, words, pointers)


def pointer(name: str, slot: Slot, place: str, overwritten: bool) -> str:
    """The declaration of a slot's address."""
    type = f"{'' if slot.written else 'const '}{c_type(slot.dtype)}*"
    address = f"SLOT({'outputs' if slot.written or overwritten else 'inputs'}, {place})"
    return f"{type} {name} = ({type}){address};  // [{slot.size}]"

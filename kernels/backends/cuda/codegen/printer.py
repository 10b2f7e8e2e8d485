"""Prints a kernel of the loop IR as CUDA C, under a mapping of its work to threads.

Threads beyond the end of the grid or of a distributed loop repeat its last element and discard
their results, so that every thread reaches every barrier.
"""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from functrace.core.dtypes import FLOATING, float32
from functrace.kernels.backends.cuda.codegen import expressions
from functrace.kernels.backends.cuda.codegen.expressions import (
    c_type,
    combined,
    combiner,
    held_as,
    literal,
)
from functrace.kernels.backends.cuda.codegen.schedule import (
    WARP,
    Distribution,
    Mapping,
    is_vectorized,
    unroll_factor,
)
from functrace.kernels.backends.cuda.codegen.writer import Elements, Scope, Value, Writer
from functrace.kernels.ir.loop import Kernel, Loop, Slot, Statement, Store, stores_in, work_of
from functrace.kernels.ir.scalar import INDEX, Load, LoopVar, Node, Op, Reduce, reachable, stride
from functrace.primitives.reductions import identity

_MAX_INLINED_INDEX = 60


class Accumulator(NamedTuple):
    """The registers in which a thread accumulates a partial store."""

    store: Store
    name: str
    loops: tuple[LoopVar, ...]


def _guarded(conditions: Sequence[str], statement: str) -> str:
    return f"if ({' && '.join(conditions)}) {statement}" if conditions else statement


def _counter_type(limit: int) -> str:
    return "int32" if limit < 2**31 else "int64"


class _Printer(Writer):
    def __init__(self, kernel: Kernel, mapping: Mapping, overwritten: frozenset[int]) -> None:
        super().__init__()
        self.kernel, self.mapping = kernel, mapping
        self.totals: list[Accumulator] = []
        self.declarations: list[str] = []
        self.finishing: Accumulator | None = None
        stored = [s.slot for s in stores_in(mapping.statements) if not s.partial]
        self.scalar_loads: Counter[int] = Counter()  # by slot, those that are not vectorized
        self.given: dict[int, str] = {}  # slots whose one element is in a register already
        # One thread of a group must not overwrite what another has yet to read or write.
        has_hazards = bool(overwritten) or len(set(stored)) < len(stored)
        self.needs_barriers = mapping.group_size > 1 and has_hazards

    def statements(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Loop):
                self.loop(statement)
            elif isinstance(statement, Store):
                self.store(statement)
            elif statement not in self.values:
                self.load(statement) if isinstance(statement, Load) else self.compute(statement)

    def compute(self, node: Node) -> None:
        operands = [self.value(x) for x in node.operands]
        text = expressions.expression(node, [x.text for x in operands])
        varies = any(x.varies for x in operands)
        if node.op == Op.DIV and node.dtype == float32 and varies and not operands[1].varies:
            self.values[node] = quotients = self.declare("v", "float", operands[0].text, True)
            self.flush()
            array = quotients.text.removesuffix("[l]")
            self.line(f"divide<{self.scope.per_thread}>({array}, {operands[1].text});")
        elif (
            node.dtype == INDEX
            and node.op in (Op.ADD, Op.SUB, Op.MUL)
            and len(text) <= _MAX_INLINED_INDEX
            and all(held_as(x) == held_as(node) for x in node.operands)
            and not node.may_wrap
        ):
            self.values[node] = Value(f"({text})", varies)
            if not self.pending.isdisjoint(node.operands):
                self.pending.add(node)
        else:
            self.define(node, text, varies)

    def vectorized(self, slot: int, index: Node) -> Elements | None:
        held, size = self.scope.elements, self.kernel.slots[slot].size
        return held if held and is_vectorized(index, size, held.variable, held.width) else None

    def is_contiguous(self, index: Node) -> bool:
        """Whether this thread's next iteration of the innermost loop takes the next element."""
        loops = [v for v in self.scope.loops[-1:] if v not in self.mapping.distributions]
        return any(stride(index, variable) == 1 for variable in loops)

    def load(self, node: Load) -> None:
        if node.slot in self.given:
            self.values[node] = Value(self.given[node.slot], bool(self.scope.elements))
            return
        index, *mask = node.operands
        element, zero = f"s{node.slot}[{self.text(index)}]", literal(0, node.dtype)
        if elements := self.vectorized(node.slot, index):
            if index in self.pending:
                self.flush()
            name, place = self.fresh("v"), self.text(index)
            self.line(f"{c_type(node.dtype)} {name}[{elements.count}]{' = {}' * len(mask)};")
            inside = [f"{place} >= 0", f"{place} < {self.kernel.slots[node.slot].size}"]
            transfer = f"load<{elements.width}>({name} + l, s{node.slot} + {place});"
            transfer = _guarded(inside if mask else [], transfer)
            self.line(f"EACH_VECTOR({elements.count}, {elements.width}) {transfer}")
            element = f"{name}[l]"
            if not mask:
                self.values[node] = Value(element, True)
                return
        else:
            self.scalar_loads[node.slot] += 1 + self.is_contiguous(index)
        text = f"{self.text(mask[0])} ? {element} : {zero}" if mask else element
        self.define(node, text, any(self.value(x).varies for x in node.operands))

    def barrier(self) -> None:
        if self.needs_barriers and not self.scope.distributed:
            self.flush()
            in_warp = self.mapping.group_size <= WARP and not self.mapping.interleaved
            self.line("__syncwarp();" if in_warp else "__syncthreads();")

    def owner(self) -> list[str]:
        """The conditions under which this thread is the one to store a value."""
        alone = self.mapping.group_size == 1 or self.scope.distributed
        return [*self.scope.live, *self.scope.inside, *([] if alone else ["thread_rank == 0"])]

    def store(self, store: Store) -> None:
        if store.partial:
            return self.write_total(self.finishing) if self.finishing else self.add_to_total(store)
        self.barrier()
        dtype, index, value = store.value.dtype, self.text(store.index), self.text(store.value)
        conditions = self.owner() + ([self.text(store.mask)] if store.mask else [])
        element, elements = f"s{store.slot}[{index}]", self.vectorized(store.slot, store.index)
        is_atomic = store.combine and self.kernel.has_write_conflicts and not self.mapping.in_order
        is_whole = not (store.mask and self.value(store.mask).varies)
        if elements and is_whole and (is_atomic or not store.combine):
            is_array = value.endswith("[l]") and value.removesuffix("[l]").isidentifier()
            if not is_array or held_as(store.value) != dtype:
                value = self.declare("v", c_type(dtype), value, True).text
            self.flush()
            function = "add_atomically" if is_atomic else "store"  # as scheduled
            transfer = f"{function}<{elements.width}>(s{store.slot} + {index}, &{value});"
            transfer = _guarded(conditions, transfer)
            self.line(f"EACH_VECTOR({elements.count}, {elements.width}) {transfer}")
        elif store.combine and is_atomic:
            if self.mapping.private:
                element, dtype = f"own{store.slot}[{index}]", self.mapping.private[store.slot][1]
            shared = bool(self.mapping.private)
            update = expressions.atomic_update(store.combine, dtype, f"&{element}", value, shared)
            self.each_element(_guarded(conditions, update))
        elif store.combine:
            update = f"{element} = {combined(store.combine, dtype, element, value)};"
            self.each_element(_guarded(conditions, update))
        else:
            self.each_element(_guarded(conditions, f"{element} = {value};"))

    def accumulate(
        self, op: Op, total: str, factors: Sequence[Node], conditions: Sequence[str]
    ) -> None:
        """Combine one value into `total`, or add the product of two."""
        dtype, texts = factors[0].dtype, list(map(self.text, factors))
        if len(factors) == 2:
            text = f"fma{'f' * (dtype == float32)}({texts[0]}, {texts[1]}, {total})"
        else:
            text = combined(op, dtype, total, texts[0])
        self.each_element(_guarded(conditions, f"{total} = {text};"))

    def add_to_total(self, store: Store) -> None:
        assert store.combine
        name, dtype, scope = self.fresh("total"), store.value.dtype, self.scope
        self.totals.append(Accumulator(store, name, scope.loops))
        count = math.prod(count for _, count in scope.trips)
        start = literal(identity(store.combine, dtype), dtype)
        self.declarations += [
            f"{c_type(dtype)} {name}[{count}];",
            f"EACH_ELEMENT({count}) {name}[l] = {start};",
        ]
        conditions = [*scope.live, *([self.text(store.mask)] if store.mask else [])]
        register = f"{name}[{self.place_in_total()}]"
        self.accumulate(store.combine, register, [store.value], conditions)

    def place_in_total(self) -> str:
        place = "0"
        for text, count in self.scope.trips:
            place = text if place == "0" else f"({place}) * {count} + {text}"
        return place

    def all_reduce(self, op: Op, value: str, node: Node, *, groups: bool) -> str:
        """`value` combined over the threads of a group, or over the groups of a block."""
        m = self.mapping
        sizes = m.groups_per_block, m.group_size
        count, other = sizes if groups else sizes[::-1]
        step = other if groups != m.interleaved else 1
        function = f"combine<{count}, {step}, {m.block}>"
        return f"{function}({value}, {combiner(op, node.dtype)})" if count > 1 else value

    def reduce_over_group(self, totals: dict[Reduce, Value]) -> None:
        """All-reduce a loop's accumulators. Those of one kind share their barriers."""
        m, kinds = self.mapping, defaultdict(list)
        for node, total in totals.items():
            if m.interleaved or m.group_size <= WARP or total.varies or len(totals) > WARP:
                everyone = self.all_reduce(node.combine, total.text, node, groups=False)
                self.each_element(f"{total.text} = {everyone};")
            else:
                kinds[node.combine, node.dtype].append(total.text)
        self.flush()
        for (op, dtype), names in kinds.items():
            array = self.fresh("w")
            function = f"combine_each<{m.group_size}, {m.block}, {len(names)}>"
            self.line(f"{c_type(dtype)} {array}[] = {{{', '.join(names)}}};")
            self.line(f"{function}({array}, {combiner(op, dtype)});")
            self.line(" ".join(f"{name} = {array}[{k}];" for k, name in enumerate(names)))

    def write_total(self, total: Accumulator) -> None:
        store = total.store
        assert store.combine
        dtype, index = store.value.dtype, self.text(store.index)
        value = f"{total.name}[{self.place_in_total()}]"
        value = self.all_reduce(store.combine, value, store.value, groups=True)
        value = self.declare("v", c_type(dtype), value, bool(self.scope.elements)).text
        width = self.kernel.slots[store.slot].size // self.kernel.chunks
        element = f"s{store.slot}[blockIdx.x * {width}ll + {index}]"
        conditions = ["thread_group == 0", *self.owner()]
        if self.fills_row(store.slot):
            self.each_element(_guarded(conditions, f"{element} = {value};"))
        else:
            update = expressions.atomic_update(store.combine, dtype, f"&{element}", value)
            self.each_element(_guarded([*conditions, f"(uint64){index} < {width}"], update))

    def fills_row(self, slot: int) -> bool:
        totals = [total for total in self.totals if total.store.slot == slot]
        count = sum(math.prod(v.extent for v in total.loops) for total in totals)
        exact = count * self.kernel.chunks == self.kernel.slots[slot].size
        return exact and not any(total.store.mask for total in totals)

    def finish_totals(self) -> None:
        """Give this block's row of each partial slot the sum of its threads' accumulators."""
        for slot, store in {total.store.slot: total.store for total in self.totals}.items():
            if store.combine and not self.fills_row(slot):
                dtype, size, _ = self.kernel.slots[slot]
                width, start = size // self.kernel.chunks, identity(store.combine, dtype)
                self.line(f"for (int32 k = threadIdx.x; k < {width}; k += blockDim.x)")
                self.line(f"  s{slot}[blockIdx.x * {width}ll + k] = {literal(start, dtype)};")
                self.line("__syncthreads();")
        self.needs_barriers = False
        for total in self.totals:
            self.finishing = total
            needed = reachable([total.store.index])
            body: list[Statement] = [x for x in needed if x.op not in (Op.CONST, Op.VARIABLE)]
            body.append(total.store)
            for variable in reversed(total.loops):
                body = [Loop(variable, body)]
            self.statements(body)

    def loop(self, loop: Loop) -> None:
        has_stores = bool(stores_in(loop.body))
        reductions = [node for node in loop.reductions if node not in self.values]
        if not (has_stores or reductions or loop.carries):
            return
        scope = self.scope
        varies, split = bool(scope.elements), self.mapping.distributions.get(loop.variable)
        if split and (split.threads > 1 and scope.distributed or split.elements > 1 and varies):
            split = None
        totals = {}
        for node in reductions:
            start = literal(identity(node.combine, node.dtype), node.dtype)
            totals[node] = self.declare("r", c_type(node.dtype), start, varies)
        states = [
            self.declare("c", c_type(c.state.dtype), self.text(c.initial), False)
            for c in loop.carries
        ]
        is_distributed = bool(split and split.threads > 1)
        if is_distributed and has_stores:
            self.barrier()
        with self.distributed_loop(loop, split) if split else self.serial_loop(loop, states):
            self.values.update(zip((carry.state for carry in loop.carries), states))
            self.statements(loop.body)
            for node, total in totals.items():
                conditions = self.scope.inside if is_distributed else ()
                self.accumulate(node.combine, total.text, node.operands, conditions)
            following = [
                self.declare("n", c_type(c.state.dtype), self.text(c.next), False, "const ")
                for c in loop.carries
            ]
            for state, value in zip(states, following):
                self.line(f"{state.text} = {value.text};")
        if is_distributed:
            self.reduce_over_group(totals)
        self.flush()
        self.values.update(totals.items())
        self.values.update(zip((carry.result for carry in loop.carries), states))

    @contextlib.contextmanager
    def serial_loop(self, loop: Loop, states: Sequence[Value]) -> Iterator[None]:
        variable, name, scope = loop.variable, self.fresh("i"), self.scope
        more = states[0].text if loop.is_while else f"{name} < {variable.extent}"
        type = c_type(held_as(variable))
        scope = scope._replace(
            loops=(*scope.loops, variable), trips=(*scope.trips, (name, variable.extent))
        )
        unroll = 1 if loop.is_while else unroll_factor(loop, variable.extent, scope.per_thread)
        with self.within(scope, f"for ({type} {name} = 0; {more}; ++{name})", unroll):
            self.bind(variable, name)
            yield

    @contextlib.contextmanager
    def distributed_loop(self, loop: Loop, split: Distribution) -> Iterator[None]:
        variable, scope, (threads, width, trips, resident) = loop.variable, self.scope, split
        step, element = threads * width, "l" if split.elements > 1 else "0"
        header, unroll, type = "", 0, _counter_type(trips * step)
        if resident:
            trip = "0" if trips == 1 else element if width == 1 else f"l / {width}"
            place = element
        else:
            trip = self.fresh("t")
            header = f"for ({type} {trip} = 0; {trip} < {trips}; ++{trip})"
            unroll = unroll_factor(loop, trips, width * scope.per_thread)
            place = f"{trip} * {width} + {element}"
        terms = [f"{trip} * {step}"] * (trip != "0") + [f"thread_rank * {width}"] * (threads > 1)
        first, inside = " + ".join(terms) or "0", scope.inside
        if trips * step > variable.extent:
            inside = (*inside, f"{first} < {variable.extent}")
            first = f"minimum<{type}>({first}, {variable.extent - width})"
        own = Elements(variable, split.elements, width)
        scope = scope._replace(
            elements=own if own.count > 1 else scope.elements,
            distributed=scope.distributed or threads > 1,
            inside=inside,
            loops=(*scope.loops, variable),
            trips=(*scope.trips, (place, trips * width)),
        )
        with self.within(scope, header, unroll):
            if header or variable not in self.values:
                self.bind(variable, f"{first} + l % {width}" if width > 1 else first)
            yield

    def grid(self) -> None:
        m, per_block = self.mapping, self.mapping.groups_per_block
        type = _counter_type(m.groups + m.blocks * per_block)
        ways = ("%", "/") if m.interleaved else ("/", "%")
        side = per_block if m.interleaved else m.group_size
        if m.group_size > 1:
            self.line(f"const int32 thread_group = threadIdx.x {ways[0]} {side};")
            self.line(f"const int32 thread_rank = threadIdx.x {ways[1]} {side};")
        else:
            self.line("const int32 thread_group = threadIdx.x;")
        start, header, unroll = f"blockIdx.x * ({type}){per_block}", "", 0
        if m.persistent:
            step = m.blocks * per_block
            header = f"for ({type} first = {start}; first < {m.groups}; first += {step})"
            start, unroll = "first", 4 if work_of(m.statements) * m.width <= 128 else 1
        mark = len(self.lines)
        with self.privatized(), self.within(Scope(), header, unroll):
            self.line(f"const u{type} point = {start} + thread_group;")
            self.point(type)
        self.lines[mark:mark] = [f"  {text}" for text in self.declarations]
        self.finish_totals()

    @contextlib.contextmanager
    def privatized(self) -> Iterator[None]:
        """Privatization: a block's conflicting stores combine in shared memory, then in global."""
        endings = []
        for slot, (op, dtype) in self.mapping.private.items():
            stored, size, _ = self.kernel.slots[slot]
            start = -0.0 if op == Op.ADD and dtype in FLOATING else identity(op, dtype)
            each = f"for (int32 k = threadIdx.x; k < {size}; k += blockDim.x)"
            self.line(f"__shared__ {c_type(dtype)} own{slot}[{size}];")
            self.line(f"{each} own{slot}[k] = {literal(start, dtype)};")
            update = expressions.atomic_update(op, stored, f"&s{slot}[k]", f"own{slot}[k]")
            endings.append(f"{each} {update}")
        if endings:
            self.line("__syncthreads();")
        yield
        for text in endings and ["__syncthreads();", *endings]:
            self.line(text)

    def point(self, type: str) -> None:
        """Run the statements for the thread group whose number is in the variable `point`."""
        m = self.mapping
        with self.within(self.locate(type)):
            if m.width > 1:
                self.bind(m.digits[0].variable, f"{self.text(m.digits[0].variable)} + l")
            self.statements(m.statements)

    def locate(self, type: str) -> Scope:
        """Turn this thread group's number into values of the grid variables."""
        m, below = self.mapping, 1
        terms: dict[LoopVar, list[str]] = {}
        for digit in m.digits:
            text = "point" if below == 1 else f"point / {below}"
            below *= digit.extent
            text = text if digit is m.digits[-1] else f"{text} % {digit.extent}"
            text = text if digit.stride == 1 else f"{text} * {digit.stride}"
            wide = digit.extent * digit.stride >= 2**31 and type == "int32"
            text = text.replace("point", "(uint64)point", wide)
            terms.setdefault(digit.variable, []).append(text)
        live = [f"point < {m.groups}"] if m.groups % m.groups_per_block else []
        reach = {d.variable: d.extent * d.stride for d in m.digits}
        live += [f"{' + '.join(terms[v])} < {v.extent}" for v in terms if reach[v] > v.extent]
        if live and m.group_size == 1 and not m.persistent:
            self.line(f"if (!({' && '.join(live)})) return;")
            live = []
        elif live:
            self.line(f"const bool live = {' && '.join(live)};")
        for variable, parts in terms.items():
            text = " + ".join(parts)
            self.define(variable, f"live ? {text} : 0" if live else text, False)
        elements = Elements(m.digits[0].variable, m.width, m.width) if m.width > 1 else None
        return Scope(elements, live=("live",) if live else ())


def emit(
    name: str, kernel: Kernel, mapping: Mapping, overwritten: frozenset[int], copies: int
) -> str:
    """The source of a kernel. Its `overwritten` slots are loaded from memory that it also stores
    to. One launch can run it on up to `copies` sets of buffers, one for each blockIdx.y."""
    printer, count = _Printer(kernel, mapping, overwritten), len(kernel.slots)
    printer.grid()
    is_capped = mapping.min_blocks > 1
    bounds = f"LAUNCH_BOUNDS({mapping.block}, {mapping.min_blocks})" if is_capped else mapping.block
    lines = [f"KERNEL({name}, {bounds}, {count * copies}) {{"]
    for number, slot in enumerate(kernel.slots):
        place = f"blockIdx.y * {count} + {number}" if copies > 1 else str(number)
        aligned = printer.scalar_loads[number] > 1
        lines.append(f"  {pointer(f's{number}', slot, place, number in overwritten, aligned)}")
    return "\n".join([*lines, *printer.lines, "}\n"])


def emit_point(kernel: Kernel, mapping: Mapping, given: int, value: str) -> list[str]:
    """The lines that one thread runs for the group numbered `point`, where all that it would load
    from the slot `given` is the expression `value`."""
    printer = _Printer(kernel, mapping, frozenset())
    printer.given[given] = value
    printer.point("int32")
    return printer.lines


def pointer(name: str, slot: Slot, place: str, overwritten: bool, aligned: bool = False) -> str:
    """The declaration of a slot's address. If told that it is `aligned`, NVRTC joins adjacent
    loads, but no longer moves them past stores."""
    type = f"{'' if slot.written else 'const '}{c_type(slot.dtype)}*"
    address = f"SLOT({'outputs' if slot.written or overwritten else 'inputs'}, {place})"
    address = f"__builtin_assume_aligned({address}, 16)" if aligned else address
    return f"{type} {name} = ({type}){address};  // [{slot.size}]"

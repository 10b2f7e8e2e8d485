"""Bufferization: give every materialized value a buffer, and every buffer an offset by liveness.

Destination passing: a value is written straight into its final buffer (a result, or a loop's carry)
if that holds nothing live. A scatter or a loop reuses its operand's buffer if that is dead after.
"""

import bisect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from functrace.core import dtypes
from functrace.core.array import ConcreteArray
from functrace.core.program import Atom, Equation, Literal, Program, Var
from functrace.core.tracing import constant
from functrace.core.types import ArrayType, ceil_div
from functrace.kernels.backend import Target
from functrace.kernels.fusion.group import Group, Lowered, Write, lowered
from functrace.kernels.fusion.producer_consumer import MATMULS, UnfusedOp
from functrace.kernels.fusion.sibling import Task, inputs_of
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir import primitives
from functrace.kernels.ir.collectives import collective_call
from functrace.kernels.ir.loop import Kernel, Store, walk
from functrace.kernels.ir.plan import Buffer, Plan, Step
from functrace.kernels.ir.scalar import Load, Node
from functrace.kernels.lowering.expressions import can_inline
from functrace.kernels.passes.in_place import aliases_of, in_place_operand
from functrace.primitives.barrier import barrier
from functrace.primitives.control import cond
from functrace.primitives.indexed import scatter
from functrace.primitives.movement import reshape

Fuser = Callable[[Program], list[Task]]
_FOREVER = math.inf
_REUSE_DELAY = 8  # steps that a small buffer stays reserved: prompt reuse serializes its users


def _without_literal_operands(program: Program) -> Program:
    """Steps other than kernels read only memory, so materialize the literals that they take."""
    equations: list[Equation] = []

    def stored(atom: Atom, equation: Equation | None) -> Atom:
        if not isinstance(atom, Literal):
            return atom
        source = equation.source if equation else None
        equations.append(Equation(primitives.copy, (atom,), (Var(atom.type),), {}, source))  # type: ignore[arg-type]
        return equations[-1].results[0]

    for equation in program.equations:
        if Literal in map(type, equation.operands) and (
            equation.primitive is reshape
            or not (can_inline(equation) or equation.primitive is scatter)
        ):
            equation = equation._replace(
                operands=tuple(stored(x, equation) for x in equation.operands)
            )
        equations.append(equation)
    outputs = tuple(stored(atom, None) for atom in program.outputs)
    is_same = len(equations) == len(program.equations)
    return program if is_same else Program(program.inputs, tuple(equations), outputs)


def _overwritable(kernel: Kernel) -> dict[int, list[int]]:
    """For each output slot, the input slots it may alias: read only where it stores, and before."""
    loads: dict[int, set[Node]] = {}
    stores: dict[int, set[Node]] = {}
    times: dict[int, int] = {}  # of a slot's last load, or of its first store
    for time, statement in enumerate(walk(kernel.statements)):
        if type(statement) is Store:
            stores.setdefault(statement.slot, set()).add(statement.index)
            times.setdefault(statement.slot, time)
        elif type(statement) is Load:
            loads.setdefault(statement.slot, set()).add(statement.index)
            times[statement.slot] = time
    alike = lambda one, other: kernel.slots[one][:2] == kernel.slots[other][:2]  # dtype and size
    return {
        slot: [n for n in loads if times[n] < times[slot] and loads[n] <= where and alike(n, slot)]
        for slot, where in stores.items()
    }


class _PlanState:
    """State that all the bodies of one plan share: constants, live ranges and lowered kernels."""

    def __init__(self, target: Target, fuse: Fuser, kernels: Lowered) -> None:
        self.target, self.fuse, self.kernels = target, fuse, kernels
        self.constants: dict[int, tuple[ConcreteArray, Buffer]] = {}
        self.live_ranges: dict[Buffer, list[int]] = {}
        self.clock = 0
        # The operands and results of a collective that may still be running beside later steps.
        self.in_flight: tuple[Sequence[Buffer], Sequence[Buffer]] = (), ()

    def lowered(self, group: Group) -> tuple[Kernel, list[Var]]:
        return lowered(group, self.target, self.kernels)

    def touch(self, buffers: Iterable[Buffer]) -> None:
        """Extend the live ranges of these buffers to a new point in time."""
        self.clock += 1
        # A step that reused those operands would have to wait for the collective.
        buffers, (sent, received) = list(buffers), self.in_flight
        for buffer in (*buffers, *sent):
            self.live_ranges.setdefault(buffer, [self.clock, 0])[1] = self.clock
        if received and not set(received).isdisjoint(buffers):
            self.in_flight = (), ()

    def lay_out_scratch(self) -> int:
        """Give scratch buffers their offsets, by first fit over live ranges. Returns the size."""
        scratch = [buffer for buffer in self.live_ranges if buffer.entry is None]
        for buffer in scratch:
            if buffer.size <= self.target.late_reuse_bytes:
                self.live_ranges[buffer][1] += _REUSE_DELAY
        events = [
            (self.live_ranges[b][end], end, n) for n, b in enumerate(scratch) for end in (0, 1)
        ]
        gaps, total = [(0, 1 << 100)], 0
        for _, is_end, number in sorted(events):
            buffer = scratch[number]
            size = ceil_div(max(buffer.size, 1), ir.ALIGNMENT) * ir.ALIGNMENT
            if is_end:
                start, end = buffer.offset, buffer.offset + size
                at = bisect.bisect(gaps, (start, end))
                end = gaps.pop(at)[1] if gaps[at][0] == end else end
                if at and gaps[at - 1][1] == start:
                    at -= 1
                    start = gaps.pop(at)[0]
                gaps.insert(at, (start, end))
            else:
                at = next(i for i, (start, end) in enumerate(gaps) if end - start >= size)
                buffer.offset, end = gaps[at]
                gaps[at : at + 1] = [(buffer.offset + size, end)] * (buffer.offset + size < end)
                total = max(total, buffer.offset + size)
        return total


class _Bufferizer:
    """Bufferizes one body, whose outputs must end in `destinations`. It may overwrite `owned`."""

    def __init__(
        self,
        state: _PlanState,
        program: Program,
        inputs: Sequence[Buffer],
        owned: Iterable[Buffer],
        destinations: Sequence[Buffer],
    ) -> None:
        self.state, self.program = state, _without_literal_operands(program)
        self.destinations, self.owned = destinations, {*owned, *destinations}
        self.final = set(destinations)
        self.steps: list[Step] = []
        self.aliases, self.tasks = aliases_of(self.program), state.fuse(self.program)
        self.last_use: dict[Atom, float] = {
            self.memory_of(atom): time
            for time, task in enumerate(self.tasks)
            for atom in inputs_of(task)
        }
        self.last_use.update(dict.fromkeys(map(self.memory_of, self.program.outputs), _FOREVER))
        self.now = -1  # the index of the current task
        self.buffers: dict[Atom, Buffer] = {}
        self.live_until: dict[Buffer, float] = {}  # the last task that reads its contents
        for var, buffer in zip(program.inputs, inputs, strict=True):
            self._assign(var, buffer)
        self.hints = dict(zip(map(self.memory_of, self.program.outputs[::-1]), destinations[::-1]))
        for equation in reversed(self.program.equations):
            for position, var in enumerate(equation.results):
                if var in self.hints and (operand := in_place_operand(equation, position)):
                    self.hints.setdefault(self.memory_of(operand), self.hints[var])

    def memory_of(self, atom: Atom) -> Atom:
        return self.aliases.get(atom, atom)

    def buffer(self, atom: Atom) -> Buffer:
        return self.buffers[self.memory_of(atom)] if atom.type.size else Buffer(0)

    def _assign(self, var: Var, buffer: Buffer) -> Buffer:
        self.buffers[var] = buffer
        until = max(self.now, self.last_use.get(var, -1))
        self.live_until[buffer] = max(until, self.live_until.get(buffer, -1))
        return buffer

    def _fresh(self, type: ArrayType) -> Buffer:
        buffer = Buffer(type.nbytes)
        self.owned.add(buffer)
        return buffer

    def _alloc(self, var: Var, overwritable: Sequence[Buffer] = ()) -> Buffer:
        """A buffer for a new value. The current step may write over those in `overwritable`."""
        hint = self.hints.get(var)  # the destination that the value will reach
        if hint and (self.live_until.get(hint, -1) < self.now or hint in overwritable):
            return self._assign(var, hint)
        scratch = [b for b in overwritable if b.entry is None and b not in self.final]
        return self._assign(var, scratch[0] if scratch else self._fresh(var.type))

    def _is_last_use(self, buffer: Buffer) -> bool:
        return buffer in self.owned and self.live_until[buffer] <= self.now

    def _reuse_or_copy(self, var: Var, operand: Atom, in_use: Counter[Buffer]) -> Buffer:
        """A buffer for `var` that starts with the contents of `operand`, one of those `in_use`."""
        buffer = self.buffer(operand)
        if self._is_last_use(buffer) and in_use[buffer] == 1:
            return self._assign(var, buffer)
        self._copy(buffer, self._alloc(var), var.type)
        return self.buffers[var]

    def _add(self, step: Step) -> None:
        self.state.touch(ir.buffers_of(step))
        self.steps.append(step)

    def _copy(self, source: Buffer, destination: Buffer, type: ArrayType) -> None:
        if type.size:
            flat = ArrayType((type.size,), type.dtype)
            write = Write(Var(flat), Var(flat))
            kernel, slots = self.state.lowered(Group(0, [write], type.size, type.size))
            buffers = [destination if var is write.target else source for var in slots]
            self._add(ir.Launch(kernel, buffers))

    def plan(self) -> list[Step]:
        for self.now, task in enumerate(self.tasks):  # noqa: B020
            if isinstance(task, Group):
                self._add_launch(task)
            else:
                self._add_unfused(task)
        moves = [
            (self.buffer(atom), destination, atom.type)
            for atom, destination in zip(self.program.outputs, self.destinations, strict=True)
            if atom.type.size and self.buffer(atom) is not destination
        ]
        overwritten = {destination for _, destination, _ in moves}
        for number, (source, destination, type) in enumerate(moves):
            if source in overwritten:  # as when two carries swap
                moves[number] = (spare := self._fresh(type)), destination, type
                self._copy(source, spare, type)
        for move in moves:
            self._copy(*move)
        return self.steps

    def _add_launch(self, group: Group) -> None:
        if not group.rows:  # an empty array has nothing to compute
            return
        kernel, variables = self.state.lowered(group)
        loaded = {n: self.buffer(v) for n, v in enumerate(variables) if not kernel.slots[n].written}
        in_use = Counter([*loaded.values(), *map(self.buffer, group.bases)])
        dying = {n: b for n, b in loaded.items() if self._is_last_use(b) and in_use[b] == 1}
        overwritable = _overwritable(kernel) if dying else {}
        for write in group.writes:
            if write.equation and write.is_for(scatter):
                self._reuse_or_copy(write.target, write.equation.operands[0], in_use)
            elif write.target not in self.buffers:  # else another part of a concat came first
                slots = overwritable.get(variables.index(write.target), ())
                free = [dying[n] for n in slots if n in dying and write.equation is None]
                chosen = self._alloc(write.target, free)
                dying = {n: b for n, b in dying.items() if b is not chosen}
        equations = [*reversed(group.members.values()), *(w.equation for w in group.writes)]
        reasons = {write.target: group.why_materialized(write) for write in group.writes}
        origin = self._origin(filter(None, equations), reasons)
        self._add(ir.Launch(kernel, list(map(self.buffer, variables)), origin))

    def _origin(self, equations: Iterable[Equation], reasons: dict[Var, str]) -> ir.Origin:
        results = {self.buffer(var): (var.type, reason) for var, reason in reasons.items()}
        return ir.Origin(list(equations), results)

    def _add_unfused(self, operation: UnfusedOp) -> None:
        equation, operands = operation.equation, list(map(self.buffer, operation.loads))
        primitive, params = equation.primitive, equation.params
        if primitive is constant:
            array = params["value"].array
            entry = self.state.constants.setdefault(id(array), (array, Buffer(array.nbytes, -1)))
            self._assign(equation.results[0], entry[1])
        elif primitive is barrier:
            for var, buffer in zip(equation.results, operands):
                self._assign(var, buffer)
        elif primitive in (primitives.repeat, primitives.repeat_while):
            self._add_loop(equation, operands)
        elif primitive is cond:
            self._add_branch(equation, operands)
        else:
            buffers = operands + list(map(self._alloc, equation.results))
            origin = self._origin([equation], dict.fromkeys(equation.results, ""))
            if primitive is primitives.uninitialized:
                self.state.touch(buffers)
            elif primitive is primitives.kernel_call:
                chosen = [buffers[place] for place in params["places"]]
                self._add(ir.Launch(params["kernel"], chosen, origin))
            elif primitive is primitives.library_call:
                self._add(
                    ir.LibraryCall(params["kernel"], operation.layouts, buffers, equation.source)
                )
            elif primitive is collective_call:
                layouts = [None] * len(operands)
                self._add(ir.LibraryCall(params["kernel"], layouts, buffers, equation.source))
                if self.state.target.is_asynchronous:
                    self.state.in_flight = operands, buffers[len(operands) :]
            elif primitive in MATMULS:
                self._add(_matmul(operation, buffers)._replace(origin=origin))
            else:
                types = ([x.type for x in atoms] for atoms in (equation.operands, equation.results))
                self._add(ir.HostCall(primitive, params, *types, buffers, equation.source))  # type: ignore[call-arg,arg-type]

    def _add_loop(self, equation: Equation, operands: list[Buffer]) -> None:
        invariants, counted = equation.params["fixed"], equation.primitive is primitives.repeat
        pairs = zip(equation.results, equation.operands[invariants:], strict=True)
        in_use = Counter(operands)
        carries = [self._reuse_or_copy(var, operand, in_use) for var, operand in pairs]
        inputs = operands[:invariants] + carries + [Buffer(dtypes.int64.itemsize)] * counted
        self.state.touch(inputs)
        body = _Bufferizer(self.state, equation.params["body"], inputs, carries, carries).plan()
        self.state.touch(inputs)
        self._add(
            ir.Repeat(equation.params["count"], inputs[-1], body)
            if counted
            else ir.While(carries[0], body)
        )

    def _add_branch(self, equation: Equation, operands: list[Buffer]) -> None:
        in_use, results = Counter(operands), []
        dying = {b for b in operands[1:] if self._is_last_use(b) and in_use[b] == 1}
        free = set(dying)
        for position, var in enumerate(equation.results):
            operand = in_place_operand(equation, position)
            kept = self.buffer(operand) if operand else None
            results.append(self._assign(var, kept) if kept and kept in free else self._alloc(var))
            free.discard(results[-1])
        self.state.touch(operands + results)
        cases = [
            _Bufferizer(self.state, branch, operands[1:], dying, results).plan()
            for branch in equation.params["branches"]
        ]
        self.state.touch(operands + results)
        self._add(ir.Branch(operands[0], cases))


def _matmul(operation: UnfusedOp, buffers: Sequence[Buffer]) -> ir.Matmul:
    equation, (a, b) = operation.equation, operation.layouts
    assert a and b
    (*batch, m, k), n = equation.operands[0].type.shape, equation.results[0].type.shape[-1]
    if equation.primitive is primitives.panel_matmul:
        width, strides = equation.operands[1].type.shape[-1], b.batch_strides
        b = b._replace(batch_strides=strides[:-1], panel=width, panel_stride=strides[-1])
    type, precision = equation.operands[0].type, equation.params.get("precision", "float32")
    parts = equation.params.get("parts", 1)
    return ir.Matmul(type.dtype, precision, tuple(batch), m, n, k, a, b, buffers, parts)


def _match_donations(program: Program, donated: frozenset[int]) -> dict[int, int]:
    """Give each result the first unused donated argument of its type."""
    waiting: dict[tuple[object, object], list[int]] = {}
    for number in sorted(donated, reverse=True):
        type = program.inputs[number].type
        waiting.setdefault((type.shape, type.dtype), []).append(number)
    candidates = (waiting.get((type.shape, type.dtype)) for type in program.output_types)
    return {position: numbers.pop() for position, numbers in enumerate(candidates) if numbers}


def bufferize(
    program: Program,
    signature: Program,
    target: Target,
    donated: frozenset[int],
    fuse: Fuser,
    kernels: Lowered,
) -> Plan:
    """`signature` has the types that callers see; `program` has complex ones as real pairs."""
    state, reuses = _PlanState(target, fuse, kernels), _match_donations(signature, donated)
    arguments = [Buffer(type.nbytes, entry) for entry, type in enumerate(signature.input_types)]
    results = [
        arguments[reuses[position]] if position in reuses else Buffer(type.nbytes, -1)
        for position, type in enumerate(signature.output_types)
    ]
    steps = _Bufferizer(state, program, arguments, (), results).plan()
    numbered = [*(buffer for _, buffer in state.constants.values()), *results]
    for entry, buffer in enumerate(numbered, len(arguments)):
        buffer.entry = entry if buffer.entry == -1 else buffer.entry  # -1: not yet numbered
    constants = [array for array, _ in state.constants.values()]
    scratch_size = state.lay_out_scratch()
    return Plan(
        steps, signature.input_types, constants, signature.output_types, reuses, scratch_size
    )

"""Loop flattening: nested loops as one while loop, whose body switches on a program counter.

Reverse mode runs an inner while loop again from its operands, so the outer loop must save those at
each step. If one is a large array that the outer loop updates in place, that is quadratic. A step
of the flat loop does a bounded amount of work, and saves only what it reads.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import scalar
from functrace.core.program import Atom, Equation, Program, Var, needed_equations
from functrace.core.tracing import bind_equation, constant, interpret, trace_closed
from functrace.primitives.callback import callback
from functrace.primitives.calls import compiled_call
from functrace.primitives.control import cond, loop_operands, scan, while_
from functrace.primitives.indexed import gather, put_row
from functrace.primitives.movement import reshaped, zeros
from functrace.primitives.pointwise import converted, select
from functrace.transforms.control_flow.bodies import repeats_an_effect, splice
from functrace.transforms.control_flow.fixed_point import repeat_while, switch, with_scalar_test
from functrace.transforms.control_flow.updates import BRANCHES_AND_CALLS, LOOPS, updated_operand
from functrace.transforms.flags import Flags, flagged

_MIN_ARRAY_SIZE = 1024  # elements in the array
_MIN_STEPS = 32  # the flat loop keeps about as many copies


def _reaches_while(equation: Equation, given: Flags) -> bool:
    """Whether one of the flagged operands, or an update of it, is an operand of a while loop."""
    if not any(given) or equation.primitive not in LOOPS | BRANCHES_AND_CALLS:
        return False
    flags = given[equation.primitive is cond :]
    inside = (_passes_to_while(body, flags) for body in equation.bodies())
    return equation.primitive is while_ or any(inside)


def _passes_to_while(program: Program, given: Flags) -> bool:
    versions: set[Atom] = set(flagged(program.inputs, given))
    for equation in program.equations if program.uses(while_) else ():
        flags = tuple(x in versions for x in equation.operands)
        if _reaches_while(equation, flags):
            return True
        for position, var in enumerate(equation.results if any(flags) else ()):
            if (number := updated_operand(equation, position)) is not None and flags[number]:
                versions.add(var)
    return False


def _as_while(
    *operands: Array, body: Program, fixed: int, carries: int, length: int, reverse: bool
) -> list[Array]:
    """A scan."""
    constants, initial, sequences = loop_operands(operands, fixed, carries)
    stacks = [zeros(t.with_shape((length, *t.shape))) for t in body.output_types[carries:]]

    def step(count: Array, *state: Array) -> list[Array]:
        time = length - 1 - count if reverse else count
        slices = [gather(x, time) for x in sequences]
        results = interpret(body, [*constants, *state[:carries], *slices])
        rows = zip(state[carries:], results[carries:])
        return [count + 1, *results[:carries], *(put_row(*pair, time) for pair in rows)]

    start = [scalar(0, dtypes.int32), *initial, *stacks]
    return repeat_while(lambda count, *_: count < length, step, start)[1:]


def _runs_user_code(equation: Equation) -> bool:
    """If so it might hang or fail, and must stay in its branch."""
    primitive = equation.primitive
    return primitive is callback or primitive.runs_programs and primitive is not constant


@dataclass(eq=False)
class _BasicBlock:
    """Equations, then assignments made all at once, then a jump to `successors[choice]`."""

    equations: list[Equation] = field(default_factory=list)
    moves: dict[Atom, Atom] = field(default_factory=dict)
    successors: list["_BasicBlock"] = field(default_factory=list)
    choice: list[Atom] = field(default_factory=list)  # empty if there is none to make
    live: dict[Atom, None] = field(default_factory=dict)  # on entry

    @property
    def live_after(self) -> dict[Atom, None]:
        return {x: None for block in self.successors for x in block.live}


class _ControlFlowGraph:
    """The control-flow graph of a loop. Its first block also does all the loop-invariant work."""

    def __init__(self, inputs: Sequence[Var]) -> None:
        self.blocks, self.invariant = [_BasicBlock()], set[Atom](inputs)
        self.first_version: dict[Atom, Atom] = {}

    def _begin(self) -> _BasicBlock:
        self.blocks.append(_BasicBlock())
        return self.blocks[-1]

    def varies(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and atom not in self.invariant

    def add(self, program: Program, arguments: Sequence[Atom]) -> list[Atom]:
        names: dict[Atom, Atom] = dict(zip(program.inputs, arguments))
        for original in program.equations:
            (equation,) = splice([original], names)
            is_outermost = len(self.blocks) == 1 and equation.primitive in LOOPS
            if is_outermost or _reaches_while(
                equation, tuple(x in self.first_version for x in equation.operands)
            ):
                names.update(zip(original.results, self._open(equation)))
            elif any(map(self.varies, equation.operands)) or _runs_user_code(equation):
                self._note_versions(equation)
                self.blocks[-1].equations.append(equation)
            else:
                self.invariant.update(equation.results)
                self.blocks[0].equations.append(equation)
        return [names.get(x, x) for x in program.outputs]

    def _note_versions(self, equation: Equation) -> None:
        for position, var in enumerate(equation.results):
            if (number := updated_operand(equation, position)) is not None:
                self.first_version[var] = self.first_version.get(equation.operands[number], var)

    def _open(self, equation: Equation) -> Sequence[Atom]:
        operands, params, results = equation.operands, equation.params, equation.results
        if equation.primitive is scan:
            as_while = functools.partial(_as_while, **params)
            return self.add(trace_closed(as_while, [x.type for x in operands]), operands)
        if equation.primitive not in (cond, while_):
            return self.add(params["body"], operands)
        self._note_versions(equation)
        ends = []
        if equation.primitive is cond:
            head = self.blocks[-1]
            head.choice = [operands[0]]
            for branch in params["branches"]:
                head.successors.append(self._begin())
                outputs = self.add(branch, operands[1:])
                self.blocks[-1].moves = dict(zip(results, outputs))
                ends.append(self.blocks[-1])
            successors = [self._begin()]
        else:
            constants, initial, _ = loop_operands(operands, params["fixed"])
            test, body = with_scalar_test(params["test"], params["body"], params["fixed"])

            def end_with(state: list[Atom]) -> None:
                (check,) = splice(
                    [_call(test, equation)], dict(zip(test.inputs, constants + state))
                )
                ends.append(end := self.blocks[-1])
                end.equations.append(check)
                end.moves, end.choice = dict(zip(results, state)), list(check.results)

            end_with(initial)
            start = self._begin()
            end_with(self.add(body, [*constants, *results]))
            successors = [self._begin(), start]
        for end in ends:
            end.successors = successors
        return results

    def compute_liveness(self) -> None:
        while True:
            before = [len(block.live) for block in self.blocks]
            for block in reversed(self.blocks):
                wanted = [*block.choice, *(block.moves.get(x, x) for x in block.live_after)]
                equations, _ = needed_equations(block.equations, wanted)
                made = {var for equation in equations for var in equation.results}
                read = itertools.chain(wanted, *(equation.operands for equation in equations))
                block.live |= {x: None for x in read if self.varies(x) and x not in made}
            if before == [len(block.live) for block in self.blocks]:
                return

    def slots(self) -> dict[Atom, Atom]:
        """For each value that outlives its block, the one in whose carry it is kept. Versions of an
        array share one, unless two are needed at once."""
        slots = {x: self.first_version.get(x, x) for block in self.blocks for x in block.live}
        for block in self.blocks:
            for one, other in itertools.combinations(block.live_after, 2):
                if slots[one] is slots[other]:
                    slots |= {one: one, other: other}
        return slots


def _call(body: Program, loop: Equation) -> Equation:
    results, params = tuple(map(Var, body.output_types)), {"body": body, "name": "while"}
    return Equation(compiled_call, body.inputs, results, params, loop.source)


def _run_flat(loop: Program, *arguments: Array) -> list[Array]:
    graph = _ControlFlowGraph(loop.inputs)
    outputs = graph.add(loop, loop.inputs)
    first, *middle, last = graph.blocks
    last.live = dict.fromkeys(filter(graph.varies, outputs))
    graph.compute_liveness()
    slots = graph.slots()
    carries = list(dict.fromkeys(slots.values()))

    def load(block: _BasicBlock, state: Sequence[Array]) -> dict[Atom, Array]:
        held = dict(zip(carries, state))
        return outside | {x: reshaped(held[slots[x]], x.type.shape) for x in block.live}

    def run(block: _BasicBlock, values: dict[Atom, Array], state: Sequence[Array]) -> list[Array]:
        """The next program counter and state."""
        value = lambda x: values[x] if isinstance(x, Var) else x.array
        stored = {slots[x]: block.moves.get(x, x) for x in block.live_after}
        wanted = [*block.choice, *stored.values(), *(graph.invariant if block is first else ())]
        for equation in needed_equations(block.equations, wanted)[0]:
            results = bind_equation(equation, list(map(value, equation.operands)))
            values.update(zip(equation.results, results))
        targets = [scalar(graph.blocks.index(b) - 1, dtypes.int32) for b in block.successors]
        counter = targets[0]
        for number, target in enumerate(targets[1:], 1):
            choice = converted(value(block.choice[0]), dtypes.int32)
            counter = select(choice == number, target, counter)
        kept = zip(carries, state)
        return [
            counter,
            *(reshaped(value(stored[k]), k.type.shape) if k in stored else x for k, x in kept),
        ]

    outside: dict[Atom, Array] = dict(zip(loop.inputs, arguments))
    start = run(first, outside, [zeros(x.type) for x in carries])
    cases = [lambda *state, b=block: run(b, load(b, state), state) for block in middle]
    step = lambda counter, *state: switch(counter, cases, state)
    _, *final = repeat_while(lambda counter, *_: counter < len(middle), step, start)
    values = load(last, final)
    return [values[x] for x in outputs]


def flattened(loop: Equation) -> Equation | None:
    """The scan or while loop as a call of a flat one without effects, if reverse mode gains."""
    body = loop.params["body"]
    if not body.uses(while_) or loop.params.get("length", _MIN_STEPS) < _MIN_STEPS:
        return None
    updated = {
        updated_operand(loop, position)
        for position, var in enumerate(loop.results)
        if var.type.size >= _MIN_ARRAY_SIZE
    }
    flags = tuple(number in updated for number in range(len(body.inputs)))
    if not _passes_to_while(body, flags) or repeats_an_effect(loop):
        return None
    types = [x.type for x in loop.operands]
    alone = trace_closed(lambda *inputs: bind_equation(loop.without_effects(), list(inputs)), types)
    flat = trace_closed(functools.partial(_run_flat, alone), types)
    return _call(flat, loop)._replace(operands=loop.operands, results=loop.results)

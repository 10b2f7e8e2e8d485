"""In-place updates: which operand each may overwrite, and ordering it after that one's readers."""

from collections.abc import Iterator, Mapping

from functrace.core.program import Atom, Equation, Program, Var, needed_equations
from functrace.kernels.ir import primitives
from functrace.kernels.ir.index_maps import viewed
from functrace.primitives.control import cond
from functrace.primitives.indexed import gather, scatter
from functrace.primitives.movement import reshape, slice_

_MAX_LOOKAHEAD = 200  # equations, which keeps the pass linear


def same_memory(producers: Mapping[Var, Equation], atom: Atom) -> Iterator[Var]:
    """A materialized reshape shares the memory of its operand."""
    while isinstance(atom, Var):
        yield atom
        equation = producers.get(atom)
        if not equation or equation.primitive is not reshape:
            break
        atom = equation.operands[0]


def aliases_of(program: Program) -> dict[Atom, Atom]:
    """For each result of a chain of reshapes, the array whose memory it shares."""
    aliases: dict[Atom, Atom] = {}
    for equation in program.equations:
        if equation.primitive is reshape:
            aliases[equation.results[0]] = aliases.get(equation.operands[0], equation.operands[0])
    return aliases


def in_place_operand(equation: Equation, position: int) -> Atom | None:
    """The operand whose buffer the result at `position` should reuse."""
    if equation.primitive is scatter:
        return equation.operands[0]
    if equation.primitive in (primitives.repeat, primitives.repeat_while):
        return equation.operands[equation.params["fixed"] + position]
    for branch in equation.params["branches"] if equation.primitive is cond else ():
        number = _in_place_inputs(branch)[position]
        if number is not None:
            return equation.operands[1 + number]
    return None


def _in_place_inputs(program: Program) -> list[int | None]:
    """For each output, the number of the input that it is, after any updates in place."""

    def find() -> list[int | None]:
        numbers: dict[Atom | None, int | None] = {x: n for n, x in enumerate(program.inputs)}
        for equation in program.equations:
            for position, var in enumerate(equation.results):
                same = equation.operands[0] if equation.primitive is reshape else None
                numbers[var] = numbers.get(same or in_place_operand(equation, position))
        return list(map(numbers.get, program.outputs))

    return program.derive("replaced inputs", find)


def in_place_operands(equation: Equation) -> list[Atom]:
    if equation.primitive.is_plain and equation.primitive is not scatter:
        return []
    found = (in_place_operand(equation, position) for position in range(len(equation.results)))
    return [atom for atom in found if atom is not None]


def with_readers_first(program: Program) -> Program:
    """Sink each update whose operand is read later, down to the first use of its result."""
    if not program.uses(scatter):
        return program
    producers = program.producers()
    last_read: dict[Atom, int] = {}
    direct = {x: k for k, e in enumerate(program.equations) for x in e.operands if type(x) is Var}
    for operand, position in direct.items():
        for x in viewed(producers, operand):
            last_read[x] = max(position, last_read.get(x, 0))
    waiting: dict[Atom, Equation] = {}
    ordered: list[Equation] = []

    moved: set[int] = set()  # the ids of the equations that were moved up

    def bring_readers(update: Equation, start: int) -> None:
        """Its result is needed at `start`, so later reads of its operand must move up."""
        bases = {x for base in in_place_operands(update) for x in same_memory(producers, base)}
        end = min(max((last_read.get(x, 0) for x in bases), default=0), start + _MAX_LOOKAHEAD)
        later = [e for e in program.equations[start : end + 1] if id(e) not in moved]
        picks = (e for e in later if e.primitive in (gather, slice_))
        wanted = [
            e.results[0] for e in picks if not bases.isdisjoint(viewed(producers, e.operands[0]))
        ]
        needed, read = needed_equations(later, wanted, effects=False)
        if waiting.keys().isdisjoint(read) and not any(e.has_effects for e in needed):
            ordered.extend(needed)
            moved.update(map(id, needed))

    def release(atom: Atom, position: int) -> None:
        pending = [atom]
        while pending:
            if (equation := waiting.get(pending[-1])) is None:
                pending.pop()
            elif earlier := [x for x in equation.operands if x in waiting]:
                pending += earlier
            else:
                bring_readers(equation, position)
                ordered.append(equation)
                for var in equation.results:
                    del waiting[var]

    for position, equation in enumerate(program.equations):
        if id(equation) in moved:
            continue
        if not waiting and equation.primitive.is_plain and equation.primitive is not scatter:
            ordered.append(equation)
            continue
        updates = equation.primitive is scatter or any(b.uses(scatter) for b in equation.bodies())
        bases = in_place_operands(equation) if updates and not equation.has_effects else []
        sources = (x for base in bases for x in same_memory(producers, base))
        waits = any(last_read.get(x, 0) > position or x in waiting for x in sources)
        if equation.primitive is reshape and equation.operands[0] in waiting:
            waits, bases = True, list(equation.operands)
        for atom in equation.operands:
            if not waits or atom not in bases:
                release(atom, position)
        if waits:
            waiting.update(dict.fromkeys(equation.results, equation))
        else:
            ordered.append(equation)
    for atom in list(waiting):
        release(atom, len(program.equations))
    return Program(program.inputs, tuple(ordered), program.outputs)

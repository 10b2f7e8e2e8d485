"""Move each scatter after the other readers of its operand, so that it can update in place."""

from functrace.core.program import Atom, Equation, Program
from functrace.kernels.access import viewed
from functrace.primitives.indexed import scatter


def with_readers_first(program: Program) -> Program:
    """A scatter whose operand is read later waits until something needs its result."""
    if not any(equation.primitive is scatter for equation in program.equations):
        return program
    producers = {var: equation for equation in program.equations for var in equation.results}
    last_read: dict[Atom, int] = {
        x: position
        for position, equation in enumerate(program.equations)
        for operand in equation.operands
        for x in viewed(producers, operand)
    }
    waiting: dict[Atom, Equation] = {}
    ordered: list[Equation] = []

    def release(atom: Atom) -> None:
        chain = []  # of scatters, each into the result of the next
        while atom in waiting:
            chain.append(waiting.pop(atom))
            atom = chain[-1].operands[0]
        ordered.extend(reversed(chain))

    for position, equation in enumerate(program.equations):
        base = equation.operands[0] if equation.primitive is scatter else None
        waits = base is not None and (last_read.get(base, 0) > position or base in waiting)
        for atom in equation.operands[waits:]:
            release(atom)
        if waits:
            waiting[equation.results[0]] = equation
        else:
            ordered.append(equation)
    for atom in list(waiting):
        release(atom)
    return Program(program.inputs, tuple(ordered), program.outputs)

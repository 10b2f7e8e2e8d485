"""In-place update analysis: finding values that are another array with a few elements replaced.

Compiled code makes such a value in place, at the cost of those elements alone. A rule that selects
between two of them, adds them or saves one pays for the whole array, and in a loop that turns n
steps into n**2.
"""

from collections.abc import Iterable, Iterator

from functrace.core.program import Atom, Equation, Program
from functrace.primitives.calls import checkpoint_call, compiled_call, guarded
from functrace.primitives.control import cond, scan, while_
from functrace.primitives.indexed import gather, scatter
from functrace.primitives.movement import reshape, slice_

# Each of their bodies computes all of the results from the operands, less the index of a cond.
BRANCHES_AND_CALLS = frozenset([cond, compiled_call, checkpoint_call, guarded])
LOOPS = frozenset([scan, while_])

_MAX_SMALL_SIZE = 64  # so few elements stay in registers, where work on all of them is the quickest


def is_large(atom: Atom) -> bool:
    return atom.type.size > _MAX_SMALL_SIZE


def reads_few(equation: Equation, times: int = 1) -> bool:
    """Whether it picks elements of a large array: in so many runs, at most one in eight."""
    if equation.primitive not in (gather, slice_):
        return False
    x, (picked,) = equation.operands[0], equation.results
    return is_large(x) and 8 * times * picked.type.size <= x.type.size


def updated_operand(equation: Equation, position: int) -> int | None:
    """The number of the operand that the result at `position` is an update of, if there is one."""
    primitive, params = equation.primitive, equation.params
    if not is_large(equation.results[position]):
        return None
    if primitive is reshape:
        return 0
    if primitive is scatter:
        return 0 if 2 * equation.operands[1].type.size <= equation.operands[0].type.size else None
    if primitive in LOOPS and position < params.get("carries", len(equation.results)):
        number = params["fixed"] + position
        return number if updated_inputs(params["body"])[position] == number else None
    if primitive in BRANCHES_AND_CALLS:
        number = updated_in_all(equation.bodies())[position]
        return None if number is None else number + (primitive is cond)
    return None


def updates_behind(atom: Atom, producers: dict[Atom, Equation]) -> Iterator[tuple[Atom, Atom]]:
    """Each (update, what it is an update of), from `atom` back to the array that they start at."""
    while equation := producers.get(atom):
        number = updated_operand(equation, equation.results.index(atom))
        if number is None:
            break
        yield atom, (atom := equation.operands[number])


def updated_inputs(program: Program) -> tuple[int | None, ...]:
    """For each output, the number of the large input that it is, after any updates, or None.

    No input is named twice, since only one output can take its place.
    """

    def find() -> Iterator[int | None]:
        producers = program.producers()
        numbers: dict[Atom, int] = {x: n for n, x in enumerate(program.inputs) if is_large(x)}
        for output in program.outputs:
            *_, start = output, *(before for _, before in updates_behind(output, producers))
            yield numbers.pop(start, None) if start.type.matches(output.type) else None

    return program.derive("updated inputs", lambda: tuple(find()))


def updated_in_all(programs: Iterable[Program]) -> tuple[int | None, ...]:
    """`updated_inputs`, where the programs agree."""
    columns = zip(*map(updated_inputs, programs))
    return tuple(column[0] if len(set(column)) == 1 else None for column in columns)

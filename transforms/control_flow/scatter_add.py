"""Adding a gather's cotangent straight into a running sum.

The transpose of `x[i]` is a scatter into zeros, which is then added to the rest of x's cotangent.
In a loop that costs the whole of `x` at each step, so reading n elements would take n**2 time.
Where the scatter is in a branch or an inner loop, the sum is passed in as an operand.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from functrace.core.array import Array
from functrace.core.dtypes import DType
from functrace.core.primitive import Primitive
from functrace.core.program import (
    Atom,
    Equation,
    Literal,
    Program,
    Var,
    map_bodies,
    needed_equations,
    reader_counts,
)
from functrace.core.rewriting import Rewriter, RuleSet
from functrace.core.tracing import interpret, trace_closed
from functrace.core.types import ArrayType
from functrace.primitives import movement
from functrace.primitives.indexed import scatter, scatter_accumulator
from functrace.primitives.pointwise import accumulate, add, convert, converted
from functrace.transforms.control_flow import updates
from functrace.transforms.sparse_sums import SparseSums


def _is_sum(equation: Equation) -> bool:
    is_addition = equation.primitive in (add, accumulate)
    return is_addition and equation.operands[0].type.matches(equation.operands[1].type)


def _is_zeros(equation: Equation) -> bool:
    first = equation.operands[0] if equation.primitive is movement.broadcast else None
    return isinstance(first, Literal) and first.value == 0


def _scatters(program: Program) -> bool:
    return program.uses(scatter) or program.uses(movement.pad)


def _in_bodies(primitive: Primitive, *operands: Array, **params: Any) -> Any:
    changed = map_bodies(scattering_into_sums, params)
    return None if changed == params else primitive(*operands, **changed)


def _scattering(program: Program) -> Program:
    work = (e for e in program.equations if e.primitive.pointwise and not _is_sum(e))
    busiest = max((equation.results[0].type.size for equation in work), default=0)
    rules, sums = RuleSet(), SparseSums(lambda _: True, max(busiest, 1024), widens=True)
    rules(add, accumulate)(sums.drop_zeros)
    rules(add, accumulate)(sums)
    for primitive in updates.BRANCHES_AND_CALLS:
        rules(primitive)(functools.partial(_in_bodies, primitive))
    return Rewriter(rules).apply(program)


def _only_adds(equation: Equation, position: int) -> bool:
    """Whether a result that is an update only adds to its operand, and nothing here reads that."""
    if equation.primitive is scatter:
        return equation.params["combine"] == "add"
    test, number = equation.params.get("test"), updates.updated_operand(equation, position)
    for body in equation.bodies():
        readers, producers = reader_counts(body), body.producers()
        if body is test:
            if readers[body.inputs[number]]:  # type: ignore[index]
                return False
            continue
        output = body.outputs[position]
        if readers[output] > 1 or not all(
            readers[before] == 1 and _only_adds(producers[var], producers[var].results.index(var))
            for var, before in updates.updates_behind(output, producers)
        ):
            return False
    return True


def _adding_inside(equation: Equation, position: int, total: Atom) -> Equation:
    """The branch or call, with `total` added to one of its results."""

    def adding(body: Program) -> Program:
        def run(*inputs: Array) -> list[Array]:
            outputs = interpret(body, inputs[:-1])
            outputs[position] = accumulate(inputs[-1], outputs[position])
            return outputs

        return _scattering(trace_closed(run, [*body.input_types, total.type]))

    params = equation.map_bodies(adding)
    return equation._replace(operands=(*equation.operands, total), params=params)


def _pass_in(equations: list[Equation], total: Atom, term: Atom, readers: Counter[Atom]) -> bool:
    """If `term` is built up from nothing, edit the equations so that it starts from `total`."""
    producers: dict[Atom, Equation] = {var: e for e in equations for var in e.results}
    start, first = term, None
    for var, before in updates.updates_behind(term, producers):
        first = producers[var], producers[var].results.index(var)
        if readers[var] != 1 or not _only_adds(*first):
            return False
        start = before
    made = producers.get(start)
    if made is None:
        return False
    viewed = Var(start.type)
    if first and _is_zeros(made):
        old, number = first[0], updates.updated_operand(*first)
        operands = (viewed if k == number else x for k, x in enumerate(old.operands))
        new = old._replace(operands=tuple(operands))
    elif made.primitive in updates.BRANCHES_AND_CALLS and any(map(_scatters, made.bodies())):
        if readers[start] != 1:
            return False
        old, new = made, _adding_inside(made, made.results.index(start), viewed)
    else:
        return False
    place = next(k for k, equation in enumerate(equations) if equation is old)
    early, read = needed_equations(equations[place + 1 :], [total], effects=False)
    if not read.isdisjoint(old.results) or any(equation.has_effects for equation in early):
        return False
    moved = set(map(id, early))
    late = [equation for equation in equations[place + 1 :] if id(equation) not in moved]
    view = Equation(movement.reshape, (total,), (viewed,), {"shape": start.type.shape}, old.source)
    equations[place:] = [*early, view, new, *late]
    readers[viewed] = 1
    return True


def _passing_in(program: Program) -> Program:
    """`program` with its large sums passed into the branches and loops that add to them."""
    if not any(_scatters(body) for equation in program.equations for body in equation.bodies()):
        return program
    readers, changed = reader_counts(program), False
    equations: list[Equation] = []
    for equation in program.equations:
        if _is_sum(equation) and updates.is_large(equation.results[0]):
            for total, term in equation.operands, equation.operands[::-1]:
                if _pass_in(equations, total, term, readers):
                    view = equation.rebound([term], equation.results, shape=term.type.shape)
                    changed, equation = True, view._replace(primitive=movement.reshape)
                    break
        equations.append(equation)
    return Program(program.inputs, tuple(equations), program.outputs) if changed else program


def scattering_into_sums(program: Program) -> Program:
    """`program` with each `total + scatter_add(zeros, ...)` made `scatter_add(total, ...)`."""

    def build() -> Program | None:
        plain = _scattering(program)
        passed = _passing_in(plain)
        result = plain if passed is plain else _scattering(passed)
        result.derive("scattering", lambda: None)
        return result

    return _scatters(program) and program.derive("scattering", build) or program


def add_to(total: Array, term: Array) -> Array:
    """For a running sum, which may be wider than its terms."""
    return add(total, term if term.dtype == total.dtype else converted(term, total.dtype))


def _additions(program: Program, position: int) -> int:
    """How many scatters at most add in turn to the output at `position`."""
    producers, count = program.producers(), 0
    pending, seen = [program.outputs[position]], set()
    while pending:
        atom = pending.pop()
        if atom in seen or (equation := producers.get(atom)) is None:
            continue
        seen.add(atom)
        place = equation.results.index(atom)
        if _is_sum(equation):
            pending += equation.operands
        elif (number := updates.updated_operand(equation, place)) is not None:
            pending.append(equation.operands[number])
            bodies = [body for body in equation.bodies() if body is not equation.params.get("test")]
            inside = max((_additions(body, place) for body in bodies), default=0)
            if equation.primitive in updates.LOOPS:
                length = equation.params.get("length")
                inside *= length if isinstance(length, int) else 2**31
            count += inside + (equation.primitive is scatter)
    return count


def _widened(program: Program, position: int, dtype: DType) -> Program:
    """`program` with a wider type for an output, and for the input that it only adds to."""
    output = program.outputs[position]
    chain = dict(updates.updates_behind(output, program.producers()))
    wide = {x: Var(ArrayType(x.type.shape, dtype)) for x in (output, *chain.values())}
    renamed = lambda atoms: tuple(wide.get(x, x) for x in atoms)
    equations = []
    for equation in program.equations:
        operands, params = list(renamed(equation.operands)), dict(equation.params)
        for place in (k for k, var in enumerate(equation.results) if var in chain):
            if equation.primitive is scatter:
                terms, operands[1] = operands[1], Var(ArrayType(operands[1].type.shape, dtype))
                to = {"dtype": dtype, "weak": False}
                equations.append(Equation(convert, (terms,), (operands[1],), to, equation.source))  # type: ignore[arg-type]
            test = params.pop("test", None)
            params = map_bodies(functools.partial(_widened, position=place, dtype=dtype), params)
            if test is not None:  # it does not read the sum
                inputs, number = list(test.inputs), params["fixed"] + place
                inputs[number] = Var(ArrayType(inputs[number].type.shape, dtype))
                params["test"] = Program(tuple(inputs), test.equations, test.outputs)
        equations.append(equation.rebound(operands, renamed(equation.results), **params))
    return Program(renamed(program.inputs), tuple(equations), renamed(program.outputs))


def summing_step(
    step: Callable[..., Sequence[Array]],
    types: Sequence[ArrayType],
    totals: range,
    count: Callable[[ArrayType], int],
) -> Program:
    """Trace a loop's step, whose first results are the running sums that it takes at `totals`.

    Each is widened to suit its `count` of terms, so `step` must add with `add_to`.
    """
    traced = lambda types: scattering_into_sums(trace_closed(step, types))
    narrow, wide = functools.cache(lambda: traced(types)), list(types)

    def suited(number: int, additions: int) -> ArrayType:
        type = types[number]
        dtype = scatter_accumulator(type.dtype, "add", count(type) * max(additions, 1))
        return type if dtype == type.dtype else ArrayType(type.shape, dtype)

    for position, number in enumerate(totals):
        wide[number] = suited(number, 1)
        if wide[number] == types[number]:  # inner loops may add to it many times in a step
            wide[number] = suited(number, _additions(narrow(), position))
    if wide == list(types):
        return narrow()
    # A sum is passed into a branch or a loop only in its terms' type, and else every step pays for
    # all of it. So such a sum is passed in first, and widened afterwards.
    program, late = traced(wide), []
    for number, output, base in zip(totals, program.outputs, updates.updated_inputs(program)):
        if base is None and updates.is_large(output) and number in updates.updated_inputs(narrow()):
            wide[number] = types[number]
            late.append(number)
    program = traced(wide) if late else program
    for number in late:
        position = totals.index(number)
        if updates.updated_inputs(program)[position] == number:
            type = suited(number, _additions(program, position))
            program = _widened(program, position, type.dtype)
    return program

"""Adding a gather's cotangent straight into a running sum.

The transpose of `x[i]` is a scatter into zeros, which is then added to the rest of x's cotangent.
In a loop that costs the whole of `x` at each step, so reading n elements would take n**2 time.
"""

from collections.abc import Sequence

from functrace.core.program import Atom, Equation, Literal, Program, Var, without_dead_code
from functrace.primitives.indexed import scatter
from functrace.primitives.movement import broadcast
from functrace.primitives.pointwise import accumulate, add


def _is_zeros(equation: Equation) -> bool:
    source = equation.operands[0] if equation.primitive is broadcast else None
    return isinstance(source, Literal) and source.value == 0


def scattering_into_sums(program: Program) -> Program:
    """`program` with each `total + scatter_add(zeros, ...)` made `scatter_add(total, ...)`."""
    # For a value that is zero but for some scatters: those scatters.
    sparse: dict[Atom, tuple[Equation, ...]] = {}
    equations: list[Equation] = []

    def onto(total: Atom, scatters: Sequence[Equation], result: Var) -> None:
        for count, term in enumerate(scatters, 1):
            updated = result if count == len(scatters) else Var(result.type)
            equations.append(
                term._replace(operands=(total, *term.operands[1:]), results=(updated,))
            )
            total = updated

    for equation in program.equations:
        operands, results = equation.operands, equation.results
        if equation.primitive in (add, accumulate) and all(x.type.matches(results[0].type) for x in operands):
            total, term = operands if sparse.get(operands[1]) else operands[::-1]
            if sparse.get(term) and total is not term:
                onto(total, sparse[term], results[0])
                if total in sparse:
                    sparse[results[0]] = sparse[total] + sparse[term]
                continue
        if _is_zeros(equation):
            sparse[results[0]] = ()
        elif (
            equation.primitive is scatter
            and equation.params["combine"] == "add"
            and operands[0] in sparse
        ):
            sparse[results[0]] = (*sparse[operands[0]], equation)
        equations.append(equation)
    return without_dead_code(Program(program.inputs, tuple(equations), program.outputs))

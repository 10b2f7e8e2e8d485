"""What the results of equations depend on."""

from collections.abc import Iterable, Sequence

from functrace.core import dtypes
from functrace.core.axes import NamedAxis
from functrace.core.program import Atom, Equation, Var


def varies(equation: Equation) -> bool:
    """Whether its results depend on more than its operands: on the world, or on a named axis."""
    is_collective = any(isinstance(value, NamedAxis) for value in equation.params.values())
    inner = (inner for body in equation.bodies() for inner in body.equations)
    return equation.primitive.has_effects or is_collective or any(map(varies, inner))


def passes_tangents(equation: Equation) -> bool:
    """Whether a result may have a tangent, if an operand has one."""
    return equation.primitive.name != "stop_gradient" and any(
        result.type.dtype in dtypes.INEXACT for result in equation.results
    )


def detached(equations: Sequence[Equation], inputs: Iterable[Var]) -> set[Atom]:
    """The variables that are computed from `inputs`, and that their tangents do not reach."""
    reached: set[Atom] = set(inputs)
    perturbed = {x for x in reached if x.type.dtype in dtypes.INEXACT}
    for equation in equations:
        if not reached.isdisjoint(equation.operands):
            reached.update(equation.results)
            if not perturbed.isdisjoint(equation.operands) and passes_tangents(equation):
                perturbed.update(x for x in equation.results if x.type.dtype in dtypes.INEXACT)
    return reached - perturbed

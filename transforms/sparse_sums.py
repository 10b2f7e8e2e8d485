"""Adding a gather's cotangent straight into a running sum.

The transpose of `x[i]` is a scatter into zeros, which is then added to the rest of x's cotangent.
In a loop that costs the whole of `x` at each step, so reading n elements would take n**2 time.
"""

from collections.abc import Sequence
from typing import NamedTuple

from functrace.core.array import Array
from functrace.core.program import Atom, Equation, Literal, Program, without_dead_code
from functrace.core.tracing import bind_equation, interpret, trace_closed
from functrace.core.types import Shape
from functrace.primitives import movement
from functrace.primitives.control import cond
from functrace.primitives.indexed import scatter
from functrace.primitives.movement import broadcast_to, positions, reshaped
from functrace.primitives.pointwise import accumulate, add


class _Term(NamedTuple):
    """A scatter-add into an array that is seen with this shape."""

    shape: Shape
    updates: Array
    indices: Sequence[Array]
    unique: bool

    def onto(self, total: Array) -> Array:
        base = reshaped(total, self.shape)
        summed = scatter(base, self.updates, *self.indices, combine="add", unique=self.unique)
        return reshaped(summed, total.shape)

    def transposed(self, axes: Sequence[int]) -> "_Term":
        """With an index for every axis, the order of the axes is only that of the indices."""
        shape, rank = self.updates.shape, self.indices[0].ndim
        spread = lambda x: broadcast_to(reshaped(x, x.shape + (1,) * (len(shape) - rank)), shape)
        whole = [positions(shape, axis, self.indices[0].dtype) for axis in range(rank, len(shape))]
        every = [*map(spread, self.indices), *whole]
        unique = self.unique or self.indices[0].size == 1
        return _Term(
            tuple(self.shape[a] for a in axes), self.updates, [every[a] for a in axes], unique
        )


# For each value that is zero but for some scatters: those scatters.
_Sparse = dict[Atom, tuple[_Term, ...]]


def _terms_of(equation: Equation, operands: list[Array], sparse: _Sparse) -> Sequence[_Term] | None:
    """The scatters that make up the result of an equation other than a sum, if it is sparse."""
    primitive, params = equation.primitive, equation.params
    first = equation.operands[0] if equation.operands else None
    if primitive is movement.broadcast and isinstance(first, Literal) and first.value == 0:
        return ()
    if first not in sparse:
        return None
    terms, (x, *others) = sparse[first], operands
    if primitive is scatter and params["combine"] == "add":
        return *terms, _Term(x.shape, others[0], others[1:], params["unique"])
    if primitive is movement.reshape:
        return terms
    if primitive is movement.transpose and all(
        term.shape == x.shape and 2 * term.updates.size <= x.size and term.indices[0].itemsize >= 4
        for term in terms
    ):
        return [term.transposed(params["axes"]) for term in terms]
    return None


def scattering_into_sums(program: Program) -> Program:
    """`program` with each `total + scatter_add(zeros, ...)` made `scatter_add(total, ...)`."""
    sparse: _Sparse = {}

    def step(equation: Equation, operands: list[Array]) -> Sequence[Array]:
        atoms = equation.operands
        if equation.primitive is cond:
            return cond(*operands, **equation.map_bodies(scattering_into_sums))
        if equation.primitive in (add, accumulate) and atoms[0].type.matches(atoms[1].type):
            dense = 0 if sparse.get(atoms[1]) else 1
            if terms := sparse.get(atoms[1 - dense]) if atoms[0] is not atoms[1] else None:
                total = operands[dense]
                for term in terms:
                    total = term.onto(total)
                if atoms[dense] in sparse:
                    sparse[equation.results[0]] = sparse[atoms[dense]] + terms
                return [total]
        if (found := _terms_of(equation, operands, sparse)) is not None:
            sparse[equation.results[0]] = tuple(found)
        return bind_equation(equation, operands)

    if not program.uses(scatter):
        return program
    rewritten = trace_closed(lambda *inputs: interpret(program, inputs, step), program.input_types)
    return without_dead_code(rewritten)

"""Adding a gather's cotangent straight into a running sum.

The transpose of `x[i]` is a scatter into zeros, which is then added to the rest of x's cotangent.
In a loop that costs the whole of `x` at each step, so reading n elements would take n**2 time.
Where the scatter is in a branch or an inner loop, the sum is handed in to it.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from functrace.core.array import Array
from functrace.core.program import (
    Atom,
    Equation,
    Literal,
    Program,
    Var,
    needed_equations,
    reader_counts,
    without_dead_code,
)
from functrace.core.tracing import bind_equation, interpret, trace_closed
from functrace.core.types import Shape
from functrace.primitives import movement
from functrace.primitives.indexed import scatter
from functrace.primitives.movement import broadcast_to, positions, reshaped
from functrace.primitives.pointwise import accumulate, add
from functrace.transforms.control_flow.updates import (
    BRANCHES_AND_CALLS,
    is_large,
    producers_of,
    updated_operand,
    updates_behind,
)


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


def _is_mostly_padding(equation: Equation, busiest: int) -> bool:
    """The cotangent of a small slice. If other work is as large, it is best fused with that."""
    size = equation.results[0].type.size
    return max(busiest, 1024) < size < 2**31 and 0 < 64 * equation.operands[0].type.size <= size


def _padded_term(x: Array, equation: Equation) -> _Term:
    widths = enumerate(equation.params["padding"])
    places = [positions(x.shape, axis) * (gap + 1) + start for axis, (start, _, gap) in widths]
    return _Term(equation.results[0].type.shape, x, places, True)


def _terms_of(equation: Equation, operands: list[Array], sparse: _Sparse) -> Sequence[_Term] | None:
    """The scatters that make up the result of an equation other than a sum, if it is sparse."""
    primitive, params = equation.primitive, equation.params
    first = equation.operands[0] if equation.operands else None
    if _is_zeros(equation):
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


def _is_sum(equation: Equation) -> bool:
    is_addition = equation.primitive in (add, accumulate)
    return is_addition and equation.operands[0].type.matches(equation.operands[1].type)


def _is_zeros(equation: Equation) -> bool:
    first = equation.operands[0] if equation.primitive is movement.broadcast else None
    return isinstance(first, Literal) and first.value == 0


def _scatters(program: Program) -> bool:
    return program.uses(scatter) or program.uses(movement.pad)


def _scattering(program: Program) -> Program:
    sparse: _Sparse = {}
    work = (e for e in program.equations if e.primitive.pointwise and not _is_sum(e))
    busiest = max((equation.results[0].type.size for equation in work), default=0)

    def step(equation: Equation, operands: list[Array]) -> Sequence[Array]:
        atoms = equation.operands
        if equation.primitive in BRANCHES_AND_CALLS:
            return equation.primitive(*operands, **equation.map_bodies(scattering_into_sums))
        if _is_sum(equation):
            for zero, other in (0, 1), (1, 0):
                if sparse.get(atoms[zero]) == ():
                    if atoms[other] in sparse:
                        sparse[equation.results[0]] = sparse[atoms[other]]
                    return [operands[other]]
            dense = 0 if sparse.get(atoms[1]) else 1
            if terms := sparse.get(atoms[1 - dense]) if atoms[0] is not atoms[1] else None:
                total = operands[dense]
                for term in terms:
                    total = term.onto(total)
                if atoms[dense] in sparse:
                    sparse[equation.results[0]] = sparse[atoms[dense]] + terms
                return [total]
        if equation.primitive is movement.pad and _is_mostly_padding(equation, busiest):
            sparse[equation.results[0]] = (_padded_term(operands[0], equation),)
        elif (found := _terms_of(equation, operands, sparse)) is not None:
            sparse[equation.results[0]] = tuple(found)
        return bind_equation(equation, operands)

    rewritten = trace_closed(lambda *inputs: interpret(program, inputs, step), program.input_types)
    return without_dead_code(rewritten)


def _only_adds(equation: Equation, position: int) -> bool:
    """Whether a result that is an update only adds to its operand, and nothing here reads that."""
    if equation.primitive is scatter:
        return equation.params["combine"] == "add"
    test, number = equation.params.get("test"), updated_operand(equation, position)
    for body in equation.bodies():
        readers, producers = reader_counts(body), producers_of(body.equations)
        if body is test:
            if readers[body.inputs[number]]:  # type: ignore[index]
                return False
            continue
        output = body.outputs[position]
        if readers[output] > 1 or not all(
            readers[before] == 1 and _only_adds(producers[var], producers[var].results.index(var))
            for var, before in updates_behind(output, producers)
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


def _hand_in(equations: list[Equation], total: Atom, term: Atom, readers: Counter[Atom]) -> bool:
    """If `term` is built up from nothing, edit the equations so that it starts from `total`."""
    producers, start, first = producers_of(equations), term, None
    for var, before in updates_behind(term, producers):
        first = producers[var], producers[var].results.index(var)
        if readers[var] != 1 or not _only_adds(*first):
            return False
        start = before
    made = producers.get(start)
    if made is None:
        return False
    viewed = Var(start.type)
    if first and _is_zeros(made):
        old, number = first[0], updated_operand(*first)
        operands = (viewed if k == number else x for k, x in enumerate(old.operands))
        new = old._replace(operands=tuple(operands))
    elif made.primitive in BRANCHES_AND_CALLS and any(map(_scatters, made.bodies())):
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


def _handing_in(program: Program) -> Program:
    """`program` with its large sums handed in to the branches and loops that add to them."""
    if not any(_scatters(body) for equation in program.equations for body in equation.bodies()):
        return program
    readers, changed = reader_counts(program), False
    equations: list[Equation] = []
    for equation in program.equations:
        if _is_sum(equation) and is_large(equation.results[0]):
            for total, term in equation.operands, equation.operands[::-1]:
                if _hand_in(equations, total, term, readers):
                    changed, params = True, {"shape": term.type.shape}
                    equation = equation._replace(
                        primitive=movement.reshape, operands=(term,), params=params
                    )
                    break
        equations.append(equation)
    return Program(program.inputs, tuple(equations), program.outputs) if changed else program


def scattering_into_sums(program: Program) -> Program:
    """`program` with each `total + scatter_add(zeros, ...)` made `scatter_add(total, ...)`."""

    def build() -> Program | None:
        plain = _scattering(program)
        handed = _handing_in(plain)
        result = plain if handed is plain else _scattering(handed)
        result.derive("scattering", lambda: None)
        return result

    return _scatters(program) and program.derive("scattering", build) or program

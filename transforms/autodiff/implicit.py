"""Implicit differentiation: derivatives of a solution from its equation, not from the solver.

Both primitives mean `body(*fixed, *start)`, whose first results are the solution and whose others
are auxiliary. All of an equation's programs take the same `fixed` operands first: the values that
any of the user's functions closed over.
"""

from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import trees
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.errors import located
from functrace.core.primitive import (
    BATCH_RULES,
    JVP_RULES,
    TRANSPOSE_RULES,
    Linear,
    Primitive,
    state,
)
from functrace.core.program import Program, Var
from functrace.core.tracing import Input, Tracer, interpret
from functrace.core.trees import Tree
from functrace.core.types import ArrayType
from functrace.primitives.calls import calling
from functrace.primitives.movement import or_zeros
from functrace.primitives.pointwise import converted, require_known
from functrace.transforms.autodiff.api import linearize
from functrace.transforms.autodiff.jvp import Tangents, evaluate_jvp
from functrace.transforms.autodiff.transpose import transpose_program
from functrace.transforms.batching.interpreter import Axis, batch_program
from functrace.transforms.flags import Flags, presence
from functrace.transforms.staging import Staged, stage

# Solves `equation(x) = start`, which is linear. `reverse` solves its transpose, or is None.
linear_solve = calling("linear_solve")
# Solves `equation(x) = 0` from a guess. `tangent(x, y)` inverts the equation's derivative at x.
root = calling("root")

Function = Callable[..., Any]


class _Unknown:
    """The structure and types of the solution."""

    def __init__(self, name: str, example: Any, has_aux: bool) -> None:
        leaves, self.tree = trees.flatten(example)
        arrays = [as_array(leaf, f"An argument of {name}") for leaf in leaves]
        self.start = [converted(x, x.dtype) for x in arrays]
        self.name, self.has_aux = name, has_aux

    def conform(self, role: str, result: Any, *, solver: bool) -> Any:
        """Raise unless a function's result is like the solution."""
        with_aux = solver and self.has_aux
        if with_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TypeError(located(f"With has_aux, `{role}` must return (solution, aux)."))
        leaves, tree = trees.flatten(result[0] if with_aux else result)
        found, expected = [as_array(x).type for x in leaves], [x.type for x in self.start]
        if tree != self.tree or not all(map(ArrayType.matches, found, expected)):
            problem = f"In {self.name}, `{role}` must return {self.tree} of {expected}"
            raise TypeError(located(f"{problem}, not {tree} of {found}."))
        return result

    def stage(self, role: str, function: Function, *, solver: bool, arity: int = 1) -> Staged:
        count = len(self.start)

        def flat(*leaves: Array) -> Any:
            groups = (leaves[i * count : (i + 1) * count] for i in range(arity))
            return self.conform(role, function(*map(self.tree.unflatten, groups)), solver=solver)

        return stage(flat, [Input(x.type) for x in self.start] * arity, f"`{role}` of {self.name}")

    def bind(self, primitive: Primitive, staged: dict[str, Staged], **params: Any) -> Any:
        """Apply `primitive`, once every program takes everything that any of them captured."""
        key = lambda x: x.variable if isinstance(x, Tracer) else id(x)
        fixed = {key(x): x for part in staged.values() for x in part.captures}
        for name, (program, captures, _) in staged.items():
            own = dict(zip(map(key, captures), program.inputs))
            inputs = [own.get(k) or Var(x.type) for k, x in fixed.items()]
            inputs += program.inputs[len(captures) :]
            params[name] = Program(tuple(inputs), program.equations, program.outputs)
        tree: Tree = staged["body"].tree
        return tree.unflatten(primitive(*fixed.values(), *self.start, fixed=len(fixed), **params))


def custom_linear_solve(
    matvec: Function,
    b: Any,
    solve: Function,
    transpose_solve: Function | None = None,
    symmetric: bool = False,
    has_aux: bool = False,
) -> Any:
    """The x with `matvec(x) == b`, as found by `solve(matvec, b)`, with implicit derivatives.

    Reverse mode calls `transpose_solve(vecmat, b)`, which defaults to `solve` if the map is
    `symmetric`. With `has_aux`, both return (x, aux), and aux has no derivative.
    """
    unknown = _Unknown("custom_linear_solve", b, has_aux)
    if state.trace is None:
        b = unknown.tree.unflatten(unknown.start)
        return unknown.conform("solve", solve(matvec, b), solver=True)
    staged = {
        "equation": unknown.stage("matvec", matvec, solver=False),
        "body": unknown.stage("solve", lambda b: solve(matvec, b), solver=True),
    }

    def vecmat(y: Any) -> Any:
        program, captures, _ = staged["equation"]
        transposed = _transposed(program, len(captures))
        return unknown.tree.unflatten(interpret(transposed, [*captures, *trees.leaves(y)]))

    if transpose_solve is not None:
        reverse = lambda b: transpose_solve(matvec if symmetric else vecmat, b)
        staged["reverse"] = unknown.stage("transpose_solve", reverse, solver=True)
    elif symmetric:
        staged["reverse"] = staged["body"]
    return unknown.bind(linear_solve, staged, reverse=None, symmetric=symmetric)


def custom_root(
    f: Function, initial_guess: Any, solve: Function, tangent_solve: Function, has_aux: bool = False
) -> Any:
    """The x with `f(x) == 0`, as found by `solve(f, initial_guess)`, with implicit derivatives.

    `tangent_solve(g, y)` must return the x with `g(x) == y`, for the linearization g of f.
    With `has_aux`, `solve` returns (x, aux), and aux has no derivative.
    """
    unknown = _Unknown("custom_root", initial_guess, has_aux)
    if state.trace is None:
        guess = unknown.tree.unflatten(unknown.start)
        return unknown.conform("solve", solve(f, guess), solver=True)
    invert = lambda x, y: tangent_solve(linearize(f, x)[1], y)
    staged = {
        "equation": unknown.stage("f", f, solver=False),
        "body": unknown.stage("solve", lambda guess: solve(f, guess), solver=True),
        "tangent": unknown.stage("tangent_solve", invert, solver=False, arity=2),
    }
    return unknown.bind(root, staged)


def _transposed(equation: Program, fixed: int) -> Program:
    every = (True,) * len(equation.outputs)
    linear = (False,) * fixed + every
    return transpose_program(equation, linear, every, linear)[0]


def _imbalance(
    equation: Program, fixed: Sequence[Array], tangents: Tangents, solution: Sequence[Array]
) -> Tangents:
    """How the equation's value changes with its parameters, `fixed`, at a constant solution."""
    held = [None] * len(solution)
    if not any(presence(tangents)):
        return held
    return evaluate_jvp(equation, [*fixed, *solution], [*tangents, *held])[1]


def _difference(x: Array | None, y: Array | None, type: ArrayType) -> Array:
    if y is None:
        return or_zeros(x, type)
    return -y if x is None else x - y


def _linear_solve_jvp(
    primals: Sequence[Array], tangents: Tangents, **params: Any
) -> tuple[list[Array], Tangents]:
    results, split = linear_solve(*primals, **params), params["fixed"]
    fixed, count = primals[:split], len(primals) - split
    change = _imbalance(params["equation"], fixed, tangents[:split], results[:count])
    if not any(presence([*tangents[split:], *change])):
        return results, [None] * len(results)
    sides = map(_difference, tangents[split:], change, [x.type for x in results])
    return results, linear_solve(*fixed, *sides, **params)[:count] + [None] * len(results[count:])


def _linear_solve_transpose(
    cotangents: Tangents,
    *operands: Any,
    fixed: int,
    body: Program,
    equation: Program,
    reverse: Program | None,
    symmetric: bool,
) -> Tangents:
    if reverse is None:
        problem = "Reverse mode through custom_linear_solve needs the transposed solver."
        raise TypeError(located(problem, "Pass transpose_solve, or symmetric=True."))
    require_known("custom_linear_solve", *operands[:fixed])
    results = linear_solve(
        *operands[:fixed],
        *map(or_zeros, cotangents, equation.output_types),
        fixed=fixed,
        body=reverse,
        equation=equation if symmetric else _transposed(equation, fixed),
        reverse=body,
        symmetric=symmetric,
    )
    pairs = zip(results, operands[fixed:])
    return [None] * fixed + [t if isinstance(x, Linear) else None for t, x in pairs]


def _root_jvp(
    primals: Sequence[Array], tangents: Tangents, **params: Any
) -> tuple[list[Array], Tangents]:
    results, split = root(*primals, **params), params["fixed"]
    fixed, solution = primals[:split], results[: len(primals) - split]
    change = _imbalance(params["equation"], fixed, tangents[:split], solution)
    if not any(presence(change)):
        return results, [None] * len(results)
    sides = [_difference(None, y, x.type) for x, y in zip(solution, change)]
    moved = interpret(params["tangent"], [*fixed, *solution, *sides])
    return results, moved + [None] * (len(results) - len(solution))


def _batch_rule(primitive: Primitive) -> Callable[..., tuple[list[Array], Flags]]:
    def rule(axis: Axis, batched: Flags, *operands: Array, **params: Any) -> Any:
        fixed = params["fixed"]

        def mapped(program: Program) -> Program:
            inputs = batched[:fixed] + (True,) * (len(program.inputs) - fixed)
            return batch_program(program, axis, inputs, (True,) * len(program.outputs))[0]

        start = axis.broadcast(operands[fixed:], batched[fixed:])
        params = {k: mapped(v) if isinstance(v, Program) else v for k, v in params.items()}
        results = primitive(*operands[:fixed], *start, **params)
        return results, (True,) * len(results)

    return rule


JVP_RULES[linear_solve], JVP_RULES[root] = _linear_solve_jvp, _root_jvp
TRANSPOSE_RULES[linear_solve] = _linear_solve_transpose
BATCH_RULES[linear_solve], BATCH_RULES[root] = _batch_rule(linear_solve), _batch_rule(root)

"""What the rules of loops, branches and checkpoints share: ways to rebuild a body."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from functrace.core.array import Array
from functrace.core.program import Atom, Equation, Program, Var, needed_equations, without_dead_code
from functrace.core.tracing import bind_equation, interpret, trace_closed
from functrace.primitives.callback import effect
from functrace.primitives.calls import compiled_call
from functrace.transforms.autodiff.partial_eval import Halves
from functrace.transforms.control_flow.call import partial_eval_call
from functrace.transforms.flags import Flags, either

Rewrite = TypeVar("Rewrite")


def carry_fixed_point(
    carries: Sequence[bool], rewrite: Callable[[Flags], tuple[Rewrite, Sequence[bool]]]
) -> tuple[Rewrite, Flags]:
    """Grow a set of flagged carries until a step of the loop flags no other.

    `rewrite(flags)` returns the rewritten body and the flags of its outputs, carries first. The
    result is the last such body, and the flags of its outputs.
    """
    flags = tuple(carries)
    while True:
        body, outputs = rewrite(flags)
        grown = either(flags, outputs[: len(flags)])
        if grown == flags:
            return body, (*flags, *outputs[len(flags) :])
        flags = grown


def rewired(
    program: Program, inputs: Iterable[Var] | None = None, outputs: Iterable[Atom] | None = None
) -> Program:
    """The same equations between other inputs or outputs, less those no longer needed."""
    inputs = program.inputs if inputs is None else inputs
    outputs = program.outputs if outputs is None else outputs
    return without_dead_code(Program(tuple(inputs), program.equations, tuple(outputs)))


def dependencies(program: Program, outputs: Sequence[Atom]) -> set[Atom]:
    """Every atom of `program` that `outputs` depend on."""
    return needed_equations(program.equations, outputs, effects=False)[1]


def repeats_an_effect(equation: Equation) -> bool:
    """Whether recomputing its results would run an `io_callback` a second time.

    Messages between processes do not count: all send them again, and get the same answers.
    """
    bodies = equation.without_effects().bodies()
    return equation.primitive is effect or any(body.uses(effect) for body in bodies)


def sharing_inputs(programs: Sequence[Program], own: Sequence[int]) -> list[Program]:
    """Make programs take the same operands. Program k has `own[k]` leading inputs to itself; each
    result takes all of those, in order, and then the inputs that they had in common."""
    groups = [program.inputs[:count] for program, count in zip(programs, own)]

    def inputs(number: int) -> list[Var]:
        leading = [
            var if k == number else Var(var.type) for k, group in enumerate(groups) for var in group
        ]
        return [*leading, *programs[number].inputs[own[number] :]]

    return [rewired(program, inputs(number)) for number, program in enumerate(programs)]


def inline_jit_calls(program: Program) -> Program:
    """`program` with its calls of jitted functions inlined, so that each value's origin shows."""
    if not any(equation.primitive is compiled_call for equation in program.equations):
        return program

    def step(equation: Equation, operands: list[Array]) -> Sequence[Array]:
        if equation.primitive is compiled_call:
            return interpret(equation.params["body"], operands, step)
        return bind_equation(equation, operands)

    opened = lambda *arguments: interpret(program, arguments, step)
    return program.derive("inlined", lambda: trace_closed(opened, program.input_types))


def partial_eval_as_call(parameter: str) -> Callable[[Equation, Flags], Halves]:
    """A partial evaluation rule that leaves plain calls of the program in `parameter`."""

    def rule(equation: Equation, unknown: Flags) -> Halves:
        params = {"body": equation.params[parameter], "name": equation.primitive.name}
        return partial_eval_call(equation._replace(primitive=compiled_call, params=params), unknown)

    return rule


def splice(equations: Iterable[Equation], names: dict[Atom, Atom]) -> list[Equation]:
    """Copies of a body's equations for another program, in which `names` gives their operands.

    The copies define new variables, which are added to `names`.
    """
    copies = []
    for equation in equations:
        operands = [names[x] if isinstance(x, Var) else x for x in equation.operands]
        copies.append(equation.rebound(operands, [Var(var.type) for var in equation.results]))
        names.update(zip(equation.results, copies[-1].results))
    return copies

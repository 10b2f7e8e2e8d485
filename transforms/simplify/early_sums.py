"""Summing a loop's accumulator over the batch inside the loop, and not after it.

Under vmap, a backward rule with a loop gives each batch element its own gradient of the shared
weights, and those are added up at the end. If the loop only adds to that carry, it can hold the
total, and a batch of outer products becomes one matmul.

A value is "summable" if nothing needs more of it than its sum over the first axis. The rewritten
program keeps that axis, with a length of 1.
"""

from collections.abc import Sequence

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.program import Atom, Equation, Program, reader_counts
from functrace.core.tracing import bind_equation, interpret, trace_closed
from functrace.core.types import ArrayType
from functrace.primitives.control import cond, scan, while_
from functrace.primitives.matmul import matmul
from functrace.primitives.movement import reshape, reshaped, transpose
from functrace.primitives.pointwise import accumulate, add
from functrace.primitives.reductions import reduce, sum_over
from functrace.transforms.flags import Flags

# Elements for each batch element. A loop with smaller carries may be one kernel, which a sum across
# its instances would prevent.
_MIN_SIZE = 128


def _is_batch_sum(equation: Equation) -> bool:
    if equation.primitive is not reduce or equation.params["op"] != "add":
        return False
    type = equation.operands[0].type
    is_large = 0 in equation.params["axes"] and type.size >= _MIN_SIZE * type.shape[0] > _MIN_SIZE
    return is_large and type.dtype in (dtypes.float32, dtypes.float64)


def _uses(program: Program, outputs: Flags) -> tuple[set[Atom], set[Atom]]:
    """The atoms that are needed whole, and those whose sum is needed. Of the flagged `outputs`,
    only the sum is."""

    def find() -> tuple[set[Atom], set[Atom]]:
        whole: set[Atom] = set()
        summed: set[Atom] = set()

        def note(atoms: Sequence[Atom], flags: Sequence[bool]) -> None:
            for atom, flag in zip(atoms, flags, strict=True):
                (summed if flag else whole).add(atom)

        note(program.outputs, outputs)
        for e in reversed(program.equations):
            results = tuple(x in summed and x not in whole for x in e.results)
            note(e.operands, _summable_operands(e, results, in_body=any(outputs)))
        return whole, summed

    return program.derive(("summed uses", outputs), find)


def _summable_operands(equation: Equation, results: Flags, *, in_body: bool) -> Flags:
    primitive, operands = equation.primitive, equation.operands
    none = (False,) * len(operands)
    if primitive is reduce:
        return (not in_body and _is_batch_sum(equation),)
    if not any(results):
        return none
    if primitive is cond:
        branches = equation.params["branches"]
        uses = [(branch.inputs, *_uses(branch, results)) for branch in branches]
        return False, *(
            any(inputs[k] in summed for inputs, _, summed in uses)
            and not any(inputs[k] in whole for inputs, whole, _ in uses)
            for k in range(len(operands) - 1)
        )
    if primitive in (scan, while_):
        return _loop_flags(equation, results)[0]
    shape = equation.results[0].type.shape
    # Outside a loop, sum(a + b) stays as it is, since the terms may be meant to cancel first.
    if primitive is accumulate or primitive is add and in_body:
        return (all(x.type.shape == shape for x in operands),) * 2
    if primitive is reshape:
        return (operands[0].type.shape[:1] == shape[:1],)
    return (equation.params["axes"][0] == 0,) if primitive is transpose else none


def _loop_flags(loop: Equation, results: Flags) -> tuple[Flags, Flags]:
    """Which inputs and outputs of the body are carries that can hold just their sums."""
    body, fixed, test = loop.params["body"], loop.params["fixed"], loop.params.get("test")
    count = loop.params.get("carries", len(results))
    is_possible = body.uses(matmul) and not (test and test.output_types[0].ndim)
    read = reader_counts(test) if test else ()
    tested = {k for k, var in enumerate(test.inputs[fixed:] if test else ()) if var in read}
    flags = tuple(
        is_possible and f and k < count and k not in tested for k, f in enumerate(results)
    )
    while any(flags):
        whole, summed = _uses(body, flags)
        inputs = body.inputs[fixed : fixed + count]
        kept = tuple(flag and inputs[k] in summed - whole for k, flag in enumerate(flags))
        if kept == flags:
            break
        flags = kept
    slices = len(body.inputs) - fixed - count
    return (False,) * fixed + flags[:count] + (False,) * slices, flags


def _summed(x: Array) -> Array:
    return x if x.shape[0] == 1 else reshaped(sum_over(x, [0]), (1, *x.shape[1:]))


def _summed_if(values: Sequence[Array], flags: Flags) -> list[Array]:
    return [_summed(x) if flag else x for x, flag in zip(values, flags, strict=True)]


def _rewritten(program: Program, inputs: Flags, outputs: Flags) -> Program:
    """The program from and to the sums of the flagged values."""
    whole, summed = _uses(program, outputs)

    def step(e: Equation, operands: list[Array]) -> Sequence[Array]:
        primitive, params = e.primitive, e.params
        results = tuple(x in summed and x not in whole for x in e.results)
        if any(results) and primitive is cond:
            flags = _summable_operands(e, results, in_body=True)
            branches = tuple(_rewritten(b, flags[1:], results) for b in params["branches"])
            return cond(*_summed_if(operands, flags), branches=branches)
        if any(results) and primitive in (scan, while_):
            flags, results = _loop_flags(e, results)
            own = lambda body: results if body is params["body"] else (False,)
            changed = e.map_bodies(lambda body: _rewritten(body, flags, own(body)))
            return primitive(*_summed_if(operands, flags), **changed)
        if all(x.shape == atom.type.shape for x, atom in zip(operands, e.operands)):
            return bind_equation(e, operands)
        if primitive is reshape:
            return [reshaped(operands[0], (1, *params["shape"][1:]))]
        return bind_equation(e, list(map(_summed, operands)))

    def shortened(type: ArrayType, flag: bool) -> ArrayType:
        return type.with_shape((1, *type.shape[1:])) if flag else type

    run = lambda *arguments: _summed_if(interpret(program, arguments, step), outputs)
    return trace_closed(run, list(map(shortened, program.input_types, inputs)))


def _has_summable_carry(program: Program, outputs: Flags) -> bool:
    whole, summed = _uses(program, outputs)
    for e in program.equations:
        results = tuple(x in summed and x not in whole for x in e.results)
        if any(results) and e.primitive in (scan, while_) and any(_loop_flags(e, results)[1]):
            return True
        branches = e.params["branches"] if any(results) and e.primitive is cond else ()
        if any(_has_summable_carry(branch, results) for branch in branches):
            return True
    return False


def with_early_sums(program: Program) -> Program | None:
    """The rewritten program, or None if no loop's carry can be summed early."""
    inputs, outputs = (False,) * len(program.inputs), (False,) * len(program.outputs)
    has_sums = program.bodies and any(map(_is_batch_sum, program.equations))
    if has_sums and _has_summable_carry(program, outputs):
        return _rewritten(program, inputs, outputs)
    return None

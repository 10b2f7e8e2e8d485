"""The transpose of a scan: a scan in the other direction.

The cotangent of a loop-invariant operand is a sum over the iterations. Most of its terms are added
into a carry. Matmuls with a short contracted axis ("thin" ones, like an RNN's weight gradient) are
sunk out of the loop instead: their operands are stacked, and multiplied by one large matmul.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from functrace.core.array import Array
from functrace.core.primitive import TRANSPOSE_RULES, Linear
from functrace.core.program import Atom, Equation, Program
from functrace.core.tracing import interpret
from functrace.primitives.control import loop_operands, scan
from functrace.primitives.matmul import matmul, summed_matmul
from functrace.primitives.movement import or_zeros, reshape, transpose, zeros
from functrace.primitives.pointwise import accumulate, add, converted
from functrace.transforms.autodiff.jvp import Tangents
from functrace.transforms.autodiff.transpose import transpose_program
from functrace.transforms.batching.interpreter import Axis, evaluate_batched
from functrace.transforms.control_flow.bodies import rewired
from functrace.transforms.control_flow.fixed_point import outputs_with_cotangents
from functrace.transforms.control_flow.scatter_add import add_to, summing_step
from functrace.transforms.flags import flagged, negated, presence, present, spread

# Elements. A smaller sum stays in cache or in registers, where adding to it costs nothing.
_MIN_SUNK_SIZE = 256


class _Matmul(NamedTuple):
    """A term of a sum: the result of a matmul, passed through `views` in order."""

    equation: Equation
    views: tuple[Equation, ...]


def _strip_views(atom: Atom, producers: dict[Atom, Equation]) -> tuple[Atom, tuple[Equation, ...]]:
    """The value before any reshapes and transposes that give `atom`, and those equations."""
    views: list[Equation] = []
    while atom in producers and producers[atom].primitive in (reshape, transpose):
        views.append(producers[atom])
        atom = producers[atom].operands[0]
    return atom, tuple(views[::-1])


def _is_thin(equation: Equation) -> bool:
    """Whether stacking its operands moves much less memory than adding its result to a carry."""
    size = equation.results[0].type.size
    return size >= max(_MIN_SUNK_SIZE, 2 * sum(x.type.size for x in equation.operands))


def _terms(total: Atom, producers: dict[Atom, Equation]) -> Iterator[Atom | _Matmul]:
    """The terms of a sum, with those that are thin matmuls marked."""
    pending, expanded = [total], set()
    while pending:
        atom = pending.pop()
        source, views = _strip_views(atom, producers)
        equation = producers.get(source)
        if equation is None or atom in expanded:
            yield atom
        elif equation.primitive is matmul and _is_thin(equation):
            yield _Matmul(equation, views)
        elif (
            equation.primitive in (add, accumulate)
            and not views
            and all(x.type.matches(atom.type) for x in equation.operands)
        ):
            expanded.add(atom)
            pending.extend(equation.operands[::-1])
        else:
            yield atom


def _viewed(views: Sequence[Equation], x: Array, steps: Axis | None = None) -> Array:
    """Apply views to `x`; with `steps`, to each slice along its first axis."""
    if not views:
        return x
    chain = Program(views[0].operands, tuple(views), views[-1].results)  # type: ignore[arg-type]
    return (evaluate_batched(chain, steps, [x], [True])[0] if steps else interpret(chain, [x]))[0]


def _summing_scan(
    body: Program, operands: tuple[list[Array], ...], sums: int, length: int, reverse: bool
) -> list[Array]:
    """A scan over (invariants, carries, sequences), whose body's first `sums` outputs come before
    its carries. The results begin with the sum of each of those over the iterations."""
    invariants, initial, sequences = operands
    fixed, carries = len(invariants), len(initial)
    producers = body.producers()
    terms = [list(_terms(total, producers)) for total in body.outputs[:sums]]
    added = [[term for term in group if not isinstance(term, _Matmul)] for group in terms]
    matmuls = [[term for term in group if isinstance(term, _Matmul)] for group in terms]
    stacks: dict[Atom, Array] = dict(zip(body.inputs[fixed + carries :], sequences))
    factors = [x for group in matmuls for term in group for x in term.equation.operands]
    sources = dict.fromkeys(_strip_views(x, producers)[0] for x in factors)
    shared = zip(body.inputs, invariants)
    stacks.update({var: Axis(length).repeat(x) for var, x in shared if var in sources})
    to_stack = [source for source in sources if source not in stacks]
    parts = rewired(body, outputs=(*itertools.chain(*added), *body.outputs[sums:], *to_stack))
    in_carry = [bool(group) for group in added]
    total_types = flagged(body.output_types[:sums], in_carry)

    def step(*inputs: Array) -> list[Array]:
        values = iter(interpret(parts, inputs[:fixed] + inputs[fixed + len(total_types) :]))
        running = zip(inputs[fixed:], flagged(added, in_carry))
        plus_next = lambda total, _: add_to(total, next(values))
        totals = [functools.reduce(plus_next, group, x) for x, group in running]
        return totals + list(values)

    types = [*body.input_types[:fixed], *total_types, *body.input_types[fixed:]]
    summed = summing_step(step, types, range(fixed, fixed + len(total_types)), lambda _: length)
    results = scan(
        *invariants,
        *map(zeros, summed.input_types[fixed : fixed + len(total_types)]),
        *initial,
        *sequences,
        body=summed,
        fixed=fixed,
        carries=len(total_types) + carries,
        length=length,
        reverse=reverse,
    )
    narrowed = [converted(x, t.dtype, t.weak_type) for x, t in zip(results, total_types)]
    end = len(results) - len(to_stack)
    stacks.update(zip(to_stack, results[end:]))

    def sunk_matmul(term: _Matmul) -> Array:
        origins = [_strip_views(x, producers) for x in term.equation.operands]
        left, right = (_viewed(views, stacks[source], Axis(length)) for source, views in origins)
        return _viewed(term.views, summed_matmul(left, right, [0], **term.equation.params))

    totals = [
        functools.reduce(add, [*present([carried]), *map(sunk_matmul, group)])
        for carried, group in zip(spread(narrowed, in_carry), matmuls)
    ]
    return totals + results[len(total_types) : end]


def _transpose(
    cotangents: Tangents,
    *operands: Any,
    body: Program,
    fixed: int,
    carries: int,
    length: int,
    reverse: bool,
) -> Tangents:
    # Partial evaluation has left only linear carries, although some start from a known zero.
    is_linear = tuple(isinstance(x, Linear) for x in operands)
    linear = (*is_linear[:fixed], *[True] * carries, *is_linear[fixed + carries :])
    nonzero = outputs_with_cotangents(body, fixed, carries, presence(cotangents))
    force = (*[False] * fixed, *nonzero[:carries], *[False] * (len(operands) - fixed - carries))
    backward, nonzero_in = transpose_program(body, linear, nonzero, force)

    known = loop_operands(flagged(operands, negated(linear)), is_linear[:fixed].count(False), 0)
    final = flagged(zip(cotangents, body.output_types[:carries]), nonzero[:carries])
    initial = [or_zeros(*pair) for pair in final]
    invariants, slices, given = loop_operands(backward.inputs, len(known.fixed), len(known.slices))
    backward = rewired(backward, invariants + given + slices)
    sequences = present(cotangents[carries:]) + known.slices
    results = _summing_scan(
        backward, (known.fixed, initial, sequences), sum(nonzero_in[:fixed]), length, not reverse
    )
    return [x if flag else None for x, flag in zip(spread(results, nonzero_in), is_linear)]


TRANSPOSE_RULES[scan] = _transpose

"""Lowering loops: loop-invariant code motion, then one kernel or a repetition of the body."""

from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.errors import user_source
from functrace.core.primitive import Primitive
from functrace.core.program import Atom, Equation, Literal, Program, Var, needed_equations
from functrace.core.rewriting import literal_value
from functrace.core.tracing import constant, interpret, trace_closed
from functrace.core.types import ArrayType
from functrace.kernels.backend import Target
from functrace.kernels.ir import primitives
from functrace.kernels.lowering.loop_kernel import lower_loop
from functrace.primitives import movement
from functrace.primitives.control import any_active, loop_operands, select_active, while_
from functrace.primitives.indexed import gather, put_row, scatter
from functrace.primitives.pointwise import add, convert, converted, like, maximum, minimum, mul, sub

_LARGE_CARRY = 1024  # elements
_MAX_UNROLLED_EQUATIONS = 400  # equations in a body that is unrolled twice


def _is_cheaper_than_a_load(equation: Equation) -> bool:
    if equation.primitive.is_view or equation.primitive is movement.iota:
        return True
    if equation.primitive is convert:
        return equation.operands[0].type.nbytes < equation.results[0].type.nbytes
    grows = sum(x.type.size for x in equation.operands) * 4 < sum(
        x.type.size for x in equation.results
    )
    return equation.primitive.pointwise and grows and equation.primitive.cost == 1


def _is_index_arithmetic(equation: Equation, counting: set[Atom]) -> bool:
    """Whether it is index arithmetic on iotas, which must stay inline for accesses to be affine."""
    primitive, operands = equation.primitive, equation.operands
    is_simple = primitive.is_view or primitive in (movement.iota, add, sub, mul)
    is_index = is_simple and equation.results[0].type.dtype in dtypes.INTEGER
    return is_index and all(x in counting or not isinstance(x, Var) for x in operands)


def _split_invariant(body: Program, fixed: int) -> tuple[Program, Program] | None:
    """The loop-invariant part of a body as a program, and the rest, which takes its results."""
    invariant: set[Atom] = set(body.inputs[:fixed])
    before, inside = [], []
    moved: set[Atom] = set()
    counting: set[Atom] = set()
    for equation in body.equations:
        # The loop may run zero times, so nothing that could hang or has effects may be hoisted.
        risky = equation.has_effects or equation.primitive is while_ or any(equation.bodies())
        fixed_operands = all(x in invariant or not isinstance(x, Var) for x in equation.operands)
        stays = risky or not fixed_operands or not equation.primitive.mergeable
        if not stays:
            before.append(equation)
            invariant.update(equation.results)
        if _is_index_arithmetic(equation, counting):
            counting.update(equation.results)
        cheap = _is_cheaper_than_a_load(equation) or not counting.isdisjoint(equation.results)
        if stays or cheap or equation.primitive is constant:
            inside.append(equation)
        else:
            moved.update(equation.results)
    inside, read = needed_equations(inside, body.outputs)
    passed = tuple(var for e in before for var in e.results if var in moved and var in read)
    if not passed:
        return None
    outside = Program(body.inputs[:fixed], tuple(needed_equations(before, passed)[0]), passed)
    return outside, Program(passed + body.inputs, tuple(inside), body.outputs)


def hoist(operands: Sequence[Array], params: Any) -> tuple[Sequence[Array], Any]:
    """Hoist the invariant work of a loop's body and test. Returns new operands and parameters."""
    for role in ("body", "test"):
        if role in params and (parts := _split_invariant(params[role], params["fixed"])):
            values = interpret(parts[0], operands[: params["fixed"]])
            changed = {**params, role: parts[1], "fixed": len(values) + params["fixed"]}
            for other in {"body", "test"} & params.keys() - {role}:
                unread, program = tuple(Var(x.type) for x in values), params[other]
                changed[other] = Program(
                    unread + program.inputs, program.equations, program.outputs
                )
            operands, params = [*values, *operands], changed
    return operands, params


def as_kernel(target: Target, primitive: Primitive, *operands: Array, **params: Any) -> Any:
    """The loop's results from one kernel, or None if it does not fit in one."""
    inputs = tuple(Var(x.type) for x in operands)
    types = tuple(primitive.result_types([x.type for x in operands], params))
    if not types or not all(type.size for type in types):
        return None
    results = tuple(map(Var, types))
    lowered = lower_loop(Equation(primitive, inputs, results, params, user_source()), target)
    if lowered is None:
        return None
    kernel, variables = lowered
    read = [var for var in inputs if var in variables]
    places = tuple(map([*read, *results].index, variables))
    needed = [x for x, var in zip(operands, inputs) if var in read]
    return primitives.kernel_call(*needed, kernel=kernel, places=places, types=types)


def _stencil_carries(body: Program, fixed: int, carries: int) -> set[int]:
    """The large carries whose new elements read old ones at other indices, as a stencil's do.

    They cannot be updated in place. Unrolling the loop twice double-buffers them, with no copy.
    """
    large = [k for k in range(carries) if body.inputs[fixed + k].type.size >= _LARGE_CARRY]
    in_place: set[Atom] = {body.inputs[fixed + k] for k in large}
    shifted: set[Atom] = set()
    for equation in body.equations if large else ():
        primitive, operands = equation.primitive, equation.operands
        if primitive is scatter:
            for same in in_place, shifted:
                same.update(equation.results if operands[0] in same else ())
        elif primitive.pointwise or primitive.index_map:
            keeps_places = primitive.pointwise or primitive is movement.reshape
            if not shifted.isdisjoint(operands):
                shifted.update(equation.results)
            elif not in_place.isdisjoint(operands):
                (in_place if keeps_places else shifted).update(equation.results)
    return {k for k in large if body.outputs[k] in shifted}


def _counters(body: Program, fixed: int, carries: int) -> dict[int, Array]:
    """The integer carries that only grow by a constant, as a `fori_loop`'s index does, with it."""
    producers = body.producers()
    found: dict[int, Array] = {}
    for k, state in enumerate(body.inputs[fixed:][:carries]):
        made = producers.get(body.outputs[k])  # type: ignore[call-overload]
        if made and made.primitive is add and state.type.dtype in dtypes.INTEGER:
            steps = [x for x in made.operands if isinstance(x, Literal)]
            if steps and state in made.operands and not state.type.ndim:
                found[k] = steps[0].array
    return found


def scan_by_steps(
    finish: Callable[[Program], Program],
    *operands: Array,
    body: Program,
    fixed: int,
    carries: int,
    length: int,
    reverse: bool,
) -> list[Array]:
    """A scan as a counted loop that indexes its sequences. `finish` legalizes the new body."""
    constants, initial, sequences = loop_operands(operands, fixed, carries)
    stacks = [
        primitives.uninitialized(type=type.with_shape((length, *type.shape)))
        for type in body.output_types[carries:]
    ]

    shared, state = constants + sequences, initial + stacks
    moving, counters = _stencil_carries(body, fixed, carries), _counters(body, fixed, carries)
    values = {k: literal_value(initial[k]) for k in counters}
    starts = {k: (value, initial[k].type) for k, value in values.items() if value is not None}

    def counted(k: int, time: Array) -> Array:
        """Induction variable substitution, so that the counter's range is known."""
        value, type = starts[k]
        grown = counters[k] * converted(time, type.dtype)
        return converted(grown + like(grown, value), type.dtype, type.weak_type)

    unroll = 2 if moving and length >= 8 and len(body.equations) <= _MAX_UNROLLED_EQUATIONS else 1

    def step(shared: list[Array], state: list[Array], time: Array) -> list[Array]:
        given = [counted(k, time) if k in starts else x for k, x in enumerate(state[:carries])]
        time = length - 1 - time if reverse else time
        slices = [
            gather(x, time) if x.size else movement.zeros(x.type.with_shape(x.shape[1:]))
            for x in shared[fixed:]
        ]
        results = interpret(body, shared[:fixed] + given + slices)
        results = [state[k] if k in starts else x for k, x in enumerate(results)]
        pairs = zip(state[carries:], results[carries:], strict=True)
        return results[:carries] + [
            put_row(stack, y, time) if y.size else stack for stack, y in pairs
        ]

    def repeated(state: list[Array], first: int, count: int, unroll: int) -> list[Array]:
        def iteration(*inputs: Array) -> list[Array]:
            given, state, (number,) = loop_operands(inputs, len(shared), len(initial + stacks))
            # Clamping changes nothing, but it tells the kernels that no guard is needed.
            number = minimum(maximum(number, like(number, 0)), like(number, count - 1))
            time = number if unroll == 1 and not first else number * unroll + first
            if unroll == 2:
                state = step(given, state, time)
                state = [primitives.copy(x) if k in moving else x for k, x in enumerate(state)]
            return step(given, state, time + 1 if unroll == 2 else time)

        types = [*(x.type for x in shared + state), ArrayType((), dtypes.int64)]
        program = finish(trace_closed(iteration, types))
        return primitives.repeat(*shared, *state, body=program, fixed=len(shared), count=count)

    state = repeated(state, 0, length // unroll, unroll)
    state = repeated(state, length - 1, 1, 1) if length % unroll else state
    end = movement.full((), length, dtypes.int64)
    return [counted(k, end) if k in starts else x for k, x in enumerate(state)]


def while_by_steps(
    finish: Callable[[Program], Program], *operands: Array, test: Program, body: Program, fixed: int
) -> list[Array]:
    """Loop rotation: the test runs before the loop and at the end of the body, where it fuses."""
    constants, initial, _ = loop_operands(operands, fixed)
    count = 2 if test.output_types[0].ndim else 1

    def flags(arguments: list[Array]) -> list[Array]:
        (going,) = interpret(test, arguments)
        return [any_active(going), going][:count]

    def step(*inputs: Array) -> list[Array]:
        shared, going, state = loop_operands(inputs, fixed, count)
        state = select_active(going[-1], interpret(body, shared + state), state)
        return flags(shared + state) + state

    arguments = constants + flags(list(operands)) + initial
    program = trace_closed(step, [x.type for x in arguments])
    return primitives.repeat_while(*arguments, body=finish(program), fixed=fixed)[count:]

"""Cutting a loop that is one long kernel into several, for a device whose watchdog resets it if a
kernel runs for seconds."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.primitive import Primitive
from functrace.core.program import Equation, Program
from functrace.core.rewriting import produced_by
from functrace.core.tracing import bind_equation, interpret, trace_closed
from functrace.core.types import ArrayType
from functrace.kernels.backend import Target
from functrace.kernels.ir.loop import WHILE_TRIPS, Kernel
from functrace.kernels.ir.primitives import kernel_call
from functrace.kernels.passes import lower_loops
from functrace.primitives.control import any_active, cond, loop_operands, scan, while_
from functrace.primitives.movement import concatenated, full, reshaped, slice_axis
from functrace.primitives.pointwise import select

Finish = Callable[[Program], Program]
Run = Callable[..., list[Array] | None]  # a loop as one kernel, if it fits

_RESIDENT_THREADS = 512  # of one processor
_ATTEMPTED_STEPS = 128  # of one launch, if its inner loops must share the time
_MAX_TRIPS = 1 << 30


def serial_work(kernel: Kernel, processors: int) -> int:
    """The operations that run one after another, however many threads run side by side."""
    points = math.prod(variable.extent for variable in kernel.grid)
    return kernel.work // min(points, processors * _RESIDENT_THREADS)


def _scan_in_pieces(
    finish: Finish, most: int, run: Run, operands: Sequence[Array], params: dict[str, Any]
) -> list[Array]:
    """A repetition of scans of `most` steps, and one more for the steps that are left."""
    fixed, carries, length = params["fixed"], params["carries"], params["length"]
    constants, state, sequences = loop_operands(operands, fixed, carries)
    (count, left), direction = divmod(length, most), -1 if params["reverse"] else 1
    start, rest = (left, 0) if params["reverse"] else (0, count * most)
    cut = lambda first, size: [slice_axis(x, 0, first, first + size) for x in sequences]
    pieces = [reshaped(x, (count, most, *x.shape[1:])) for x in cut(start, count * most)]
    types = [x.type for x in constants + state] + [x.type.with_shape(x.shape[1:]) for x in pieces]

    def piece(length: int, *inputs: Array) -> list[Array]:
        own: Any = params | {"length": length}
        return run(*inputs, **own) or lower_loops.scan_by_steps(finish, *inputs, **own)

    body = trace_closed(functools.partial(piece, most), types)
    outer: Any = params | {"body": body, "length": count}
    results = lower_loops.scan_by_steps(finish, *constants, *state, *pieces, **outer)
    stacks = [reshaped(y, (count * most, *y.shape[2:])) for y in results[carries:]]
    if left:
        results = piece(left, *constants, *results[:carries], *cut(rest, left))
        stacks = [concatenated(pair[::direction], 0) for pair in zip(stacks, results[carries:])]
    return [*results[:carries], *stacks]


def _counted(operands: Sequence[Array], params: Any, most: int) -> Any:
    """The parameters of a while loop with one more carry, which counts its steps up to `most`."""
    test, body = params["test"], params["body"]
    types = [*(x.type for x in operands), ArrayType(test.output_types[0].shape, dtypes.int32)]
    return params | {
        "test": trace_closed(lambda *x: [interpret(test, x[:-1])[0] & (x[-1] < most)], types),
        "body": trace_closed(lambda *x: [*interpret(body, x[:-1]), x[-1] + 1], types),
    }


def _while_in_pieces(
    finish: Finish, most: int, run: Run, operands: Sequence[Array], params: Any
) -> list[Array] | None:
    """For as long as the test holds, a kernel that stops after `most` steps."""
    bounded, fits = _counted(operands, params, most), True

    def piece(*inputs: Array) -> Sequence[Array]:
        nonlocal fits
        results = run(
            *inputs, full(params["test"].output_types[0].shape, 0, dtypes.int32), **bounded
        )
        fits = results is not None
        return inputs[params["fixed"] :] if results is None else results[:-1]

    outer = params | {"body": trace_closed(piece, [x.type for x in operands])}
    return lower_loops.while_by_steps(finish, *operands, **outer) if fits else None


def _has_while(program: Program) -> bool:
    return any(e.primitive is while_ or any(map(_has_while, e.bodies())) for e in program.equations)


def _capped(params: Any, inner: Sequence[Equation], cap: int) -> tuple[list[Array], Any]:
    """A loop in which the `inner` while loops stop after `cap` steps, and its new carries. They are
    flags, which come first, and say of each instance of those loops whether it was ever stopped."""
    fixed, test = params["fixed"], params.get("test")
    shapes = [equation.params["test"].output_types[0].shape for equation in inner]
    leading = test.output_types[0].shape if test else ()
    flags = [full(shape or leading, False, dtypes.bool_) for shape in shapes]
    given = params["body"].input_types
    types = [*given[:fixed], *(flag.type for flag in flags), *given[fixed:]]

    def body(*inputs: Array) -> list[Array]:
        constants, stopped, rest = loop_operands(inputs, fixed, len(flags))
        numbers = itertools.count()

        def step(equation: Equation, operands: list[Array]) -> Sequence[Array]:
            if equation.primitive is not while_:
                return bind_equation(equation, operands)
            k, own = next(numbers), equation.params
            # Results are worthless once a loop has been stopped, so it need not run again.
            start = full(shapes[k], 0, dtypes.int32)
            if stopped[k].shape == shapes[k]:
                start = select(stopped[k], full(shapes[k], cap, dtypes.int32), start)
            *results, count = while_(*operands, start, **_counted(operands, own, cap))
            stopped[k] = stopped[k] | (count == cap)
            return results

        results = interpret(params["body"], constants + rest, step)
        return [*stopped, *results]

    def goes_on(*inputs: Array) -> list[Array]:
        constants, stopped, rest = loop_operands(inputs, fixed, len(flags))
        own = [~flag for flag in stopped if flag.shape == leading]  # the test reads no others
        return [functools.reduce(operator.and_, own, interpret(test, constants + rest)[0])]

    changed = {"test": trace_closed(goes_on, types)} if test else {}
    changed |= {} if test else {"carries": params["carries"] + len(flags)}
    return flags, params | changed | {"body": trace_closed(body, types)}


def _in_pieces(
    finish: Finish, most: int, run: Run, operands: Sequence[Array], params: Any
) -> list[Array] | None:
    if "test" in params:
        return _while_in_pieces(finish, min(most, _MAX_TRIPS), run, operands, params)
    if most >= params["length"]:
        return run(*operands, **params)
    return _scan_in_pieces(finish, most, run, operands, params)


def _attempt(
    finish: Finish, most: int, run: Run, operands: Sequence[Array], params: Any
) -> list[Array] | None:
    """For a loop with while loops inside, whose steps may take any time. Kernels run it with a cap
    on those. If one reaches that, it all runs again, with a launch or more for each step."""
    inner = [equation for equation in params["body"].equations if equation.primitive is while_]
    deeper = (body for equation in params["body"].equations for body in equation.bodies())
    if any(map(_has_while, [*deeper, *([params["test"]] if "test" in params else [])])):
        return None
    steps, fixed = max(min(most, params.get("length", most), _ATTEMPTED_STEPS), 1), params["fixed"]
    flags, capped = _capped(params, inner, min(WHILE_TRIPS * most // steps, _MAX_TRIPS))
    results = _in_pieces(finish, steps, run, [*operands[:fixed], *flags, *operands[fixed:]], capped)
    if results is None:
        return None
    failed = functools.reduce(operator.or_, map(any_active, results[: len(flags)]))
    by_steps = lower_loops.while_by_steps if "test" in params else lower_loops.scan_by_steps
    count, arguments = len(operands), [*operands, *results[len(flags) :]]
    cases = lambda *x: x[count:], lambda *x: by_steps(finish, *x[:count], **params)
    branches = tuple(trace_closed(case, [x.type for x in arguments]) for case in cases)
    return cond(failed.astype(dtypes.int32), *arguments, branches=branches)


def as_kernels(
    target: Target, finish: Finish, primitive: Primitive, *operands: Array, **params: Any
) -> Any:
    """As `lower_loops.as_kernel`, with no more than `target.max_serial_work` in one launch."""
    run = lambda *inputs, **own: lower_loops.as_kernel(target, primitive, *inputs, **own)
    results = run(*operands, **params)
    made = results and target.max_serial_work and produced_by(results[0], kernel_call)
    if not made:
        return results
    kernel, trips = made.params["kernel"], params.get("length", WHILE_TRIPS)
    most = target.max_serial_work * trips // (serial_work(kernel, target.enough_rows) + 1)
    if not most:  # one step is too long, and the loops within it must be cut
        return None
    if any(_has_while(params[role]) for role in ("test", "body") if role in params):
        return _attempt(finish, most, run, operands, params)
    is_short = primitive is scan and most >= trips
    return results if is_short else _in_pieces(finish, most, run, operands, params)

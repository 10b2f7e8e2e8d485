"""Cutting a loop that is one long kernel into several, for a device whose watchdog resets it if a
kernel runs for seconds."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.primitive import Primitive
from functrace.core.program import Program
from functrace.core.rewriting import produced_by
from functrace.core.tracing import interpret, trace_closed
from functrace.core.types import ArrayType
from functrace.kernels.backend import Target
from functrace.kernels.ir.loop import Kernel, Loop
from functrace.kernels.ir.primitives import kernel_call
from functrace.kernels.passes import lower_loops
from functrace.primitives.control import loop_operands, scan
from functrace.primitives.movement import concatenated, full, reshaped, slice_axis

Finish = Callable[[Program], Program]

_RESIDENT_THREADS = 512  # of one processor


def serial_work(kernel: Kernel, processors: int) -> int:
    """The operations that run one after another, however many threads run side by side."""
    points = math.prod(variable.extent for variable in kernel.grid)
    return kernel.work // min(points, processors * _RESIDENT_THREADS)


def _scan_in_pieces(
    finish: Finish, most: int, operands: Sequence[Array], params: dict[str, Any]
) -> list[Array]:
    """A repetition of scans of `most` steps, and one more for the steps that are left."""
    fixed, carries, length = params["fixed"], params["carries"], params["length"]
    constants, state, sequences = loop_operands(operands, fixed, carries)
    (count, left), direction = divmod(length, most), -1 if params["reverse"] else 1
    start, rest = (left, 0) if params["reverse"] else (0, count * most)
    cut = lambda first, size: [slice_axis(x, 0, first, first + size) for x in sequences]
    pieces = [reshaped(x, (count, most, *x.shape[1:])) for x in cut(start, count * most)]
    types = [x.type for x in constants + state] + [x.type.with_shape(x.shape[1:]) for x in pieces]
    body = trace_closed(lambda *inputs: scan(*inputs, **params | {"length": most}), types)
    outer: Any = params | {"body": body, "length": count}
    results = lower_loops.scan_by_steps(finish, *constants, *state, *pieces, **outer)
    stacks = [reshaped(y, (count * most, *y.shape[2:])) for y in results[carries:]]
    if left:
        results = scan(
            *constants, *results[:carries], *cut(rest, left), **params | {"length": left}
        )
        stacks = [concatenated(pair[::direction], 0) for pair in zip(stacks, results[carries:])]
    return [*results[:carries], *stacks]


def _while_in_pieces(
    finish: Finish, most: int, run: Callable[..., Any], operands: Sequence[Array], params: Any
) -> list[Array] | None:
    """For as long as the test holds, a kernel that stops after `most` steps."""
    test, body = params["test"], params["body"]
    counter = ArrayType(test.output_types[0].shape, dtypes.int32)
    types = [*(x.type for x in operands), counter]
    bounded = {
        "test": trace_closed(lambda *x: [interpret(test, x[:-1])[0] & (x[-1] < most)], types),
        "body": trace_closed(lambda *x: [*interpret(body, x[:-1]), x[-1] + 1], types),
    }
    fits = True

    def piece(*inputs: Array) -> Sequence[Array]:
        nonlocal fits
        results = run(*inputs, full(counter.shape, 0, counter.dtype), **params | bounded)
        fits = results is not None
        return results[:-1] if fits else inputs[params["fixed"] :]

    outer = params | {"body": trace_closed(piece, types[:-1])}
    return lower_loops.while_by_steps(finish, *operands, **outer) if fits else None


def as_kernels(
    target: Target, finish: Finish, primitive: Primitive, *operands: Array, **params: Any
) -> Any:
    """As `lower_loops.as_kernel`, with no more than `target.max_serial_work` in one launch."""
    run = lambda *inputs, **own: lower_loops.as_kernel(target, primitive, *inputs, **own)
    results = run(*operands, **params)
    made = results and target.max_serial_work and produced_by(results[0], kernel_call)
    if not made:
        return results
    kernel = made.params["kernel"]
    loops = [s.estimated_trips for s in kernel.statements if isinstance(s, Loop)]
    trips = params.get("length") or max(loops, default=1)
    most = max(target.max_serial_work * trips // (serial_work(kernel, target.enough_rows) + 1), 1)
    if primitive is not scan:
        return _while_in_pieces(finish, min(most, 1 << 30), run, operands, params)
    # Half as long, so that a piece is not cut again for what it does outside its loop.
    return (
        results if most >= trips else _scan_in_pieces(finish, max(most // 2, 1), operands, params)
    )

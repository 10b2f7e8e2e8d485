"""Runs a batched loop in parts, each of which takes some of the batch through every iteration.

Threads then meet once, where a kernel of each iteration would be too brief to share, and the parts
of a while loop do not wait for each other. The parts depend on the shapes alone, never on the
threads. All have one size, so the last may repeat the last element of the batch.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.errors import user_source
from functrace.core.primitive import Primitive
from functrace.core.program import Atom, Equation, Program, Var, without_dead_code
from functrace.core.tracing import constant, interpret, trace_closed
from functrace.core.types import ArrayType, ceil_div
from functrace.kernels.ir import primitives
from functrace.kernels.ir.parts import Parts
from functrace.kernels.ir.plan import ALIGNMENT, Plan
from functrace.kernels.passes.batch_axes import Batch, batches_of, counting_indices, sums_over
from functrace.primitives import movement
from functrace.primitives.control import cond, scan, while_
from functrace.primitives.indexed import gather, scatter
from functrace.primitives.matmul import matmul
from functrace.primitives.movement import move_axis, positions, replaced, reshaped, slice_axis
from functrace.primitives.pointwise import like, maximum, minimum, rem, select
from functrace.primitives.reductions import sum_over

_NUMBER = ArrayType((), dtypes.int32)  # of a part
_MATMULS = (matmul, primitives.panel_matmul, primitives.split_k_matmul)

# Times are in scalar operations, of which a core does some 30,000 in a microsecond.
_LANES = 8
_STEP = 1200  # to start a kernel
_MEETING = {2: 40_000, 8: 70_000}  # for so many threads to share one, and wait for each other
_EXCHANGE = 1.2  # by which they are slower for reading what others have just written
_FETCH_ROWS = 6  # reading a matrix takes as long as multiplying so many rows by it
_WHILE_TRIPS = 8
_MIN_GAIN = 1.15
_SMALL_BYTES, _MAX_BYTES = 256 << 10, 256 << 20  # of copies: always harmless, and never


class _Work(NamedTuple):
    """One equation: `size` elements at `cost` each, `trips` times, besides `fixed` work."""

    trips: float
    size: int
    cost: float
    is_split: bool
    is_matmul: bool
    starts_step: bool
    fixed: int
    waits: int  # the enclosing while loops, in which elements wait for the slowest


def _works(loop: Equation, batch: Batch, trips: float = 1, waits: int = 0) -> Iterator[_Work]:
    if loop.primitive is while_:
        trips, waits = trips * _WHILE_TRIPS, waits + (loop.params["test"].outputs[0] in batch.axes)
    trips *= loop.params.get("length", 1) / len(loop.params.get("branches", [loop]))
    for equation in (e for body in loop.bodies() for e in body.equations):
        primitive, operands, results = equation[:3]
        if any(equation.bodies()):
            yield from _works(equation, batch, trips, waits)
        elif primitive.cost:
            atoms: list[Atom] = [operands[1]] if primitive is scatter else [*results]
            atoms += [] if primitive in (gather, scatter) else operands
            largest = max(atoms, key=lambda x: x.type.size)
            size, cost, fixed = largest.type.size, float(primitive.cost), 0
            if primitive in _MATMULS:
                size, cost = results[0].type.size * operands[0].type.shape[-1], 0.5
                shared = (x.type.size for x in (*operands, *results) if x not in batch.axes)
                fixed = sum(shared) * _FETCH_ROWS // 2
            elif primitive is primitives.library_call:
                cost = 30
            is_split, starts = any(x in batch.axes for x in atoms), not primitive.pointwise
            yield _Work(trips, size, cost, is_split, primitive in _MATMULS, starts, fixed, waits)


def _times(works: Sequence[_Work], share: float, elements: int) -> list[tuple[float, float]]:
    """The runs and the time of each step, for so many `elements`, which are a `share` of all."""
    steps, fused, launches = [], 0.0, 0.0
    for work in works:
        size = work.size * share if work.is_split else work.size
        time = work.fixed + work.cost * max(math.ceil(size / _LANES), 2) * _LANES
        trips = work.trips * (math.log2(elements + 6) / 4) ** work.waits
        if work.is_matmul:
            steps.append((trips, time))
        else:
            fused, launches = fused + trips * time, launches + trips * work.starts_step / 2
    launches = max(launches, max(work.trips for work in works))
    return [*steps, (launches, fused / launches)]


def _affordable_parts(loop: Equation, batch: Batch) -> int:
    """Each part has its own of every result that lacks the batch, and may copy its piece of others.

    A scan over layers would repeat the gradient of all their weights. Its forward pass stays whole
    too, or the backward one would have to copy what that saves.
    """
    size = lambda atoms: sum(x.type.nbytes for x in atoms)
    shared = lambda atoms: size(x for x in atoms if x not in batch.axes)
    count, total = loop.params.get("carries", len(loop.results)), size(loop.operands + loop.results)
    stacks, sequences = loop.results[count:], loop.operands[loop.params["fixed"] + count :]
    has_layers = max(shared(stacks), shared(sequences)) > max(total // 64, _SMALL_BYTES // 8)
    if total > _MAX_BYTES or has_layers and (shared(stacks) or size(stacks) > _SMALL_BYTES):
        return 1
    return 1 + max(total // 4, _SMALL_BYTES) // max(shared(loop.results), 1)


def _best_part(loop: Equation, batch: Batch, most: int, given: set[int]) -> tuple[float, int]:
    """The gain from running in parts, and the elements in each. A size `given` saves copies."""
    if not (works := list(_works(loop, batch))):
        return 0, batch.size
    whole = _times(works, 1, batch.size)
    plain = [
        sum(
            runs * (_STEP + min(time, _EXCHANGE * time / threads + meeting)) for runs, time in whole
        )
        for threads, meeting in _MEETING.items()
    ]

    def gain(part: int) -> float:
        each = sum(runs * (_STEP + time) for runs, time in _times(works, part / batch.size, part))
        count = ceil_div(batch.size, part)
        few, many = (
            before / (each * ceil_div(count, threads) + 4 * meeting)
            for before, (threads, meeting) in zip(plain, _MEETING.items())
        )
        mean = few**0.75 * many**0.25 * (1.2 if part in given else 1)
        return mean if min(few, many) > 0.9 else 0

    sizes = {ceil_div(batch.size, count) for count in (2, 4, 6, 8, 12, 16, 32) if count <= most}
    sizes |= {ceil_div(size, _LANES) * _LANES for size in sizes} | given
    most = _affordable_parts(loop, batch)
    fitting = (size for size in sizes if 1 < ceil_div(batch.size, size) <= most)
    return max(((gain(size), size) for size in fitting), default=(0, batch.size))


class _Rewriting:
    """Rewrites a loop for a part of its batch, which has `size` elements."""

    def __init__(self, batch: Batch, size: int) -> None:
        self.batch, self.size, self.count = batch, size, ceil_div(batch.size, size)

    def shape(self, x: Atom) -> tuple[int, ...]:
        shape, axis = x.type.shape, self.batch.axes.get(x)
        if axis is None:
            return shape
        return replaced(shape, axis, shape[axis] // self.batch.size * self.size)

    def _places(self, length: int, number: Array) -> tuple[Array, Array]:
        """Where a part's elements lie along a whole axis, and which are no repeats."""
        unit = length // self.batch.size
        own = movement.iota(size=unit * self.size, dtype=dtypes.int32)
        places, last = own + number * own.size, length - unit
        within = rem(own, like(own, unit)) if unit > 1 else like(own, 0)
        if self.count * self.size == self.batch.size:
            return places, places < length
        return minimum(places, within + last), places < length

    def taken(self, x: Array, atom: Atom, number: Array) -> Array:
        """A part's piece of an array."""
        if (axis := self.batch.axes.get(atom)) is None:
            return x
        places, _ = self._places(x.shape[axis], number)
        return move_axis(gather(move_axis(x, axis, 0), places), 0, axis)

    def _without_repeats(self, x: Array, atom: Atom, number: Array) -> Array:
        if self.count * self.size == self.batch.size:
            return x
        axis = self.batch.axes[atom]
        _, is_own = self._places(atom.type.shape[axis], number)
        return select(reshaped(is_own, (is_own.size, *[1] * (x.ndim - axis - 1))), x, like(x, 0))

    def _as_term(self, x: Array, atom: Atom, wanted: Atom, number: Array) -> Array:
        """Where the terms of a sum are `wanted`, a complete value counts in the first part."""
        is_complete = wanted in self.batch.sums and atom not in self.batch.sums
        return select(number == 0, x, like(x, 0)) if is_complete else x

    def _program(self, program: Program, fixed: int | None = None, carries: int = 0) -> Program:
        """It takes the part's number first."""

        def run(number: Array, *inputs: Array) -> list[Array]:
            number = self.bounded(number)
            outputs = interpret(program, inputs, functools.partial(self.apply, number))
            for k, state in enumerate(program.inputs[fixed:][:carries]):
                outputs[k] = self._as_term(outputs[k], program.outputs[k], state, number)
            return outputs

        types = [x.type.with_shape(self.shape(x)) for x in program.inputs]
        return without_dead_code(trace_closed(run, [_NUMBER, *types]))

    def bounded(self, number: Array) -> Array:
        """Clamping changes nothing, but it tells the kernels that no guard is needed."""
        return minimum(maximum(number, like(number, 0)), like(number, self.count - 1))

    def apply(self, number: Array, equation: Equation, operands: list[Array]) -> list[Array]:
        primitive, atoms, results, batch = *equation[:3], self.batch
        params = dict(equation.params)
        if primitive in (movement.iota, constant):
            return [self.taken(primitive.apply(operands, params)[0], results[0], number)]
        if primitive is cond:
            params["branches"] = tuple(map(self._program, params["branches"]))
            operands.insert(1, number)
        elif primitive in (scan, while_):
            fixed, carries = params["fixed"], params.get("carries", 0)
            for k in range(fixed, fixed + carries):
                operands[k] = self._as_term(operands[k], atoms[k], params["body"].inputs[k], number)
            for role in {"body", "test"} & params.keys():
                params[role] = self._program(params[role], fixed, carries)
            operands, params["fixed"] = [number, *operands], fixed + 1
        elif primitive in (gather, scatter):
            first = 1 + (primitive is scatter)
            shape = self.shape(atoms[1] if primitive is scatter else results[0])
            for k, axis in counting_indices(batch.counters, atoms[0], atoms[first:]).items():
                type = atoms[first + k].type
                operands[first + k] = positions(shape[: type.ndim], axis, type.dtype)
        elif primitive is primitives.library_call:
            params["types"] = tuple(x.type.with_shape(self.shape(x)) for x in results)
            if results[0] in batch.axes:
                params["kernel"] = params["kernel"].with_stack(params["types"][0].shape[0])
        elif sums_over(equation, batch.axes):
            operands = [self._without_repeats(*pair, number) for pair in zip(operands, atoms)]
        elif results[0] in batch.sums:
            operands = [self._as_term(*x, results[0], number) for x in zip(operands, atoms)]
        if "shape" in params:
            params["shape"] = self.shape(results[0])
        return list(primitive.apply(operands, params))

    def joined(self, parts: Array, atom: Atom) -> Array:
        """An array of the whole batch, from a stack of those of the parts."""
        if atom in self.batch.sums:
            return sum_over(parts, [0])
        shape, axis = atom.type.shape, self.batch.axes.get(atom)
        if axis is None:
            return reshaped(slice_axis(parts, 0, 0, 1), shape)
        length = self.count * parts.shape[axis + 1]
        padded = reshaped(move_axis(parts, 0, axis), replaced(shape, axis, length))
        return slice_axis(padded, axis, 0, shape[axis])


def _for_each_part(plan: Plan, arguments: Sequence[Array], shared: int) -> list[Array]:
    """Stacks of the plan's results. After those that are `shared`, the arguments are stacks too."""
    count = len(arguments[-1])
    own = [*plan.result_types, ArrayType((plan.scratch_size + ALIGNMENT,), dtypes.uint8)]
    strides = [type.nbytes * (k >= shared) for k, type in enumerate(plan.argument_types)]
    strides += [0] * len(plan.constants) + [type.nbytes for type in own]
    types = tuple(type.with_shape((count, *type.shape)) for type in own)
    kernel = Parts(plan, count, strides)
    return primitives.library_call(*arguments, *plan.constants, kernel=kernel, types=types)[:-1]


class _Joined(NamedTuple):
    """The result of a loop in parts, which a later loop may take without a copy."""

    parts: Array
    axis: int
    batch_size: int
    part_size: int


class LoopSplitter:
    """For the loops of one program. `compile` makes the plan of a part."""

    def __init__(
        self, most: int, compile: Callable[[Program], Plan], atom: Callable[[Array], Atom]
    ) -> None:
        self.most, self.compile, self.atom = most, compile, atom
        self.joined: dict[Atom, _Joined] = {}

    def _ready(self, loop: Equation, operands: Sequence[Array], batch: Batch) -> dict[int, _Joined]:
        found = ((k, self.joined.get(self.atom(x))) for k, x in enumerate(operands))
        return {
            k: joined
            for k, joined in found
            if joined and joined[1:3] == (batch.axes.get(loop.operands[k]), batch.size)
        }

    def __call__(self, primitive: Primitive, *operands: Array, **params: Any) -> list[Array] | None:
        """The loop's results, or None if it is better left whole."""
        inputs = tuple(Var(x.type) for x in operands)
        results = tuple(map(Var, primitive.result_types([x.type for x in operands], params)))
        loop, best = Equation(primitive, inputs, results, params, user_source()), _MIN_GAIN
        parts = None
        for batch in batches_of(loop):
            given = {joined.part_size for joined in self._ready(loop, operands, batch).values()}
            gain, size = _best_part(loop, batch, self.most, given)
            if gain > best and max(x.type.size for x in batch.axes) < 2**30:
                best, parts = gain, _Rewriting(batch, size)
        return self._in_parts(loop, operands, parts) if parts else None

    def _in_parts(
        self, loop: Equation, operands: Sequence[Array], parts: _Rewriting
    ) -> list[Array]:
        batch, count = parts.batch, loop.params.get("carries", len(loop.results))
        found = self._ready(loop, operands, batch)
        ready = {k: x.parts for k, x in found.items() if x.part_size == parts.size}
        shared = [k for k in range(len(operands)) if k not in ready]

        def one_part(*arguments: Array) -> list[Array]:
            given, number = dict(zip([*shared, *ready], arguments)), parts.bounded(arguments[-1])
            own = [
                given[k] if k in ready else parts.taken(given[k], x, number)
                for k, x in enumerate(loop.operands)
            ]
            results = parts.apply(number, loop, own)
            # Carried in the results, neighbouring parts would share cache lines.
            return [*map(primitives.copy, results[:count]), *results[count:]]

        numbers = movement.iota(size=parts.count, dtype=_NUMBER.dtype)
        types = [operands[k].type for k in shared]
        types += [x.type.with_shape(x.shape[1:]) for x in (*ready.values(), numbers)]
        plan = self.compile(without_dead_code(trace_closed(one_part, types)))
        arguments = [*(operands[k] for k in shared), *ready.values(), numbers]
        stacks = _for_each_part(plan, arguments, len(shared))
        results = list(map(parts.joined, stacks, loop.results))
        for x, stack, var in zip(results, stacks, loop.results):
            if var in batch.axes:
                self.joined[self.atom(x)] = _Joined(stack, batch.axes[var], batch.size, parts.size)
        return results

"""Layout propagation: what lies between convolutions is computed in their order of axes.

Convolutions have their channels last. A network with another order transposes before and after
each, and every normalization or activation in between would move memory across the grain. So the
transpose after a convolution sinks through them, until it meets its inverse before the next.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from functrace.core.array import Array
from functrace.core.primitive import Primitive
from functrace.core.program import Atom, Equation, Program, map_bodies
from functrace.core.rewriting import Rewriter, RuleSet
from functrace.core.tracing import interpret
from functrace.core.types import Shape
from functrace.primitives import movement
from functrace.primitives.convolution import conv
from functrace.primitives.movement import Axes, inverse_permutation, permuted, reshaped
from functrace.primitives.reductions import reduce
from functrace.primitives.windows import fold, unfold


class _Stored(NamedTuple):
    """A value's elements: axis i of `array` is the value's axis `order[i]`."""

    array: Array
    order: Axes

    def picked(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Something given for each of the value's axes, for each of the array's."""
        return tuple(values[axis] for axis in self.order)

    def place(self, axis: int) -> int:
        return self.order.index(axis)


def _in_order(x: Array, order: Axes) -> Array:
    """`x`, broadcast to this rank and with its axes in this order."""
    if not x.ndim:
        return x
    x = reshaped(x, (1,) * (len(order) - x.ndim) + x.shape)
    long = [axis for axis in order if x.shape[axis] != 1]
    return reshaped(x, [x.shape[a] for a in order]) if long == sorted(long) else permuted(x, order)


def _reshaped(x: _Stored, old: Shape, new: Shape) -> _Stored | None:
    """Possible if the axes that merge are neighbours in storage too."""
    old_axes = [axis for axis, length in enumerate(old) if length > 1]
    stored = [axis for axis in x.order if old[axis] > 1]
    ends = set(itertools.accumulate(new, lambda a, b: a * b))
    for first, second in itertools.pairwise(old_axes):
        if math.prod(old[:second]) not in ends and stored.index(second) != stored.index(first) + 1:
            return None

    def place(axis: int) -> tuple[int, int]:
        """That of the old axis in which a new one starts."""
        start = math.prod(new[:axis])
        inside = (a for a in old_axes if math.prod(old[: a + 1]) > start)
        return stored.index(next(inside, old_axes[-1])), axis

    order = tuple(sorted(range(len(new)), key=place))
    return _Stored(reshaped(x.array, [new[axis] for axis in order]), order)


def _on_stored(
    primitive: Primitive, x: _Stored, shape: Shape, params: Mapping[str, Any]
) -> _Stored | None:
    """An operation of one operand, whose shape is `shape`; or None if its order must be kept."""
    if primitive is movement.transpose:
        return _Stored(x.array, tuple(map(params["axes"].index, x.order)))
    if primitive is movement.reshape:
        return _reshaped(x, shape, params["shape"]) if math.prod(shape) > 1 else None
    if primitive in (movement.slice_, movement.pad, movement.broadcast):
        if any(len(values) != len(shape) for values in params.values()):
            return None
        return _Stored(primitive(x.array, **{k: x.picked(v) for k, v in params.items()}), x.order)
    if primitive in (movement.flip, reduce):
        axes = params["axes"]
        result = primitive(x.array, **{**params, "axes": tuple(sorted(map(x.place, axes)))})
        kept = [axis for axis in x.order if primitive is movement.flip or axis not in axes]
        return _Stored(result, tuple(map(sorted(kept).index, kept)))
    if primitive is unfold:
        axis, place = params["axis"], x.place(params["axis"])
        order = movement.replaced([a + (a > axis) for a in x.order], place, axis, axis + 1)
        return _Stored(unfold(x.array, **{**params, "axis": place}), order)
    if primitive is fold and x.place(params["axis"] + 1) == x.place(params["axis"]) + 1:
        axis = params["axis"]
        order = tuple(a - (a > axis) for a in x.order if a != axis + 1)
        return _Stored(fold(x.array, **{**params, "axis": x.place(axis)}), order)
    return None


class _Sinking(Rewriter):
    """`sinking` has the permutations that lead out of a convolution's order."""

    def __init__(self, sinking: set[Axes]) -> None:
        super().__init__(RuleSet())
        self.sinking = sinking
        self.stored: dict[Atom, _Stored] = {}

    def inline(self, program: Program, arguments: Sequence[Array]) -> list[Array]:
        return interpret(program, arguments, self._step)

    def _step(self, equation: Equation, operands: list[Array]) -> list[Array]:
        primitive, found = equation.primitive, None
        params = map_bodies(with_convolution_layouts, equation.params)
        if primitive.pointwise or primitive is movement.concat:
            found = self._combined(equation, operands)
        elif len(operands) == 1 and (x := self.stored.get(equation.operands[0])):
            is_fixed = all(type(length) is int for length in operands[0].shape)
            found = _on_stored(primitive, x, operands[0].shape, params) if is_fixed else None
        elif primitive is movement.transpose and params["axes"] in self.sinking:
            found = _Stored(operands[0], inverse_permutation(params["axes"]))
        if found is None:
            return primitive.apply(operands, params)
        self.stored[equation.results[0]] = found
        return [permuted(found.array, inverse_permutation(found.order))]

    def _combined(self, equation: Equation, operands: list[Array]) -> _Stored | None:
        """In the order of the first operand that has one, and is not broadcast."""
        primitive, params, shape = (
            equation.primitive,
            equation.params,
            equation.results[0].type.shape,
        )
        is_concat = primitive is movement.concat
        whole = (
            x
            for x in equation.operands
            if x in self.stored and (is_concat or x.type.shape == shape)
        )
        if (first := next(whole, None)) is None or primitive.multiple_results:
            return None
        order = self.stored[first].order
        arrays = [
            own.array
            if (own := self.stored.get(atom)) and own.order == order
            else _in_order(x, order)
            for atom, x in zip(equation.operands, operands)
        ]
        params = {"axis": order.index(params["axis"])} if is_concat else params
        return _Stored(primitive(*arrays, **params), order)


def _permutations(program: Program) -> set[Axes]:
    """Those that follow convolutions, here or in any body."""
    results = {e.results[0] for e in program.equations if e.primitive is conv}
    transposes = (e for e in program.equations if e.primitive is movement.transpose)
    own = {e.params["axes"] for e in transposes if e.operands[0] in results}
    return own.union(*(_permutations(body) for e in program.equations for body in e.bodies()))


def with_convolution_layouts(program: Program) -> Program:
    sinking = _permutations(program) if program.uses(conv) else set()
    return _Sinking(sinking).apply(program) if sinking else program

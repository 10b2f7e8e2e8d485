"""Finds the batches of a loop: sets of axes along which its elements never meet, as under `vmap`.

Each equation links the axes of its arrays that are one dimension of its work. A class of linked
axes is a batch unless some equation needs one of them whole. It may be summed over, as long as the
sums are only added up further.
"""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from functrace.core import dtypes
from functrace.core.program import Atom, Equation, Program, Var
from functrace.core.tracing import constant
from functrace.kernels.ir import primitives
from functrace.kernels.lowering.expressions import can_inline
from functrace.primitives import movement
from functrace.primitives import pointwise as ops
from functrace.primitives.barrier import barrier
from functrace.primitives.control import cond, scan, while_
from functrace.primitives.indexed import gather, scatter
from functrace.primitives.matmul import matmul
from functrace.primitives.reductions import reduce
from functrace.primitives.windows import unfold

Axis = tuple[Atom, int]
Link = Sequence[Axis]

_ADDITIONS = (ops.add, ops.accumulate, ops.sub)


class Batch(NamedTuple):
    """Each of its `size` elements has an equal, consecutive piece of every axis in `axes`."""

    size: int
    axes: dict[Atom, int]
    sums: set[Atom]  # sums over the batch, of which a part of it gives only some terms
    counters: dict[Atom, int]  # indices whose every element is its own position along an axis


class _UnknownError(Exception):
    """Nothing tells how an equation's axes relate."""


def _alike(*atoms: Atom, but: Iterable[int] = ()) -> list[Link]:
    return [[(x, axis) for x in atoms] for axis in range(atoms[0].type.ndim) if axis not in but]


def _from_the_right(result: Atom, operands: Sequence[Atom]) -> Iterator[Link]:
    for back in range(1, result.type.ndim + 1):
        yield [(x, x.type.ndim - back) for x in (result, *operands) if x.type.ndim >= back]


def _by_elements_before(x: Atom) -> dict[int, Axis]:
    before = itertools.accumulate(x.type.shape, operator.mul, initial=1)
    return {count: (x, axis) for axis, count in zip(range(x.type.ndim), before)}


def _moved(equation: Equation) -> Iterable[Link]:
    """The links of data movement."""
    primitive, operands, (result,), params, _ = equation
    x, axes = operands[0], range(result.type.ndim)
    if primitive is movement.reshape:
        old, new = _by_elements_before(x), _by_elements_before(result)
        return [[old[count], new[count]] for count in old if count in new]
    if primitive is movement.broadcast:
        return _from_the_right(result, operands)
    if primitive is movement.transpose:
        return [[(x, old), (result, new)] for new, old in enumerate(params["axes"])]
    if primitive is unfold:
        kept = (a for a in range(x.type.ndim) if a != params["axis"])
        return [[(x, a), (result, a + (a > params["axis"]))] for a in kept]
    if primitive in (movement.slice_, movement.pad):
        return _alike(x, result, but=[a for a in axes if x.type.shape[a] != result.type.shape[a]])
    if primitive is movement.flip:
        return _alike(x, result, but=params["axes"])
    if primitive is movement.concat:
        return _alike(result, *operands, but=[params["axis"]])
    raise _UnknownError


def _multiplied(equation: Equation) -> Iterator[Link]:
    (a, b), (result,) = equation.operands, equation.results
    rank, extra = a.type.ndim - 2, result.type.ndim - a.type.ndim
    yield from ([(a, k), (b, k), (result, k + extra)] for k in range(rank))
    yield [(a, rank), (result, rank + extra)]
    if equation.primitive is matmul:
        yield [(b, rank + 1), (result, rank + 1)]
        yield [(a, rank + 1), (b, rank)]


def _passed(outer: Sequence[Atom], *inner: Sequence[Atom]) -> Iterator[Link]:
    """The links of arrays that are the same, but for a leading axis of time."""
    for same in zip(outer, *inner, strict=True):
        rank = same[1].type.ndim
        yield from ([(x, x.type.ndim - rank + a) for x in same] for a in range(rank))


class _Classes:
    def __init__(self) -> None:
        self.parents: dict[Axis, Axis] = {}
        self.whole: list[Axis] = []  # those that some equation cannot take in pieces
        self.counters: dict[Atom, int] = {}

    def root(self, axis: Axis) -> Axis:
        while (parent := self.parents.setdefault(axis, axis)) != axis:
            self.parents[axis] = axis = self.parents[parent]
        return axis

    def join(self, links: Iterable[Link]) -> set[Axis]:
        joined: set[Axis] = set()
        for link in links:
            long = [(x, axis) for x, axis in link if x.type.shape[axis] > 1]
            for axis in long:
                self.parents[self.root(axis)] = self.root(long[0])
            joined.update(long)
        return joined

    def add(self, equation: Equation) -> None:
        for body in equation.bodies():
            for inner in body.equations:
                self.add(inner)
        atoms = [*equation.operands, *equation.results]
        if any(not x.type.size for x in atoms):
            raise _UnknownError
        self._note_counter(equation)
        if equation.primitive in (gather, scatter):
            self._add_indexing(equation)
        elif equation.primitive is scan:
            self.join(self._links(equation))
            params = equation.params
            stacks = equation.operands[params["fixed"] :], equation.results
            self.whole += [(x, 0) for side in stacks for x in side[params["carries"] :]]
        else:
            self._require_whole(atoms, self.join(self._links(equation)))

    def _require_whole(self, atoms: Iterable[Atom], but: set[Axis]) -> None:
        self.whole += [(x, a) for x in atoms for a in range(x.type.ndim) if (x, a) not in but]

    def _note_counter(self, equation: Equation) -> None:
        primitive, operands, results = equation[:3]
        if primitive is movement.iota:
            type = results[0].type
            if type.dtype in dtypes.INTEGER and type.size - 1 <= dtypes.limits(type.dtype)[1]:
                self.counters[results[0]] = 0
        elif primitive in (movement.broadcast, movement.reshape) and operands[0] in self.counters:
            x, axis = operands[0], self.counters[operands[0]]
            for link in _moved(equation):
                lengths = {y.type.shape[a] for y, a in link}
                if (x, axis) in link and len(lengths) == 1:
                    self.counters[results[0]] = dict(link)[results[0]]

    def _add_indexing(self, equation: Equation) -> None:
        """An index that counts along an axis ties it to the axis that it addresses. It is made anew
        for a part, and so belongs to no class here."""
        x, *indices = equation.operands
        is_scatter, (result,) = equation.primitive is scatter, equation.results
        values, tables = (indices.pop(0), [x, result]) if is_scatter else (result, [x])
        rank, counting = indices[0].type.ndim, counting_indices(self.counters, x, indices)
        others = [index for k, index in enumerate(indices) if k not in counting]
        for axis in range(rank):
            addressed = [(y, k) for k, along in counting.items() if along == axis for y in tables]
            self.join([[*((y, axis) for y in (values, *others)), *addressed]])
            if is_scatter and not addressed:
                self.whole.append((values, axis))
        for k in range(x.type.ndim):
            if k >= len(indices):
                self.join([[(values, k - len(indices) + rank), *((y, k) for y in tables)]])
            elif k not in counting:
                self.whole += [(y, k) for y in tables]

    def _links(self, equation: Equation) -> Iterable[Link]:
        primitive, operands, results, params, _ = equation
        if primitive in (movement.iota, constant):
            return _alike(results[0])
        if primitive.pointwise and can_inline(equation) or primitive is primitives.copy:
            return _from_the_right(results[0], operands)
        if primitive.index_map:
            return _moved(equation)
        if primitive is reduce:
            (x,), axes = operands, params["axes"]
            kept = [axis for axis in range(x.type.ndim) if axis not in axes]
            summed = [[(x, axis)] for axis in axes if params["op"] == "add"]
            return [*summed, *([(x, old), (results[0], new)] for new, old in enumerate(kept))]
        if primitive in (matmul, primitives.panel_matmul, primitives.split_k_matmul):
            return _multiplied(equation)
        if primitive is primitives.library_call:
            # A kernel that is a stack of independent problems has `with_stack(length)` too.
            is_stack = getattr(params["kernel"], "is_stack", False)
            return [[(x, 0) for x in (*operands, *results)]] * is_stack
        if primitive is barrier:
            return _passed(results, operands)
        if primitive is cond:
            branches = params["branches"]
            given = _passed(operands[1:], *(branch.inputs for branch in branches))
            return [*given, *_passed(results, *(branch.outputs for branch in branches))]
        if primitive in (scan, while_):
            return self._loop_links(equation)
        raise _UnknownError

    def _loop_links(self, equation: Equation) -> Iterator[Link]:
        _, operands, results, params, _ = equation
        body, count = params["body"], params.get("carries", len(results))
        yield from _passed(operands, *(program.inputs for program in equation.bodies()))
        yield from _passed(results, body.outputs)
        yield from _passed(results[:count], operands[params["fixed"] :][:count])
        for flags in params["test"].outputs if "test" in params else ():
            yield from ([(x, a) for x in (flags, *results)] for a in range(flags.type.ndim))


def counting_indices(counters: dict[Atom, int], x: Atom, indices: Sequence[Atom]) -> dict[int, int]:
    """For each index that addresses all of its axis of `x` in order: the axis that it counts on."""
    return {
        k: counters[index]
        for k, index in enumerate(indices)
        if index in counters and index.type.shape[counters[index]] == x.type.shape[k] > 1
    }


def sums_over(equation: Equation, axes: dict[Atom, int]) -> bool:
    """Whether it is a reduction or a matmul that adds up the elements of the batch."""
    adds = equation.primitive in (reduce, matmul)
    return adds and equation.operands[0] in axes and equation.results[0] not in axes


def _passes_sums(equation: Equation, axes: dict[Atom, int]) -> bool:
    """Whether it only moves or adds its operands, and so may take the terms of a sum apart."""
    primitive, result = equation.primitive, equation.results[0]
    adds = primitive in _ADDITIONS or primitive is reduce and equation.params["op"] == "add"
    types = equation.operands[0].type.dtype, result.type.dtype
    widens = primitive is ops.convert and types == (dtypes.float32, dtypes.float64)
    moves = bool(primitive.index_map) or primitive is ops.neg or widens
    return result not in axes and (adds or moves)


def _find_sums(equation: Equation, axes: dict[Atom, int], sums: set[Atom]) -> None:
    primitive, operands, results, params, _ = equation
    if primitive is scan:
        body, fixed, count = params["body"], params["fixed"], params["carries"]
        sums.update(inner for outer, inner in zip(operands, body.inputs) if outer in sums)
        carries = list(zip(body.inputs[fixed : fixed + count], body.outputs))
        while True:
            _find_sums_in(body, axes, sums)
            if not (more := [x for x, new in carries if new in sums and x not in sums]):
                break
            sums.update(more)
        inner = [*body.inputs[fixed : fixed + count], *body.outputs[count:]]
        sums.update(result for result, x in zip(results, inner) if x in sums)
    elif primitive in (cond, while_):
        for body in equation.bodies():
            _find_sums_in(body, axes, sums)
            if not sums.isdisjoint((*operands, *body.outputs)):
                raise _UnknownError
    elif sums_over(equation, axes) or not sums.isdisjoint(operands):
        if not (sums_over(equation, axes) or _passes_sums(equation, axes)):
            raise _UnknownError
        if primitive is matmul and not sums.isdisjoint(operands):
            raise _UnknownError
        sums.update(results)


def _find_sums_in(program: Program, axes: dict[Atom, int], sums: set[Atom]) -> None:
    for equation in program.equations:
        _find_sums(equation, axes, sums)


def batches_of(loop: Equation) -> Iterator[Batch]:
    """The batches of a scan or a while loop that reach its results."""
    classes = _Classes()
    try:
        classes.add(loop)
    except _UnknownError:
        return
    members: dict[Axis, list[Axis]] = {}
    for axis in list(classes.parents):
        members.setdefault(classes.root(axis), []).append(axis)
    whole = set(map(classes.root, classes.whole))
    for root, found in members.items():
        axes = dict(found)
        size = math.gcd(*(x.type.shape[axis] for x, axis in found))
        reaches = any(isinstance(x, Var) and x in axes for x in loop.results)
        if root in whole or len(axes) < len(found) or size == 1 or not reaches:
            continue
        sums: set[Atom] = set()
        try:
            _find_sums(loop, axes, sums)
        except _UnknownError:
            continue
        yield Batch(size, axes, sums, classes.counters)

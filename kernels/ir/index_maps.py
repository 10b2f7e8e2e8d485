"""Which elements of its operands an equation reads to give one element of its result."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from functrace.core.primitive import Primitive
from functrace.core.program import Atom, Equation, Var
from functrace.kernels.ir.affine import ZERO, IndexGraph, Point, combine, index_of
from functrace.kernels.ir.plan import Layout
from functrace.kernels.ir.scalar import Index
from functrace.primitives import movement
from functrace.primitives.windows import unfold

_DEEPEST_VIEW = 8


def broadcast_point(point: Point, result_shape: Sequence[int], shape: Sequence[int]) -> Point:
    if shape == result_shape:
        return point
    return tuple(ZERO if n == 1 else i for i, n in zip(point[len(point) - len(shape) :], shape))


def _reshape(graph: IndexGraph, equation: Equation, point: Point) -> Point:
    """Only the axes between those that both shapes share at their ends need any division."""
    shape = equation.operands[0].type.shape
    pairs = [(i, n) for i, n in zip(point, equation.params["shape"]) if n > 1]
    lengths = [n for n in shape if n > 1]
    head, tail = [], []
    while pairs and pairs[0][1] == lengths[0]:
        head.append(pairs.pop(0)[0])
        lengths.pop(0)
    while pairs and pairs[-1][1] == lengths[-1]:
        tail.append(pairs.pop()[0])
        lengths.pop()
    middle = graph.unflatten(graph.flatten(*zip(*pairs)), lengths) if pairs else ()
    indices = iter([*head, *middle, *tail[::-1]])
    return tuple(next(indices) if n > 1 else ZERO for n in shape)


def _transpose(graph: IndexGraph, equation: Equation, point: Point) -> Point:
    return tuple(point[axis] for axis in movement.inverse_permutation(equation.params["axes"]))


def _flip(graph: IndexGraph, equation: Equation, point: Point) -> Point:
    shape, axes = equation.results[0].type.shape, equation.params["axes"]
    return tuple(combine([(x, -1)], shape[a] - 1) if a in axes else x for a, x in enumerate(point))


def _slice(graph: IndexGraph, equation: Equation, point: Point) -> Point:
    triples = zip(point, equation.params["starts"], equation.params["steps"])
    return tuple(combine([(x, step)], start) for x, start, step in triples)


def _unfold(graph: IndexGraph, equation: Equation, point: Point) -> Point:
    axis, steps = equation.params["axis"], (equation.params["stride"], equation.params["dilation"])
    return (*point[:axis], combine(zip(point[axis : axis + 2], steps)), *point[axis + 2 :])


def _broadcast(graph: IndexGraph, equation: Equation, point: Point) -> Point:
    return broadcast_point(point, equation.params["shape"], equation.operands[0].type.shape)


# A view is one element of its operand, at the point that its entry here gives.
VIEWS: Mapping[Primitive, Callable[[IndexGraph, Equation, Point], Point]] = {
    movement.broadcast: _broadcast,
    movement.reshape: _reshape,
    movement.transpose: _transpose,
    movement.flip: _flip,
    movement.slice_: _slice,
    unfold: _unfold,
}

Condition = tuple[Index, int]  # holds where 0 <= index < length


def possible(conditions: Sequence[Condition]) -> bool:
    return all(index.high >= 0 and index.low < length for index, length in conditions)


def pad_source(
    graph: IndexGraph, equation: Equation, point: Point
) -> tuple[Point, list[Condition]]:
    """The operand's point, which counts only where all the conditions hold."""
    source, conditions = [], []
    for x, length, widths in zip(
        point, equation.operands[0].type.shape, equation.params["padding"]
    ):
        before, _, between = widths
        x = x.shifted(-before)
        if between:
            conditions.append((graph.remainder(x, between + 1), 1))
            x = graph.quotient(x, between + 1)
        if any(widths):
            conditions.append((x, length))
        source.append(x if length > 1 else ZERO)
    return tuple(source), conditions


def concat_sources(equation: Equation, point: Point) -> list[tuple[Atom, Point, Condition]]:
    """The operands that the point may lie in, each with its own point and the condition for it."""
    axis, start, sources = equation.params["axis"], 0, []
    for part in equation.operands:
        length, x = part.type.shape[axis], point[axis].shifted(-start)
        if possible([(x, length)]):
            inside = movement.replaced(point, axis, x if length > 1 else ZERO)
            sources.append((part, inside, (x, length)))
        start += length
    return sources


def reduced_point(point: Point, axes: Sequence[int], along: Point) -> Point:
    """A reduction's operand point: `along` on the reduced axes, and `point` on the others."""
    kept, reduced = iter(point), iter(along)
    return tuple(next(reduced if a in axes else kept) for a in range(len(point) + len(axes)))


def strided_source(producers: Mapping[Var, Equation], matrix: Var) -> tuple[Var, Layout]:
    """The furthest array behind a chain of views in which `matrix` lies with fixed strides."""
    graph, atom = IndexGraph(), matrix
    axes = [graph.variable(axis, (), length) for axis, length in enumerate(matrix.type.shape)]
    point = tuple(map(index_of, axes))
    while True:
        flat = graph.flatten(point, atom.type.shape)
        if all(term in axes and k > 0 for term, k in flat.terms):
            *batch, rows, columns = (dict(flat.terms).get(axis, 0) for axis in axes)
            found = atom, Layout(flat.constant, tuple(batch), rows, columns)
        equation = producers.get(atom)
        if not equation or equation.primitive not in VIEWS or type(equation.operands[0]) is not Var:
            return found
        atom, point = equation.operands[0], VIEWS[equation.primitive](graph, equation, point)


def _digits(extents: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """(extent, stride) pairs, with neighbours merged where they can be."""
    digits: list[tuple[int, int]] = []
    for extent, stride in zip(extents, strides):
        if digits and digits[-1][1] == extent * stride:
            digits[-1] = digits[-1][0] * extent, stride
        elif extent > 1:
            digits.append((extent, stride))
    return digits


def nested_source(producers: Mapping[Var, Equation], matrix: Var) -> tuple[Var, Layout] | None:
    """As `strided_source`, for a matrix whose rows or columns merge several axes of a view."""
    equation = producers.get(matrix)
    if not equation or equation.primitive is not movement.reshape:
        return None
    (view,) = equation.operands
    if type(view) is not Var or view.type.ndim < 2:
        return None
    source, layout = strided_source(producers, view)
    end, shape = view.type.ndim, view.type.shape
    parts: list[list[tuple[int, int]]] = []
    for length in matrix.type.shape[::-1]:
        start = next((i for i in range(end, -1, -1) if math.prod(shape[i:end]) == length), None)
        if start is None:
            return None
        parts.insert(0, _digits(shape[start:end], layout.strides[start:end]) or [(1, 0)])
        end = start
    *batch, rows, columns = parts
    if any(len(digits) > 1 for digits in batch) or len(rows) == len(columns) == 1:
        return None
    return source, Layout(
        layout.offset,
        tuple(digits[0][1] for digits in batch),
        rows[-1][1],
        columns[-1][1],
        outer_rows=tuple(rows[:-1]),
        outer_columns=tuple(columns[:-1]),
    )


def viewed(producers: Mapping[Var, Equation], atom: Atom) -> Iterator[Var]:
    """A variable, then what it is a view of, and so on, to a depth that keeps passes linear."""
    for _ in range(_DEEPEST_VIEW):
        if not isinstance(atom, Var):
            return
        yield atom
        if atom not in producers or producers[atom].primitive not in VIEWS:
            return
        atom = producers[atom].operands[0]

"""Following index maps: the point that a reduction reads, and the array behind a chain of views."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from functrace.core.program import Atom, Equation, Var
from functrace.core.types import ArrayType
from functrace.kernels.ir.affine import IndexGraph, Point, index_of
from functrace.kernels.ir.plan import Layout
from functrace.primitives import movement
from functrace.primitives.index_maps import operand_reads

_MAX_VIEW_DEPTH = 8


def reduced_point(point: Point, axes: Sequence[int], along: Point) -> Point:
    """A reduction's operand point: `along` on the reduced axes, and `point` on the others."""
    kept, reduced = iter(point), iter(along)
    return tuple(next(reduced if a in axes else kept) for a in range(len(point) + len(axes)))


def strided_source(producers: Mapping[Var, Equation], matrix: Var) -> tuple[Var, Layout]:
    """The furthest array behind a chain of views in which `matrix` lies with fixed strides."""
    chain, views = [matrix], []
    while (e := producers.get(chain[-1])) and e.primitive.is_view and type(e.operands[0]) is Var:
        chain.append(e.operands[0])
        views.append((e.primitive, e.operands[0].type, tuple(e.params.items())))
    depth, layout = _furthest_layout(matrix.type, tuple(views))
    return chain[depth], layout


@functools.lru_cache(256)  # layers repeat their views
def _furthest_layout(type: ArrayType, views: tuple[Any, ...]) -> tuple[int, Layout]:
    """Each view is a primitive, its operand's type and its parameters."""
    graph = IndexGraph()
    axes = [graph.variable(axis, (), length) for axis, length in enumerate(type.shape)]
    point = tuple(map(index_of, axes))
    for depth in range(len(views) + 1):
        flat = graph.flatten(point, type.shape)
        if all(term in axes and k > 0 for term, k in flat.terms):
            *batch, rows, columns = (dict(flat.terms).get(axis, 0) for axis in axes)
            found = depth, Layout(flat.constant, tuple(batch), rows, columns)
        for primitive, source, params in views[depth : depth + 1]:
            equation = Equation(primitive, (Var(source),), (Var(type),), dict(params), None)  # type: ignore[arg-type]
            type, (_, point, _) = source, operand_reads(graph, equation, point)[0]
    return found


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
    for _ in range(_MAX_VIEW_DEPTH):
        if not isinstance(atom, Var):
            return
        yield atom
        if atom not in producers or not producers[atom].primitive.is_view:
            return
        atom = producers[atom].operands[0]

"""From collectives over the named axes of a mesh to exchanges among the numbered members of a team.

All members run the same code, so a member's own place is data: one more input of the program.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.axes import NamedAxis, Pattern, Route
from functrace.core.meshes import AbstractMesh, Mesh, as_names
from functrace.core.program import Equation, Program
from functrace.core.tracing import bind_equation, interpret, trace_closed
from functrace.core.types import ArrayType, row_major_strides
from functrace.primitives.collectives import device_index, over_devices
from functrace.primitives.control import cond, scan, while_
from functrace.primitives.messages import exchange

# A device's place in the flattened mesh.
PLACE = ArrayType((), dtypes.int32)


def _among_members(
    pattern: Pattern, axis: NamedAxis, mesh: Mesh | AbstractMesh, members: Sequence[int]
) -> Pattern:
    names = as_names(axis.name)
    others = [name for name in mesh.axis_names if name not in names]
    order = np.argsort(mesh.position([*others, *names]), axis=None)
    lines = np.take(members, order).reshape(-1, axis.size).tolist()
    parts = pattern.groups or [range(axis.size)]
    groups = tuple(tuple(line[k] for k in part) for line in lines for part in parts)
    pairs = tuple((line[source], line[to]) for line in lines for source, to in pattern.pairs)
    is_everyone = groups == (tuple(range(mesh.size)),)
    return dataclasses.replace(pattern, groups=None if is_everyone else groups, pairs=pairs)


def _index(place: Array, axis: NamedAxis, mesh: Mesh | AbstractMesh) -> Array:
    strides = dict(zip(mesh.axis_names, row_major_strides(mesh.axis_sizes)))
    index: Any = 0
    for name in as_names(axis.name):
        index = index * mesh.shape[name] + place // strides[name] % mesh.shape[name]
    return index


def _is_collective(equation: Equation) -> bool:
    return equation.primitive in (over_devices, device_index)


def with_exchanges(
    program: Program, mesh: Mesh | AbstractMesh, members: Sequence[int], route: Route
) -> Program:
    """A simplified per-device program, made to take its `PLACE` first.

    `members` has the number in the team of the device at each place.
    """

    def converted(place: Array, *arguments: Array) -> list[Array]:
        def step(equation: Equation, operands: list[Array]) -> Sequence[Array]:
            primitive, params = equation.primitive, equation.params
            if primitive is device_index:
                return [_index(place, params["axis"], mesh)]
            if primitive is over_devices:
                pattern = _among_members(params["pattern"], params["axis"], mesh, members)
                return exchange(*operands, route=route, pattern=pattern, place=params["place"])
            if not any(body.has("collectives", _is_collective) for body in equation.bodies()):
                return bind_equation(equation, operands)
            if primitive not in (cond, scan, while_):  # a composite, which no back end could lower
                return interpret(_decomposed(equation), operands, step)
            params = equation.map_bodies(lambda body: with_exchanges(body, mesh, members, route))
            if primitive is cond:
                return cond(operands[0], place, *operands[1:], **params)
            return primitive(place, *operands, **params | {"fixed": params["fixed"] + 1})

        return interpret(program, arguments, step)

    return trace_closed(converted, [PLACE, *program.input_types])


def _decomposed(equation: Equation) -> Program:
    primitive = equation.primitive
    assert primitive.decompose
    parts = lambda *operands: primitive.listed(primitive.decompose(*operands, **equation.params))
    return trace_closed(parts, [x.type for x in equation.operands])

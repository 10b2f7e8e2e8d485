"""JAX's forms of batching rule, where the mapped axis of each value may lie anywhere."""

import functools
from collections.abc import Sequence
from typing import Any

from functrace._jax_compat.rule_tables import RuleTable, program_of
from functrace.core.conversion import as_array
from functrace.core.errors import located
from functrace.core.primitive import BATCH_RULES, Primitive, Rule
from functrace.core.types import ArrayType
from functrace.primitives.movement import move_axis
from functrace.transforms.batching.interpreter import Axis, evaluate_batched
from functrace.transforms.user_rules import with_axis

Place = int | None
not_mapped = None


def moveaxis(x: Any, source: int, destination: int) -> Any:
    return move_axis(as_array(x), source, destination)


def broadcast(x: Any, sz: int, axis: int, mesh_axis: Any = None) -> Any:
    """`x`, repeated `sz` times along a new axis."""
    return move_axis(Axis(sz).repeat(as_array(x)), 0, axis)


def bdim_at_front(x: Any, bdim: Place, size: int, mesh_axis: Any = None) -> Any:
    """`x` with its mapped axis first. If it has none, it is repeated `size` times."""
    return broadcast(x, size, 0) if bdim is None else moveaxis(x, bdim, 0)


def mapped_aval(size: int, axis: Place, aval: ArrayType) -> ArrayType:
    """The type of one slice along `axis`."""
    if axis is None:
        return aval
    shape = list(aval.shape)
    if shape.pop(axis) != size:
        raise ValueError(located(f"Axis {axis} of {aval} does not have the length {size}."))
    return aval.with_shape(shape)


def unmapped_aval(size: int, axis: Place, aval: ArrayType, mesh_axis: Any = None) -> ArrayType:
    """The type of `size` slices, stacked along `axis`."""
    return aval if axis is None else aval.with_shape((*aval.shape[:axis], size, *aval.shape[axis:]))


def is_vmappable(x: Any) -> bool:
    """Whether `x` is of a class with its own way of being mapped. None can be registered."""
    return False


def _size(operands: Sequence[Any], places: Sequence[Place]) -> int:
    return next(x.shape[place] for x, place in zip(operands, places) if place is not None)


def _install_fancy(primitive: Primitive, rule: Rule) -> None:
    BATCH_RULES[primitive] = with_axis(primitive, rule)


def _expose_fancy(primitive: Primitive, rule: Rule) -> Rule:
    def batch(axis: Any, operands: Sequence[Any], places: Sequence[Place], /, **params: Any) -> Any:
        flags = tuple(place is not None for place in places)
        pairs = zip(map(as_array, operands), places)
        moved = [x if place is None else move_axis(x, place, 0) for x, place in pairs]
        if any(flags):
            results, batched = rule(Axis(axis.size, axis.name), flags, *moved, **params)
        else:
            results = primitive.apply(moved, params)
            batched = [False] * len(results)
        return primitive.unlisted(results), primitive.unlisted([0 if b else None for b in batched])

    return batch


def _install_named(primitive: Primitive, rule: Rule) -> None:
    def batch(axis: Axis, /, *arguments: Any, **params: Any) -> Any:
        return rule(axis.size, axis.name, None, *arguments, **params)

    _install_fancy(primitive, batch)


def _expose_named(primitive: Primitive, rule: Rule) -> Rule:
    batch = _expose_fancy(primitive, rule)
    return lambda size, name, _, /, *rest, **params: batch(Axis(size, name), *rest, **params)


def _expose_plain(primitive: Primitive, rule: Rule) -> Rule:
    batch = _expose_fancy(primitive, rule)
    return lambda *arguments, **params: batch(Axis(_size(*arguments)), *arguments, **params)


def _batch_of(
    primitive: Primitive, axis: Axis, flags: Any, /, *operands: Any, **params: Any
) -> Any:
    types = [x.type.with_shape(x.shape[flag:]) for x, flag in zip(operands, flags)]
    return evaluate_batched(program_of(primitive, types, params), axis, operands, flags)


primitive_batchers = RuleTable(BATCH_RULES, Primitive.def_vmap, _expose_plain, _batch_of)
axis_primitive_batchers = RuleTable(BATCH_RULES, _install_named, _expose_named, _batch_of)
fancy_primitive_batchers = RuleTable(BATCH_RULES, _install_fancy, _expose_fancy, _batch_of)


def _mapped_first(primitive: Primitive, /, *operands: Any, **params: Any) -> Any:
    result = primitive.bind(*operands, **params)
    return result, primitive.unlisted([0] * len(primitive.listed(result)))


def _vectorized(primitive: Primitive, operands: Any, places: Any, /, **params: Any) -> Any:
    moved = map(functools.partial(bdim_at_front, size=_size(operands, places)), operands, places)
    return _mapped_first(primitive, *moved, **params)


def _broadcasting(primitive: Primitive, operands: Any, places: Any, /, **params: Any) -> Any:
    rank = max(x.ndim - (place is not None) for x, place in zip(operands, places))

    def aligned(x: Any, place: Place) -> Any:
        if not x.ndim:
            return x
        x = bdim_at_front(x, place, 1)
        return x.reshape(x.shape[0], *[1] * (rank + 1 - x.ndim), *x.shape[1:])

    return _mapped_first(primitive, *map(aligned, operands, places), **params)


def _reducing(primitive: Primitive, operands: Any, places: Any, /, axes: Any, **params: Any) -> Any:
    (x,), (place,) = operands, places
    shifted = tuple(axis + 1 for axis in axes)
    return _mapped_first(primitive, move_axis(x, place, 0), axes=shifted, **params)


def defvectorized(prim: Primitive) -> None:
    """Declare that a primitive acts on each element of operands that have one shape."""
    primitive_batchers[prim] = functools.partial(_vectorized, prim)


def defbroadcasting(prim: Primitive) -> None:
    """Declare that a primitive acts on each element, and broadcasts its operands."""
    primitive_batchers[prim] = functools.partial(_broadcasting, prim)


def defreducer(prim: Primitive) -> None:
    """Declare that a primitive reduces its one operand over the parameter `axes`."""
    primitive_batchers[prim] = functools.partial(_reducing, prim)

"""vmap of collectives: over their own axis they become array operations."""

from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.axes import NamedAxis, Pattern, bindings
from functrace.core.errors import user_source
from functrace.core.primitive import BATCH_RULES
from functrace.core.program import Equation, Program, Var
from functrace.core.types import ArrayType
from functrace.primitives import collectives
from functrace.primitives.movement import iota
from functrace.transforms.batching.interpreter import Axis
from functrace.transforms.flags import Flags


def axis_marks(rule: Program) -> tuple[Equation, ...]:
    """Unused equations for a custom function's body, which tell vmap of collectives in its rule."""
    index = ArrayType((), dtypes.int32)
    return tuple(
        Equation(collectives.slice_index, (), (Var(index),), {"axis": axis}, user_source())
        for axis in bindings.mapped
        if not axis.of_devices and Axis(axis.size, axis.name).is_used_in(rule)
    )


def _batch(
    mapped: Axis, batched: Flags, *operands: Array, axis: NamedAxis, pattern: Pattern, place: int
) -> Any:
    if not axis.world and not axis.of_devices and axis.name == mapped.name:
        pairs = zip(operands, batched)
        return zip(*(collectives.as_array_operation(*x, axis, pattern, place) for x in pairs))
    results: dict[int, Array] = {}
    for kind in False, True:
        some = {k: x for k, x in enumerate(operands) if batched[k] == kind}
        found = collectives.collective(list(some.values()), axis, pattern, place + kind)
        results.update(zip(some, found))
    return [results[k] for k in range(len(operands))], batched


def _batch_index(mapped: Axis, batched: Flags, *, axis: NamedAxis) -> tuple[list[Array], Flags]:
    return [iota(size=mapped.size, dtype=dtypes.int32)], (True,)


BATCH_RULES[collectives.over_slices] = BATCH_RULES[collectives.over_processes] = _batch
BATCH_RULES[collectives.over_devices] = _batch
BATCH_RULES[collectives.slice_index] = _batch_index

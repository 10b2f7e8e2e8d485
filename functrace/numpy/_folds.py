"""Recurrences along an array's first axis, in programs that do not grow with its length."""

from collections.abc import Callable
from typing import Any

from functrace.core.array import Array
from functrace.core.primitive import state
from functrace.primitives import control
from functrace.primitives.movement import stacked
from functrace.primitives.operators import cast
from functrace.transforms.staging import stage

MAX_UNROLLED = 16

Step = Callable[..., Array]
Kept = Callable[[Array], Array]


def compiled_fold(step: Step, start: Array, *sequences: Array, keep: Kept | None = None) -> Any:
    """The last `value = step(value, *slices)`; with `keep`, also that part of every value."""

    def advance(*operands: Array) -> list[Array]:
        value = cast(step(*operands), start.dtype, start.weak_type)
        return [value, keep(value)] if keep else [value]

    types = [start.type, *(x.type.with_shape(x.shape[1:]) for x in sequences)]
    body, captures, _ = stage(advance, types, "a loop along an array")
    layout = {"fixed": len(captures), "carries": 1, "length": len(sequences[0]), "reverse": False}
    results = control.scan(*captures, start, *sequences, body=body, **layout)
    return results if keep else results[0]


def fold(
    step: Step,
    start: Array,
    *sequences: Array,
    keep: Kept | None = None,
    unrolled: int = MAX_UNROLLED,
) -> Any:
    """As `compiled_fold`, but step by step outside a trace, or for at most `unrolled` steps."""
    length = len(sequences[0])
    if state.trace is not None and length > unrolled or keep and not length:
        return compiled_fold(step, start, *sequences, keep=keep)
    value, kept = start, []
    for slices in zip(*sequences):
        value = step(value, *slices)
        kept += [keep(value)] if keep else []
    return [value, stacked(kept)] if keep else value

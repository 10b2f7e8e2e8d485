"""Primitives that call Python from a program, compiled or not."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array, ConcreteArray
from functrace.core.devices import device_of
from functrace.core.primitive import Primitive
from functrace.core.tracing import trace_closed
from functrace.core.types import ArrayType
from functrace.primitives.control import cond
from functrace.primitives.pointwise import converted


def _call(
    xp: Any,
    *buffers: Any,
    function: Callable[..., Sequence[np.ndarray]],
    takes: Sequence[ArrayType],
    **params: Any,
) -> Sequence[np.ndarray]:
    device = device_of(xp)
    # Python may keep its arguments, and compiled code reuses the memory that they came in.
    copy: Callable[[Any], np.ndarray] = np.array if device.is_host else device.to_numpy
    arrays = [ConcreteArray(copy(x), type) for x, type in zip(buffers, takes, strict=True)]
    return device.left(function)(*arrays)


# `function` maps arrays of the types `takes` to new NumPy arrays of the types `gives`. It may be
# skipped if its results are unused, or run again. `vmap_method` says how to batch it.
callback = Primitive(
    "callback",
    infer=lambda *operands, function, takes, gives, vmap_method: gives,
    impl=_call,
    multiple_results=True,
)

# The same, but it runs once, in program order, and most often gives nothing.
effect = Primitive(
    "effect",
    infer=lambda *operands, function, takes, gives=(): gives,
    impl=_call,
    multiple_results=True,
    has_effects=True,
)


def _report(*operands: Array, function: Callable[..., Any]) -> list[Array]:
    return effect(*operands, function=function, takes=tuple(x.type for x in operands))


def _run_check(holds: Array, *operands: Array, function: Callable[..., Any], kind: str) -> Any:
    return [] if kind == "dormant" or holds else _report(*operands, function=function)


def _report_in_branch(
    holds: Array, *operands: Array, function: Callable[..., Any], kind: str
) -> list[Array]:
    if kind == "dormant":
        return []
    types = [x.type for x in operands]
    report = trace_closed(lambda *inputs: _report(*inputs, function=function), types)
    branches = report, trace_closed(lambda *inputs: [], types)
    return cond(converted(holds, dtypes.int32), *operands, branches=branches)


# Unless the first operand is true, an `effect` on the others, which raises. Compiled code tests the
# first by itself. By the `kind`, checkify decides whether to make it a value, leave it or drop it.
# A "dormant" one does nothing unless checkify makes it a value.
check = Primitive(
    "check",
    infer=lambda holds, *operands, function, kind: [],
    impl=_run_check,
    decompose=_report_in_branch,
    multiple_results=True,
    runs_programs=True,
    has_effects=True,
)

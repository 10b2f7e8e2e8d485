"""Asking which trace is in progress, and setting it aside."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from functrace._jax_compat.tracer_kinds import EAGER, find_top_trace
from functrace.core.axes import bindings
from functrace.core.conversion import is_array_like
from functrace.core.primitive import state
from functrace.core.tracing import Tracer, suspended, value_without_derivative


class OpaqueTraceState:
    """Equal to another that was taken in the same trace. It does not keep that trace alive."""

    def __init__(self, trace: Any) -> None:
        self._reference = weakref.ref(trace)
        self._hash = id(trace)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpaqueTraceState) and self._reference == other._reference

    def __hash__(self) -> int:
        return self._hash

    def __deepcopy__(self, memo: Any) -> "OpaqueTraceState":
        return self


def get_opaque_trace_state(convention: str | None = None) -> OpaqueTraceState:
    """A token by which a library notices that a mutable object has crossed a transform."""
    return OpaqueTraceState(find_top_trace(()))


def trace_state_clean() -> bool:
    """Whether no transform is tracing."""
    return state.trace is None and not bindings.mapped


def eval_context() -> contextlib.AbstractContextManager[None]:
    """Run operations at once, although a transform is tracing."""
    return suspended()


@contextlib.contextmanager
def take_current_trace() -> Iterator[Any]:
    """Set the trace in progress aside, and give it. `set_current_trace` puts it back."""
    current = state.trace or EAGER
    with suspended():
        yield current


@contextlib.contextmanager
def set_current_trace(trace: Any, check_leaks: bool = False) -> Iterator[None]:
    """Send operations to `trace`."""
    outer, state.trace = state.trace, None if trace is EAGER else trace
    try:
        yield
    finally:
        state.trace = outer


class TraceTag:
    """Marks the traces that belong to one use of a transform."""


def axis_names() -> list[Hashable]:
    """The names that enclosing calls of vmap bind, the innermost last."""
    return [axis.name for axis in bindings.mapped]


def nonempty_axis_env() -> bool:
    """Whether an enclosing vmap binds a name."""
    return bool(bindings.mapped)


def concrete_or_error(force: Callable[[Any], Any] | None, val: Any, context: str = "") -> Any:
    """`force(val)`, where a traced `val` must have a known value. That has no derivative."""
    if isinstance(val, Tracer):
        val = value_without_derivative(val, context or "concrete_or_error")
    return force(val) if force else val


def is_concrete(x: Any) -> bool:
    """Whether the value of `x` is known."""
    return not isinstance(x, Tracer) or x.to_concrete_value() is not None


def valid_jaxtype(x: Any) -> bool:
    """Whether `x` can be an operand."""
    dtype = getattr(x, "dtype", None)
    return is_array_like(x) and getattr(dtype, "kind", "f") not in "OSUMm"

"""Mutable arrays. No program has one: a `Ref` holds an ordinary array, which a write replaces.

A traced function that uses a ref from outside takes its contents as one more operand. If it writes
to it, it gives the last contents as one more result, which its transform then stores.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from functrace.core import trees
from functrace.core.array import Array
from functrace.core.errors import LeakedTracerError, located
from functrace.core.float0 import flatten_values
from functrace.core.primitive import state
from functrace.core.program import Var
from functrace.core.tracing import Input, Trace, Tracer
from functrace.core.tree_nodes import Rule, register
from functrace.core.types import ArrayType


class _Typed:
    inner_aval: ArrayType

    shape = property(lambda self: self.inner_aval.shape)
    dtype = property(lambda self: self.inner_aval.dtype)
    ndim = property(lambda self: self.inner_aval.ndim)
    size = property(lambda self: self.inner_aval.size)


@dataclass(frozen=True)
class AbstractRef(_Typed):
    """The type of a `Ref`. `inner_aval` is that of its contents."""

    inner_aval: ArrayType


class Ref(_Typed):
    """A mutable array, made by `new_ref`. Index it to read or to write: `ref[0] += ref[1]`."""

    # `functrace.ref` attaches these, as they bind primitives.
    __getitem__: Callable[..., Array]
    __setitem__: Callable[..., None]
    addupdate: Callable[..., None]

    def __init__(self, contents: Array, owner: Trace | None) -> None:
        self.inner_aval, self._owner = contents.type, owner
        self._contents: Array | None = contents

    @property
    def aval(self) -> AbstractRef:
        """Its type."""
        return AbstractRef(self.inner_aval)

    @property
    def sharding(self) -> Any:
        """That of its contents."""
        return read(self).sharding

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError(located("A scalar Ref has no len()."))
        return self.inner_aval.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        is_shown = self._contents is not None and self._owner is None and state.trace is None
        return f"Ref{repr(self._contents)[5:]}" if is_shown else f"Ref({self.inner_aval})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _remade, (read(self),)


def _remade(contents: Array) -> Ref:
    return Ref(contents, state.trace)


class RefUses:
    """What one traced function did to the refs from outside it.

    With `has_values` it runs only once, so that Python code may look at their contents.
    """

    def __init__(self, has_values: bool = False) -> None:
        self.has_values, self.writes = has_values, 0
        self.outer: Trace | None = None
        self.initial: dict[Ref, Array] = {}  # for each of its last inputs
        self.current: dict[Ref, Array] = {}
        self.written: dict[Ref, None] = {}  # for each of its last outputs

    @contextlib.contextmanager
    def within(self, trace: Trace) -> Iterator[None]:
        self.outer, _USES[trace] = state.trace, self
        try:
            yield
        finally:
            self.outer, self.current = None, {}
            del _USES[trace]

    def final(self) -> list[Array]:
        return [self.current[ref] for ref in self.written]

    def commit(self, results: Sequence[Array]) -> list[Array]:
        """Store the last of a call's results in the refs that it wrote, and return the others."""
        count = len(results) - len(self.written)
        for ref, x in zip(self.written, results[count:]):
            write(ref, x)
        return list(results[:count])


_USES: dict[Trace, RefUses] = {}


def _uses_in(trace: Trace | None) -> RefUses:
    if trace is None:
        problem = "A Ref that was made under a transform is used after it."
        raise LeakedTracerError(located(problem, "Return its contents, with ref.freeze."))
    if trace not in _USES:
        problem = f"A Ref from outside cannot be used within {trace.name}."
        raise NotImplementedError(located(problem, "Read it before, and write it afterwards."))
    return _USES[trace]


def _contents(ref: Ref, trace: Trace | None) -> Array:
    if ref._contents is None:
        raise ValueError(located("This Ref has been frozen or freed, or is being mapped over."))
    if ref._owner is trace:
        return _unshared(ref._contents)
    uses = _uses_in(trace)
    if ref not in uses.current:
        assert trace
        outside = uses.initial[ref] = _contents(ref, uses.outer)
        var = Var(ref.inner_aval)
        trace.inputs[var] = Input(var.type, outside if uses.has_values else None, like=outside)
        uses.current[ref] = Tracer(trace, var)
    return uses.current[ref]


def _unshared(x: Array) -> Array:
    """A jitted function is donated the ref's own array object, so no one else may hold that."""
    return copy.copy(x)


def read(ref: Ref) -> Array:
    return _contents(ref, state.trace)


def lend(ref: Ref) -> Array:
    """The contents, for a call that may overwrite them, and whose result will replace them."""
    x = read(ref)
    return ref._contents if state.trace is None and ref._contents is not None else x


def write(ref: Ref, x: Array) -> None:
    if ref._owner is state.trace:
        ref._contents = _unshared(x)
        return
    read(ref)  # it becomes an operand too, for a branch or a loop that leaves it as it is
    uses = _uses_in(state.trace)
    uses.current[ref], uses.written[ref], uses.writes = x, None, uses.writes + 1


def invalidate(ref: Ref) -> Array:
    if ref._owner is not state.trace:
        raise ValueError(located("A Ref can be frozen or freed only at the level that made it."))
    contents, ref._contents = read(ref), None
    return contents


def require_distinct(refs: Sequence[Ref]) -> None:
    if len(set(refs)) < len(refs):
        raise ValueError(located("A function was given one Ref twice, or one that it closes over."))


def with_ref_arguments(function: Callable[..., Any], places: Sequence[int]) -> Callable[..., Any]:
    """`function` of flat arguments, which gets a new ref for each of those at `places`.

    It returns a pair: its result, and by place the contents of those refs that it writes.
    """

    def call(*inputs: Any) -> tuple[Any, dict[int, Array]]:
        refs = {place: Ref(inputs[place], state.trace) for place in places}
        result = function(*(refs.get(place, x) for place, x in enumerate(inputs)))
        last = {place: read(ref) for place, ref in refs.items()}
        return result, {place: x for place, x in last.items() if x is not inputs[place]}

    return call


@contextlib.contextmanager
def sliced(leaves: Sequence[Any], places: Sequence[int]) -> Iterator[list[Any]]:
    """`leaves`, with the contents of the refs at `places`, which are meanwhile out of use."""
    require_distinct(refs := [leaves[place] for place in places])
    contents = [read(x) if place in places else x for place, x in enumerate(leaves)]
    kept = [ref._contents for ref in refs]
    for ref in refs:
        ref._contents = None
    try:
        yield contents
    finally:
        for ref, x in zip(refs, kept):
            ref._contents = x


@dataclass(frozen=True)
class _Held:
    """A node without children, which takes a ref into a traced function as it is."""

    ref: Ref


register(_Held, Rule(lambda node: ((), node.ref), lambda ref, _: ref))


def flatten_arguments(tree: Any) -> tuple[list[Any], trees.Tree]:
    """`flatten_values`, with any refs kept in the structure."""
    leaves, structure = flatten_values(tree)
    if Ref not in map(type, leaves):
        return leaves, structure
    return flatten_values(trees.map_leaves(lambda x: _Held(x) if type(x) is Ref else x, tree))

"""The variance of an array that is being traced, which `typeof` shows inside shard_map.

Types do not hold this. It is found when asked for, from the equations that made the array.
"""

import dataclasses
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from functrace.core.array import Array
from functrace.core.constraints import assigned, refuse_cotangent_of_terms
from functrace.core.program import Atom
from functrace.core.shardings import NamedSharding
from functrace.core.tracing import Input, Trace, Tracer
from functrace.transforms.sharding.variance import (
    Variance,
    of_results,
    unreduced_in,
    unreduced_names,
)

# A member of the variance of what comes from an input whose caller is not known.
UNKNOWN = object()


@dataclasses.dataclass(frozen=True, kw_only=True)
class ManualAxisType:
    """The axes that shard_map has mapped, along which a value may differ between devices.

    An `unreduced` or `reduced` value counts as `varying` there, so those two sets stay empty.
    """

    varying: frozenset[Hashable] = frozenset()
    unreduced: frozenset[Hashable] = frozenset()
    reduced: frozenset[Hashable] = frozenset()


@dataclasses.dataclass
class _Progress:
    known: dict[Atom, Variance] = dataclasses.field(default_factory=dict)
    equations: int = 0


_found: "weakref.WeakKeyDictionary[Trace, _Progress]" = weakref.WeakKeyDictionary()


def _of_input(given: Input) -> Variance:
    if given.variance is not None:
        return given.variance
    outer = given.like if given.link is None else given.link
    return frozenset([UNKNOWN]) if outer is None else variance_of(outer)


def variance_of(x: Any) -> Variance:
    """That of an array or a `ShapeDtypeStruct`."""
    if not isinstance(x, Tracer) or not x.owner.active:
        own = assigned(x) if isinstance(x, Array) else getattr(x, "sharding", None)
        return unreduced_in(own.spec) if isinstance(own, NamedSharding) else frozenset()
    trace, progress = x.owner, _found.setdefault(x.owner, _Progress())
    known = progress.known

    def of_atom(atom: Any) -> Variance:
        if atom in trace.captures and atom not in known:
            known[atom] = variance_of(trace.captures[atom])
        if atom in trace.inputs and atom not in known:
            known[atom] = _of_input(trace.inputs[atom])
        return known.get(atom, frozenset())

    for equation in trace.equations[progress.equations :]:
        known.update(
            zip(equation.results, of_results(equation, [*map(of_atom, equation.operands)]))
        )
    progress.equations = len(trace.equations)
    return of_atom(x.variable)


def require_no_terms(primals: Sequence[Array]) -> None:
    """Raise if one of these arguments of reverse mode is `unreduced`."""
    if any(unreduced_names(variance_of(x)) for x in primals):
        refuse_cotangent_of_terms()

"""How an array lies along the explicit axes of its mesh, which `typeof` shows while tracing.

Types do not hold this. It is found when asked for, by partitioning one at a time the equations that
made the array.
"""

import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from functrace.core.array import Array
from functrace.core.axes import checked_axes
from functrace.core.constraints import assigned, sharding_constraint
from functrace.core.devices import load
from functrace.core.errors import located
from functrace.core.meshes import NO_MESH, AbstractMesh, mesh_context
from functrace.core.partition_spec import PartitionSpec
from functrace.core.program import Atom, Equation, Program, Var, needed_equations
from functrace.core.refs import Ref
from functrace.core.shardings import NamedSharding
from functrace.core.tracing import Input, Trace, Tracer
from functrace.core.types import ArrayType
from functrace.transforms.abstract import leaf_type
from functrace.transforms.sharding.one_mesh import meshes_in, on_mesh, translated
from functrace.transforms.sharding.traced_variance import UNKNOWN, ManualAxisType, variance_of
from functrace.transforms.sharding.variance import (
    Variance,
    named_by,
    unreduced_names,
    without_corrections,
    without_unreduced,
)

Spec = PartitionSpec | None  # None if unknown, as for an operand of shard_map's body
_REPLICATED = PartitionSpec()
_found: "weakref.WeakKeyDictionary[Trace, dict[Any, dict[Atom, Spec]]]"
_found = weakref.WeakKeyDictionary()


def has_explicit_axes(mesh: Any) -> bool:
    return any(mesh.shape[name] > 1 for name in mesh.explicit_axes)


def _explicit_part(spec: PartitionSpec, mesh: AbstractMesh) -> PartitionSpec:
    kept = [[x for x in names if x in mesh.explicit_axes] for names in spec.names_by_axis()]
    return PartitionSpec(*kept) if any(kept) else _REPLICATED


def _spec_of(sharding: Any, mesh: AbstractMesh) -> PartitionSpec:
    if not isinstance(sharding, NamedSharding) or sharding.mesh.size != mesh.size:
        return _REPLICATED
    return _explicit_part(translated(sharding.spec, sharding.mesh, mesh) or _REPLICATED, mesh)


def _partitioned(equation: Equation, specs: Sequence[Any], mesh: AbstractMesh) -> Sequence[Spec]:
    given = {x: spec for x, spec in zip(equation.operands, specs) if type(x) is Var}
    program = Program(tuple(given), (equation.without_effects(),), equation.results)
    if not any(given.values()) and not meshes_in(program):
        return [_REPLICATED] * len(equation.results)
    whole = on_mesh(without_corrections(program), mesh)
    partition = load("functrace.transforms.sharding.partition:partition")
    return [_explicit_part(x, mesh) for x in partition(whole, mesh, list(given.values())).outputs]


def _of_results(equation: Equation, specs: Sequence[Spec], mesh: AbstractMesh) -> Sequence[Spec]:
    if equation.primitive is sharding_constraint:
        return [_spec_of(equation.params["sharding"], mesh)]
    if any(spec is None for spec in specs):
        return [None if x.type.ndim else _REPLICATED for x in equation.results]
    if equation.primitive.pointwise and len(split := {*filter(None, specs)}) == 1:
        ranks = {x.type.ndim for x, spec in zip(equation.operands, specs) if spec}
        if ranks == {equation.results[0].type.ndim}:  # by far the commonest case
            return list(split)
    return _partitioned(equation, specs, mesh)


def _of_input(given: Input, mesh: AbstractMesh) -> Spec:
    outer = given.like if given.link is None else given.link
    if outer is None or (spec := explicit_spec(outer, mesh)) is None:
        return None
    last = spec.names_by_axis()[outer.ndim - given.type.ndim :]
    return _explicit_part(PartitionSpec(*last), mesh)


def explicit_spec(x: Any, mesh: AbstractMesh) -> Spec:
    """The explicit axes of `mesh` that split each axis of `x`."""
    if not isinstance(x, Tracer) or not x.owner.active or not x.ndim:
        return _spec_of(assigned(x) if isinstance(x, Array) else getattr(x, "sharding", None), mesh)
    trace, known = x.owner, _found.setdefault(x.owner, {}).setdefault(mesh, {})

    def of_atom(atom: Atom) -> Spec:
        if type(atom) is not Var or not atom.type.ndim:
            return _REPLICATED
        if atom not in known:
            if atom in trace.captures:
                known[atom] = explicit_spec(trace.captures[atom], mesh)
            else:
                known[atom] = _of_input(trace.inputs[atom], mesh)
        return known[atom]

    if x.variable not in known:
        new = [e for e in trace.equations if e.results and e.results[0] not in known]
        for equation in needed_equations(new, [x.variable], effects=False)[0]:
            specs = _of_results(equation, list(map(of_atom, equation.operands)), mesh)
            known.update(zip(equation.results, specs))
    return of_atom(x.variable)


def _sharding_in_type(x: Any) -> NamedSharding | None:
    """None unless an explicit axis splits `x`."""
    own = assigned(x) if isinstance(x, Array) else getattr(x, "sharding", None)
    if (context := mesh_context()) is NO_MESH and own is None:
        return None
    mesh = context.abstract
    mesh = own.mesh.abstract_mesh if mesh.empty and isinstance(own, NamedSharding) else mesh
    if not has_explicit_axes(mesh) or not (spec := explicit_spec(x, mesh)):
        return None
    return NamedSharding(mesh, spec + [None] * (len(x.shape) - len(spec)))


class _ShardedType(ArrayType):
    """What `typeof` shows. No array or variable has it as its `type`."""

    __slots__ = ("_own", "_variance")
    _own: NamedSharding | None
    _variance: Variance

    @property
    def sharding(self) -> Any:
        return self._own or super().sharding

    @property
    def manual_axis_type(self) -> ManualAxisType:
        if UNKNOWN in self._variance:
            problem = f"Along which mesh axes this {self} varies is not known in this function."
            raise NotImplementedError(located(problem, "Ask outside it, or name the axes."))
        return ManualAxisType(varying=self._variance)

    def __repr__(self) -> str:
        pairs = zip(self.shape, self.sharding.spec.names_by_axis())
        lengths = (f"{length}{_shown(names)}" for length, names in pairs)
        return f"{self.dtype.name}[{','.join(lengths)}]"


def _shown(names: Sequence[Hashable]) -> str:
    listed = ",".join(map(str, names))
    return f"@({listed})" if len(names) > 1 else f"@{listed}" if names else ""


@functools.lru_cache(maxsize=4096)
def _sharded_type(
    plain: ArrayType, sharding: NamedSharding | None, variance: Variance
) -> ArrayType:
    type = object.__new__(_ShardedType)
    for name in {*ArrayType.__slots__} - {"__weakref__"}:
        setattr(type, name, getattr(plain, name))
    type._own, type._variance = sharding, variance
    return type


def _varying(x: Any) -> Variance:
    if isinstance(x, _ShardedType):
        return x._variance
    return without_unreduced(variance_of(x))


def typeof(x: Any) -> ArrayType:
    """The type of an array, a scalar, or anything else that has a shape and a dtype.

    It has the attributes `shape`, `dtype` and `weak_type`, and a `sharding` that names the explicit
    axes of the mesh that split the array. Inside `shard_map`, `mat.varying` (or `vma`) is the set
    of mapped axes along which the array may differ between devices.

    >>> ft.typeof(jnp.zeros((2, 3)))
    float32[2, 3]
    """
    if type(x) is Ref:
        return x.aval  # type: ignore[return-value]
    plain = leaf_type(x)
    sharding = _sharding_in_type(x) if plain.ndim else None
    variance = _varying(x) if checked_axes() else frozenset()
    return _sharded_type(plain, sharding, variance) if sharding or variance else plain


def input_shardings(leaves: Sequence[Any]) -> tuple[NamedSharding | None, ...]:
    """Constraints that give a jitted function's arguments their types; none without such axes."""
    mesh = mesh_context().abstract
    if mesh.empty:
        placed = (own for x in leaves if isinstance(own := assigned(x), NamedSharding))
        mesh = next((x.mesh.abstract_mesh for x in placed), mesh)
    if not has_explicit_axes(mesh) or mesh.manual_axes:
        return ()

    def constraint(x: Any) -> NamedSharding | None:
        if not (rank := len(getattr(x, "shape", ()))) or (spec := explicit_spec(x, mesh)) is None:
            return None
        if not isinstance(x, Tracer) and isinstance(own := assigned(x), NamedSharding):
            return own
        entries = [names or PartitionSpec.UNCONSTRAINED for names in spec.names_by_axis()]
        free = [PartitionSpec.UNCONSTRAINED] * (rank - len(entries))
        terms = {*unreduced_names(variance_of(x))} - named_by(spec)
        stated = PartitionSpec(*entries, *free, unreduced=terms)
        return NamedSharding(mesh, stated)

    return tuple(map(constraint, leaves))

"""Along which mesh axes each value in the body of a shard_map may differ between devices.

Outside a body, a variance has only the axes along which a value was declared `Unreduced`.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from functrace.core.array import Array
from functrace.core.axes import Pattern, joint_axis
from functrace.core.meshes import as_names
from functrace.core.partition_spec import PartitionSpec
from functrace.core.program import Atom, Equation, Program
from functrace.core.tracing import bind_equation, interpret, trace_closed
from functrace.primitives import replicas
from functrace.primitives.barrier import barrier
from functrace.primitives.calls import CALLS
from functrace.primitives.collectives import collective, device_index, over_devices
from functrace.primitives.control import cond, scan, while_
from functrace.primitives.messages import REDUCTIONS
from functrace.primitives.sharding import shard_map, sharding_constraint
from functrace.primitives.transfer import transfer

Variance = frozenset[Hashable]
_INVARIANT: Variance = frozenset()
_COLLECTIVES = over_devices, device_index
_MARKS = replicas.correction, replicas.varying


class Unreduced(NamedTuple):
    """An array holds the whole sum all the same, but shard_map must hand it out as terms."""

    name: Hashable


def unreduced_in(spec: PartitionSpec) -> Variance:
    return frozenset(map(Unreduced, spec.unreduced))


def unreduced_names(variance: Variance) -> list[Hashable]:
    return [x.name for x in variance if isinstance(x, Unreduced)]


def without_unreduced(variance: Variance) -> Variance:
    return frozenset(x for x in variance if not isinstance(x, Unreduced))


def named_by(spec: PartitionSpec) -> Variance:
    return frozenset(sum(spec.names_by_axis(), ()))


def named_in(program: Program) -> Variance:
    """The mesh axes that its collectives name, or may come to name."""

    def of_equation(equation: Equation) -> Variance:
        axes = equation.params["axes"] if equation.primitive in _MARKS else ()
        axes = [equation.params["axis"]] if equation.primitive in _COLLECTIVES else axes
        own = frozenset(name for axis in axes for name in as_names(axis.name))
        return own.union(*map(named_in, equation.bodies()))

    return program.derive(
        "named axes", lambda: _INVARIANT.union(*map(of_equation, program.equations))
    )


def variances(program: Program, inputs: Sequence[Variance]) -> dict[Atom, Variance]:
    """That of each variable of `program`."""

    def find() -> dict[Atom, Variance]:
        known: dict[Atom, Variance] = dict(zip(program.inputs, inputs, strict=True))
        for equation in program.equations:
            given = [known.get(x, _INVARIANT) for x in equation.operands]
            known.update(zip(equation.results, of_results(equation, given), strict=True))
        return known

    return program.derive(("variances", tuple(inputs)), find)


def of_outputs(program: Program, inputs: Sequence[Variance]) -> list[Variance]:
    known = variances(program, inputs)
    return [known.get(x, _INVARIANT) for x in program.outputs]


def _of_body_inputs(equation: Equation, given: list[Variance]) -> list[Variance]:
    primitive, params = equation.primitive, equation.params
    if primitive is shard_map:
        return [without_unreduced(x) | named_by(y) for x, y in zip(given, params["in_specs"])]
    if primitive is cond:
        return given[1:]
    if primitive not in (scan, while_):
        return given
    first = params["fixed"]
    last = first + params.get("carries", len(given) - first)
    while True:  # a carry varies if any iteration makes it, or if the number of iterations does
        trips = of_outputs(params["test"], given)[0] if primitive is while_ else _INVARIANT
        pairs = zip(given[first:last], of_outputs(params["body"], given))
        grown = [*given[:first], *(old | new | trips for old, new in pairs), *given[last:]]
        if grown == given:
            return given
        given = grown


def _passed_through(branch: Program) -> list[Any]:
    """For each output, what is equal in two branches only if they give the same value."""
    places: dict[Atom, Any] = {var: place for place, var in enumerate(branch.inputs)}
    return [places.get(x, x) for x in branch.outputs]


def of_results(equation: Equation, given: list[Variance]) -> list[Variance]:
    primitive, params = equation.primitive, equation.params
    if primitive is device_index:
        return [frozenset(as_names(params["axis"].name))]
    if primitive is over_devices:
        names, pattern = frozenset(as_names(params["axis"].name)), params["pattern"]
        is_shared = (pattern.op in REDUCTIONS or pattern.role == "replicas") and not pattern.groups
        return [x - names if is_shared else x | names for x in given]
    if primitive in _MARKS:
        names = frozenset(axis.name for axis in params["axes"])
        if primitive is replicas.varying:
            return [given[0] | names]
        return [given[0] - names | given[1] if params["op"] == "sum" else given[0]]
    if primitive is sharding_constraint:
        return [without_unreduced(given[0]) | unreduced_in(params["sharding"].spec)]
    if primitive is transfer:
        return given[:1]
    if primitive is barrier:
        return given
    if primitive not in CALLS and primitive not in (shard_map, cond, scan, while_):
        return [_INVARIANT.union(*given)] * len(equation.results)
    inner = _of_body_inputs(equation, given)
    if primitive is cond:
        cases = [of_outputs(branch, inner) for branch in params["branches"]]
        passed = zip(*map(_passed_through, params["branches"]))
        by_index = [_INVARIANT if len({*places}) == 1 else given[0] for places in passed]
        return [own.union(*column) for own, column in zip(by_index, zip(*cases))]
    results = of_outputs(params["body"], inner)
    if primitive in (scan, while_):
        carries = inner[params["fixed"] :][: params.get("carries")]
        return [*carries, *results[len(carries) :]]
    return [x.difference(params["axes"]) for x in results] if primitive is shard_map else results


def _corrected(x: Array, like: Variance, op: str, axes: Sequence[Any]) -> Array:
    shared = [axis for axis in axes if axis.name not in like]
    if not shared:
        return x
    axis = joint_axis(shared)
    return collective([x], axis, Pattern("sum"))[0] if op == "sum" else x / axis.size


def without_corrections(program: Program, inputs: Sequence[Variance] | None = None) -> Program:
    """`program` with collectives for the corrections of `primitives.replicas`, and no pvary."""
    marks = *_MARKS, replicas.varying_as
    if not program.has("marks", lambda equation: equation.primitive in marks):
        return program
    inputs = [_INVARIANT] * len(program.inputs) if inputs is None else inputs
    known = variances(program, inputs)

    def step(equation: Equation, operands: list[Array]) -> Sequence[Array]:
        given = [known.get(x, _INVARIANT) for x in equation.operands]
        if equation.primitive is replicas.correction:
            return [_corrected(operands[0], given[1], **equation.params)]
        if equation.primitive in marks:
            return operands[:1]
        if any(equation.bodies()):
            inner = _of_body_inputs(equation, given)
            # A program with other inputs serves only a derivative rule, and those have all run.
            fits = lambda body: len(body.inputs) == len(inner)
            resolve = lambda body: without_corrections(body, inner) if fits(body) else body
            equation = equation._replace(params=equation.map_bodies(resolve))
        return bind_equation(equation, operands)

    resolved = lambda *arguments: interpret(program, arguments, step)
    return program.derive(
        ("corrected", tuple(inputs)), lambda: trace_closed(resolved, program.input_types)
    )

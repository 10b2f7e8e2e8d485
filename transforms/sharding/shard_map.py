"""The derivative and batching rules of shard_map: transform the body, and find the new specs."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from functrace.core.array import Array
from functrace.core.axes import NamedAxis, Pattern, joint_axis
from functrace.core.partition_spec import PartitionSpec
from functrace.core.primitive import (
    BATCH_RULES,
    JVP_RULES,
    PARTIAL_EVAL_RULES,
    TRANSPOSE_RULES,
    Linear,
)
from functrace.core.program import Equation, Program, Var
from functrace.core.shardings import NamedSharding
from functrace.core.tracing import interpret, trace_closed
from functrace.primitives.collectives import collective
from functrace.primitives.movement import reshaped
from functrace.primitives.sharding import Specs, shard_map, sharding_constraint, whole_type
from functrace.transforms.autodiff.jvp import Tangents, jvp_program
from functrace.transforms.autodiff.partial_eval import Halves, partial_eval
from functrace.transforms.autodiff.transpose import transpose_program
from functrace.transforms.batching.interpreter import Axis, batch_program
from functrace.transforms.flags import Flags, flagged, negated, presence, present, spread
from functrace.transforms.sharding.variance import named_by, named_in, of_outputs


def _repeated_along(spec: PartitionSpec, mesh: Any, axes: Sequence[Hashable]) -> NamedAxis:
    """The mapped axes that `spec` leaves out, as one."""
    names = [name for name in axes if name not in named_by(spec)]
    return joint_axis([NamedAxis(name, mesh.shape[name], of_devices=True) for name in names])


def _jvp(
    primals: Sequence[Array],
    tangents: Tangents,
    *,
    body: Program,
    in_specs: Specs,
    out_specs: Specs,
    **params: Any,
) -> Any:
    both, nonzero = jvp_program(body, presence(tangents))
    params["in_specs"] = (*in_specs, *flagged(in_specs, presence(tangents)))
    params["out_specs"] = (*out_specs, *flagged(out_specs, nonzero))
    results = shard_map(*primals, *present(tangents), body=both, **params)
    return results[: len(nonzero)], spread(results[len(nonzero) :], nonzero)


def _adapted(
    program: Program, function: Callable[..., Sequence[Array]], types: Any, key: Any
) -> Program:
    return program.derive(key, lambda: trace_closed(function, types))


def _partial_eval(equation: Equation, unknown: Flags) -> Halves:
    """A residual that is an operand is passed on. Each other gets an axis over the devices."""
    params, known = equation.params, negated(unknown)
    halves = partial_eval(params["body"], unknown)
    early, late, count = halves.known, halves.unknown, len(halves.known_outputs)
    operands, in_specs = flagged(equation.operands, known), flagged(params["in_specs"], known)
    given = dict(zip(early.inputs, zip(operands, in_specs)))
    is_made = tuple(x not in given for x in halves.residuals)
    made = flagged(halves.residuals, is_made)
    differing = flagged(of_outputs(early, list(map(named_by, in_specs)))[count:], is_made)
    specs = [PartitionSpec([name for name in params["axes"] if name in x]) for x in differing]
    stacked = [x.type.with_shape((1, *x.type.shape)) for x in made]
    saved = [Var(whole_type(type, params["mesh"], spec)) for type, spec in zip(stacked, specs)]
    given.update(zip(made, zip(saved, specs)))

    def saving(*inputs: Array) -> list[Array]:
        results = interpret(early, inputs)
        pairs = zip(flagged(results[count:], is_made), stacked)
        return [*results[:count], *(reshaped(x, type.shape) for x, type in pairs)]

    def restoring(*inputs: Array) -> list[Array]:
        return interpret(late, [reshaped(x, t.shape) for x, t in zip(inputs, late.input_types)])

    is_early = negated(halves.unknown_outputs)
    first = equation.rebound(
        operands,
        [*flagged(equation.results, is_early), *saved],
        body=_adapted(early, saving, early.input_types, "saving shards"),
        in_specs=tuple(in_specs),
        out_specs=(*flagged(params["out_specs"], is_early), *specs),
    )
    lifted = dict(zip(made, stacked))
    types = [lifted.get(x, x.type) for x in late.inputs]
    second = equation.rebound(
        [*(given[x][0] for x in halves.residuals), *flagged(equation.operands, unknown)],
        flagged(equation.results, halves.unknown_outputs),
        body=_adapted(late, restoring, types, "restoring shards"),
        in_specs=(*(given[x][1] for x in halves.residuals), *flagged(params["in_specs"], unknown)),
        out_specs=tuple(flagged(params["out_specs"], halves.unknown_outputs)),
    )
    return [first], [second]


def _transpose(
    cotangents: Tangents,
    *operands: Any,
    body: Program,
    in_specs: Specs,
    out_specs: Specs,
    **params: Any,
) -> Tangents:
    """Devices that repeat a result share its cotangent, and those that repeat an operand add."""
    linear = tuple(isinstance(x, Linear) for x in operands)
    backward, nonzero = transpose_program(body, linear, presence(cotangents))
    known, seeds = flagged(operands, negated(linear)), flagged(out_specs, presence(cotangents))
    wanted = tuple(flagged(in_specs, nonzero))
    counts = tuple(_repeated_along(spec, **params).size for spec in seeds)
    sums = tuple(_repeated_along(spec, **params) for spec in wanted)

    def shared(*inputs: Array) -> list[Array]:
        shares = [x if n == 1 else x / n for x, n in zip(inputs[len(known) :], counts)]
        results = interpret(backward, [*inputs[: len(known)], *shares])
        for axis in dict.fromkeys(sums):
            places = [place for place, own in enumerate(sums) if own == axis and axis.size > 1]
            totals = collective([results[place] for place in places], axis, Pattern("sum"))
            for place, total in zip(places, totals):
                results[place] = total
        return results

    params = params | {
        "body": _adapted(backward, shared, backward.input_types, ("shared", counts, sums)),
        "in_specs": (*flagged(in_specs, negated(linear)), *seeds),
        "out_specs": wanted,
    }
    return spread(shard_map(*known, *present(cotangents), **params), nonzero)


def _batch(
    axis: Axis,
    batched: Flags,
    *operands: Array,
    body: Program,
    in_specs: Specs,
    out_specs: Specs,
    **params: Any,
) -> Any:
    mesh, used = params["mesh"], named_in(body).union(*map(named_by, (*in_specs, *out_specs)))
    names = [name for name in axis.mesh_axes if name in params["axes"] and name not in used]
    count = math.prod(mesh.shape[name] for name in names)
    if axis.size % count or axis.is_used_in(body):  # each device then maps the whole axis
        names, count = [], 1
    mapped, flags = batch_program(body, Axis(axis.size // count, axis.name), batched)
    shifted = lambda spec, flag: PartitionSpec(names) + spec if flag else spec
    params["in_specs"] = tuple(map(shifted, in_specs, batched))
    params["out_specs"] = tuple(map(shifted, out_specs, flags))
    return shard_map(*operands, body=mapped, **params), flags


def _batch_constraint(axis: Axis, batched: Flags, x: Array, *, sharding: NamedSharding) -> Any:
    free = {*sharding.mesh.axis_names} - named_by(sharding.spec)
    names = [name for name in axis.mesh_axes if name in free]
    divides = axis.size % math.prod(sharding.mesh.shape[name] for name in names) == 0
    first = PartitionSpec(names if names and divides else PartitionSpec.UNCONSTRAINED)
    return [sharding_constraint(x, sharding=sharding.update(spec=first + sharding.spec))], batched


BATCH_RULES[sharding_constraint] = _batch_constraint
JVP_RULES[shard_map], PARTIAL_EVAL_RULES[shard_map] = _jvp, _partial_eval
TRANSPOSE_RULES[shard_map], BATCH_RULES[shard_map] = _transpose, _batch

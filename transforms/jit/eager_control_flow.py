"""Outside jit, a loop or a branch still runs as compiled code: as a program of one equation.

Its functions are traced at every call, since only that shows whether what they close over has
changed. Calls that trace to the same equations then share one program, and so one executable.
"""

import contextlib
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from functrace.core import nans, timeline
from functrace.core.array import Array, ConcreteArray, common_device, to_device
from functrace.core.axes import NCCL_LINK, Route
from functrace.core.devices import Device
from functrace.core.errors import located
from functrace.core.primitive import EAGER_RULES, Primitive
from functrace.core.program import Program
from functrace.core.settings import config
from functrace.core.structural_keys import parameters_key
from functrace.core.tracing import interpret, trace_closed
from functrace.primitives.calls import compiled_call
from functrace.primitives.control import cond, scan, while_
from functrace.primitives.messages import exchange
from functrace.primitives.sharding import shard_map
from functrace.transforms.jit.compile import executable_for
from functrace.transforms.jit.recompile_warnings import watch_constants
from functrace.transforms.jit.sharded import mesh_executable, needs_mesh


@dataclass(frozen=True)
class _Call:
    primitive: Primitive
    types: tuple[Any, ...]
    structure: Hashable
    params: Mapping[str, Any] = field(compare=False)


def _program_for(call: _Call) -> Program:
    program = trace_closed(
        lambda *operands: call.primitive.apply(operands, call.params), call.types
    )
    watch_constants(call.primitive.name, program, "functrace.lax._control_flow")
    return program


# One operation is small, and a device with no array module needs a program for each.
_loop_for, _operation_for = (functools.lru_cache(size)(_program_for) for size in (128, 4096))


def _one_equation(primitive: Primitive, operands: Sequence[Array], params: Any) -> Program:
    types = tuple(x.type for x in operands)
    find = _loop_for if primitive.runs_programs else _operation_for
    return find(_Call(primitive, types, parameters_key(primitive, params), params))


def _run_call(*operands: ConcreteArray, body: Program, name: str) -> Sequence[Array]:
    placed: Sequence[ConcreteArray] = operands
    if not (is_on_mesh := needs_mesh(body, operands)):
        device = common_device(operands, name)
        placed = [to_device(x, device) for x in operands]
    if nans.is_replaying():
        return interpret(body, placed)
    with timeline.span("run", f"run {name}"):
        results: Sequence[ConcreteArray] = (
            mesh_executable(body, name, placed)
            if is_on_mesh
            else executable_for(body, name, device)
        )(placed)
    if config.debug_floats and (faulty := list(filter(nans.has_nan, results))):
        with nans.replaying():
            blame = nans.first_blame(interpret(body.without_effects(), placed))
        raise FloatingPointError(
            blame or located(f"`{name}` returned {nans.named(faulty[0])}.", nans.NO_CULPRIT)
        )
    return results


def _run(primitive: Primitive, *operands: Array, **params: Any) -> list[Array]:
    if config.disable_jit or nans.is_replaying():
        return primitive.impl(*operands, **params)
    body = _one_equation(primitive, operands, params)
    return compiled_call(*operands, body=body, name=primitive.name)


def run_compiled(
    primitive: Primitive, operands: Sequence[ConcreteArray], params: Any, device: Device
) -> Sequence[Array]:
    """How every primitive runs eagerly on a device with no array module."""
    program = _one_equation(primitive, operands, params)
    return executable_for(program, primitive.name, device)([to_device(x, device) for x in operands])


def run_on_mesh(
    primitive: Primitive, /, *operands: ConcreteArray, **params: Any
) -> Sequence[Array]:
    """How a primitive runs on sharded arrays: each device does its part eagerly."""
    program = _one_equation(primitive, operands, params)
    run = mesh_executable(program, primitive.name, operands, is_eager=True)
    if not config.debug_floats:
        return run(operands)
    # Only within a shard_map does a device's own part of the work mean anything to the user.
    with (
        contextlib.nullcontext()
        if primitive is shard_map
        else config.override("debug_floats", False)
    ):
        results = run(operands)
    nans.watch(primitive.name, primitive.pointwise, operands, results)
    return results


def _exchange(*operands: ConcreteArray, route: Route, **params: Any) -> Sequence[Array]:
    """Only compiled code calls NCCL."""
    if route.link == NCCL_LINK and not (device := common_device(operands, "A collective")).is_host:
        return run_compiled(exchange, operands, {"route": route, **params}, device)
    return exchange.impl(*operands, route=route, **params)


EAGER_RULES[compiled_call], EAGER_RULES[exchange] = _run_call, _exchange
EAGER_RULES.update({p: functools.partial(_run, p) for p in (cond, scan, while_, shard_map)})
shard_map.impl = functools.partial(run_on_mesh, shard_map)

"""Outside jit, a loop or a branch still runs as compiled code: as a program of one equation.

Its functions are traced at every call, since only that shows whether what they close over has
changed. Calls that trace to the same equations then share one program, and so one executable.
"""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from functrace.core import nans
from functrace.core.array import Array, ConcreteArray, to_device
from functrace.core.devices import Device
from functrace.core.primitive import EAGER_RULES, Primitive
from functrace.core.program import Program
from functrace.core.settings import config
from functrace.core.structural_keys import parameters_key
from functrace.core.tracing import trace_closed
from functrace.primitives.calls import compiled_call
from functrace.primitives.control import cond, scan, while_
from functrace.transforms.jit.compile import executable_for
from functrace.transforms.jit.recompile_warnings import watch_constants


@dataclass(frozen=True)
class _Call:
    primitive: Primitive
    types: tuple[Any, ...]
    structure: Hashable
    params: Mapping[str, Any] = field(compare=False)


@functools.lru_cache(maxsize=128)
def _program_for(call: _Call) -> Program:
    program = trace_closed(
        lambda *operands: call.primitive.apply(operands, call.params), call.types
    )
    watch_constants(call.primitive.name, program, "functrace.lax._control_flow")
    return program


def _one_equation(primitive: Primitive, operands: Sequence[Array], params: Any) -> Program:
    types = tuple(x.type for x in operands)
    return _program_for(_Call(primitive, types, parameters_key(primitive, params), params))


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


EAGER_RULES.update({p: functools.partial(_run, p) for p in (cond, scan, while_)})

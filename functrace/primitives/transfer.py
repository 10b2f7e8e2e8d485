"""`device_put` in a trace that will run one operation at a time, as `grad` does outside `jit`.

Each stage of a pipeline then runs on its own devices, and cotangents travel the other way.
"""

from collections.abc import Sequence
from typing import Any

from functrace.core.array import Array, ConcreteArray, to_device
from functrace.core.constraints import constrained
from functrace.core.devices import Device
from functrace.core.partition_spec import PartitionSpec
from functrace.core.primitive import BATCH_RULES, Primitive
from functrace.core.sharded_array import ShardedArray
from functrace.core.tracing import Tracer


def _moved(x: ConcreteArray, source: Any, *, device: Device | None, back: bool) -> list[Array]:
    if not back:
        return [x if device is None else to_device(x, device)]
    if type(source) is not ShardedArray:
        return [to_device(x, source.device) if source.placement else x]
    mesh, spec = source.placement.mesh, source.placement.spec
    if type(x) is ShardedArray and x.placement.mesh.flat_devices == mesh.flat_devices:
        return [x]
    spec = spec if x.shape == source.shape else PartitionSpec()  # vmap has added an axis to one
    return [constrained(x, source.placement.sharding.update(spec=spec))]


def _tangent(tangents: Sequence[Any], result: Array, x: Array, source: Array, **params: Any) -> Any:
    return None if tangents[0] is None else transfer(tangents[0], source, **params)


# Its first operand, moved to `device`, or else `back` to the devices of its second operand.
transfer: Primitive = Primitive(
    "transfer",
    lambda x, source, *, device, back: x,
    _moved,
    _tangent,
    lambda cotangent, x, source, *, device, back: [
        transfer(cotangent, source, device=device, back=not back),
        None,
    ],
    decompose=lambda x, source, **params: x,  # a compiled program has one place
    runs_programs=True,
)
BATCH_RULES[transfer] = lambda axis, flags, *x, **params: ([transfer(*x, **params)], flags[:1])


def runs_eagerly(x: Any) -> bool:
    """Whether `x` is concrete, or traced only by transforms that have concrete arguments."""
    if not isinstance(x, Tracer):
        return x is not None
    first = next(iter(x.owner.inputs.values()), None)
    return first is not None and runs_eagerly(first.like if first.mapped else first.link)

"""The one value that depends on the device that a program is compiled for."""

from collections.abc import Callable

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import scalar
from functrace.core.devices import device_of
from functrace.core.primitive import Primitive
from functrace.core.types import ArrayType

# A composite, so that it stays until the device is known. That device's back end lowers it by
# `lowering_for`. CUDA's needs none, as it comes first and so gets what the others leave.
runs_on = Primitive(
    "runs_on",
    lambda *, name: ArrayType((), dtypes.bool_),
    lambda xp, *, name: xp.asarray(device_of(xp).name == name),
    decompose=lambda *, name: scalar(False, dtypes.bool_),
    composite=True,
)


def lowering_for(device: str) -> Callable[..., Array]:
    return lambda *, name: scalar(name == device, dtypes.bool_)

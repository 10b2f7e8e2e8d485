"""The one value that depends on the device that a program is compiled for."""

from collections.abc import Callable

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import scalar
from functrace.core.devices import device_of
from functrace.core.errors import located
from functrace.core.primitive import Primitive
from functrace.core.types import ArrayType


def no_branch_error(device: str) -> NotImplementedError:
    problem = f"platform_dependent has no branch for {device}, and no default."
    return NotImplementedError(located(problem))


def _is_named(device: str, name: str, among: tuple[str, ...]) -> bool:
    """`among`, unless empty, lists the only devices that may run the program."""
    if among and device not in among:
        raise no_branch_error(device)
    return device == name


# A composite, so that it stays until the device is known. That device's back end lowers it by
# `lowering_for`.
runs_on = Primitive(
    "runs_on",
    lambda *, name, among=(): ArrayType((), dtypes.bool_),
    lambda xp, *, name, among=(): xp.asarray(_is_named(device_of(xp).name, name, among)),
    decompose=lambda *, name, among=(): scalar(False, dtypes.bool_),
    composite=True,
)


def lowering_for(device: str) -> Callable[..., Array]:
    return lambda *, name, among=(): scalar(_is_named(device, name, among), dtypes.bool_)

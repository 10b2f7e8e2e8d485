"""Listing the devices, and moving pytrees to and from them."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from functrace.core import axes, dtypes, trees
from functrace.core.array import Array, ConcreteArray, Constant, to_device
from functrace.core.conversion import as_array
from functrace.core.devices import CPU, Device, current_device, device_named
from functrace.core.errors import located
from functrace.core.settings import config
from functrace.core.tracing import require_concrete, state
from functrace.sharding import SingleDeviceSharding


def devices(backend: str | None = None) -> list[Device]:
    """The devices of "cpu", of "cuda" (or "gpu"), or of the default one. There is always one."""
    return [current_device() if backend is None else device_named(backend)]


def local_devices(process_index: int | None = None, backend: str | None = None) -> list[Device]:
    """The same as `devices`."""
    if process_index not in (None, axes.process_index()):
        problem = f"process_index={process_index}, but this is process {axes.process_index()}."
        raise ValueError(located(problem, "A process sees only its own devices."))
    return devices(backend)


def local_device_count(backend: str | None = None) -> int:
    """The length of `devices(backend)`."""
    return len(devices(backend))


def device_count(backend: str | None = None) -> int:
    """The number of devices in the whole job: one for each process."""
    return local_device_count(backend) * axes.process_count()


def default_backend() -> str:
    """Where new arrays go: "cpu" or "gpu"."""
    return current_device().platform


def _as_device(place: Any) -> Device:
    if isinstance(place, str):
        return device_named(place)
    if isinstance(place, (Device, SingleDeviceSharding)):
        return place if isinstance(place, Device) else place.device
    problem = f"Expected a device, but got {type(place).__name__}."
    raise TypeError(located(problem, 'Pass "cpu", "cuda" or an entry of functrace.devices().'))


def default_device(device: Device | str | None) -> AbstractContextManager[None]:
    """Within a `with` block, put new arrays on `device`. None means the best one there is."""
    return config.override("device", None if device is None else _as_device(device).name)


def _put(leaf: Any, place: Any) -> Array:
    x = as_array(leaf, "What device_put moves")
    device = None if place is None else _as_device(place)
    if state.trace is not None and not isinstance(x, ConcreteArray):
        return x
    x = require_concrete(x)
    return to_device(x, device or (current_device() if type(x) is Constant else x.device))


def device_put(
    x: Any, device: Any = None, *, donate: Any = False, may_alias: bool | None = None
) -> Any:
    """The pytree `x`, with its leaves as arrays on `device`, or on a pytree of devices.

    With no device, arrays stay where they are and other leaves go to the default one. A traced
    value stays too, as a transformed function runs on the one device of its arguments.
    `donate` and `may_alias` are hints that an immutable array has no need of.
    """
    leaves, structure = trees.flatten(x)
    return structure.unflatten(list(map(_put, leaves, trees.expand_prefix(device, structure))))


def device_get(x: Any) -> Any:
    """The pytree `x`, with read-only NumPy arrays for its arrays. Random keys move to the CPU."""

    def fetch(leaf: Any) -> Any:
        if not isinstance(leaf, Array):
            return leaf
        return _put(leaf, CPU) if leaf.dtype is dtypes.KEY else np.asarray(leaf)

    return trees.map_leaves(fetch, x)


def block_until_ready(x: Any) -> Any:
    """Wait for every array of the pytree `x`, and return `x`."""
    # A device finishes its work in order, so one array of each kind stands for the rest.
    for leaf in {type(leaf): leaf for leaf in trees.leaves(x)}.values():
        if isinstance(leaf, ConcreteArray):
            leaf.block_until_ready()
    return x

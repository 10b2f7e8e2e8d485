"""Listing the devices, and moving pytrees to and from them."""

import copy
import gc
from typing import Any

import numpy as np

from functrace._contexts import Context
from functrace.core import axes, dtypes, trees
from functrace.core.array import Array, ConcreteArray, Constant, to_device
from functrace.core.constraints import (
    as_sharding,
    assigned,
    constrained,
    first_device,
    with_devices,
)
from functrace.core.conversion import as_array, dtype_and_weakness, from_numpy
from functrace.core.devices import CPU, Client, Device, current_device, device_named
from functrace.core.errors import located
from functrace.core.primitive import require_concrete, state
from functrace.core.settings import config
from functrace.core.sharded_array import ShardedArray, shards_of
from functrace.core.shardings import SingleDeviceSharding
from functrace.core.tracing import Tracer
from functrace.core.transfer_guards import explicit_transfers
from functrace.numpy._arguments import as_device
from functrace.primitives.transfer import runs_eagerly, transfer


def _client(backend: str | None) -> Client:
    return (current_device() if backend is None else device_named(backend)).client


def devices(backend: str | None = None) -> list[Device]:
    """The job's devices of "cpu", of "cuda" (or "gpu"), "wgpu" or the default kind, by process."""
    return _client(backend).devices()


def local_devices(process_index: int | None = None, backend: str | None = None) -> list[Device]:
    """Those of `devices(backend)` that belong to a process, by default this one."""
    rank = axes.process_index() if process_index is None else process_index
    if not 0 <= rank < axes.process_count():
        problem = f"process_index={rank}, but the job has {axes.process_count()} processes."
        raise ValueError(located(problem))
    return [device for device in devices(backend) if device.process_index == rank]


def local_device_count(backend: str | None = None) -> int:
    """The length of `local_devices`."""
    return _client(backend).local_device_count()


def device_count(backend: str | None = None) -> int:
    """The number of devices in the whole job."""
    return local_device_count(backend) * axes.process_count()


def default_backend() -> str:
    """Where new arrays go: "cpu", "gpu" (which is CUDA) or "wgpu"."""
    return current_device().platform


def default_device(device: Device | str | None) -> Context:
    """Within a `with` block, put new arrays on `device`. None means the best one there is."""
    chosen = None if device is None else as_device(device)
    return config.swapped(
        {"device": chosen and chosen.name, "device_index": chosen.index if chosen else 0}
    )


@explicit_transfers()
def _put(leaf: Any, place: Any) -> Array:
    if isinstance(place, (Device, str)):
        x = _moved(leaf, device := as_device(place))
        return constrained(x, SingleDeviceSharding(device)) if assigned(x) else x
    if isinstance(place, int):
        raise TypeError(located(f"device_put needs a device, such as devices()[{place}]."))
    if (sharding := as_sharding(place, "device_put")) is None:
        return _moved(leaf, None)
    if sharding.num_devices > 1:
        return constrained(_followed(as_array(leaf, "What device_put moves"), None), sharding)
    placed = with_devices(sharding)
    return constrained(_moved(leaf, first_device(placed) if placed else None), sharding)


def _followed(x: Array, device: Device | None) -> Array:
    """Under `grad` outside `jit`, `x` will move to any `device`, and its cotangent move back."""
    is_moved = isinstance(x, Tracer) and runs_eagerly(x)
    return transfer(x, x, device=device, back=False) if is_moved else x


def _moved(leaf: Any, device: Device | None) -> Array:
    if type(leaf) is np.ndarray and not (target := device or current_device()).is_host:
        # The upload is a copy already.
        return to_device(from_numpy(leaf, dtype_and_weakness(leaf)[0], borrow=True), target)
    x = as_array(leaf, "What device_put moves")
    if state.trace is not None and not isinstance(x, ConcreteArray):
        return x if device is None else _followed(x, device)
    if (x := require_concrete(x)).is_deleted():
        raise RuntimeError(located(f"This {x.type} array was deleted, or donated to a function."))
    if type(x) is ShardedArray and device is None:
        return x
    return to_device(x, device or (current_device() if type(x) is Constant else x.device))


def device_put(
    x: Any,
    device: Any = None,
    *,
    src: Any = None,
    donate: Any = False,
    may_alias: bool | None = None,
) -> Any:
    """The pytree `x`, with its leaves as arrays on `device`: a device, a sharding or a pytree.

    With no device, arrays stay where they are and other leaves go to the default one. Under `jit`,
    a value is not moved to a single device, and a sharding over several is a constraint on it.
    Under `grad` outside `jit` it does move, and its cotangent moves back.
    With `may_alias=False` the result outlives a donation of `x`. `src` and `donate` are hints.

    >>> ft.device_put({"step": jnp.arange(2)}, ft.devices("cpu")[0])
    {'step': Array([0, 1], dtype=int32)}
    """
    if may_alias and donate is True:
        raise ValueError(located("device_put takes may_alias=True or donate=True, but not both."))
    leaves, structure = trees.flatten(x)
    placed = map(_put, leaves, trees.expand_prefix(device, structure))
    return structure.unflatten(list(map(copy.copy, placed) if may_alias is False else placed))


def device_get(x: Any) -> Any:
    """The pytree `x`, with read-only NumPy arrays for its arrays.

    Random keys move to the CPU, and traced arrays stay as they are.

    >>> ft.device_get({"loss": jnp.array([0.5, 0.25])})
    {'loss': array([0.5 , 0.25], dtype=float32)}
    """

    def fetch(leaf: Any) -> Any:
        if not isinstance(leaf, ConcreteArray):
            return leaf
        return _put(leaf, CPU) if leaf.dtype in dtypes.KEYS else np.asarray(leaf)

    with explicit_transfers():
        return trees.map_leaves(fetch, x)


def live_arrays(platform: str | None = None) -> list[Array]:
    """The arrays that hold memory on a device, by default any. It searches the whole process."""
    wanted = platform and device_named(platform)
    found = (x for x in gc.get_objects() if type(x) is ConcreteArray and not x.is_deleted())
    return [x for x in found if wanted in (None, x.device.client.device)]


def effects_barrier() -> None:
    """Wait for pending callbacks. There are none, as each runs before its program returns."""


def copy_to_host_async(x: Any) -> Any:
    """Give each leaf of `x` that hint, and return `x`. Our own arrays are copied when read."""
    for leaf in trees.leaves(x):
        if hasattr(leaf, "copy_to_host_async"):
            leaf.copy_to_host_async()
    return x


def block_until_ready(x: Any) -> Any:
    """Wait for every array of the pytree `x`, and return `x`."""
    # A device finishes its work in order, so each is waited for once.
    arrays = [leaf for leaf in trees.leaves(x) if isinstance(leaf, ConcreteArray)]
    for device in {shard.device for array in arrays for shard in shards_of(array)}:
        device.synchronize()
    return x

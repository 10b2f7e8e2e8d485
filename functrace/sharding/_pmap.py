"""pmap: compile a function, and run it on each device with one slice of its arguments."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from functrace.core import trees
from functrace.core.array import Array
from functrace.core.axes import mapping_over
from functrace.core.constraints import constrained
from functrace.core.conversion import as_array
from functrace.core.devices import Device
from functrace.core.errors import ShapeError, located
from functrace.core.meshes import refuse_devices, require_one_process
from functrace.core.shardings import SingleDeviceSharding
from functrace.primitives.movement import move_axis, reshaped
from functrace.transforms.jit.api import jit
from functrace.transforms.wrappers import transform, transform_of


def _require_one(what: str, count: int) -> None:
    if count > 1:
        refuse_devices(what, count)
    if count < 1:
        raise ValueError(located(f"{what} has no device to run on."))


def _along(what: str, axes: Any, tree: Any, change: Callable[[Array, int], Array]) -> Any:
    """Apply `change` to each leaf that has an axis in the prefix `axes`."""
    leaves, structure = trees.flatten(tree)
    try:
        places = trees.expand_prefix(axes, structure)
    except ValueError:
        problem = f"pmap's {what}={axes!r} does not match the structure {structure}."
        raise ValueError(located(problem)) from None
    pairs = zip(leaves, places)
    return structure.unflatten([x if k is None else change(as_array(x), k) for x, k in pairs])


def _check_axis(x: Array, axis: int) -> None:
    if not -x.ndim <= axis < x.ndim:
        raise ShapeError(located(f"pmap was asked to map axis {axis} of a {x.type} value."))


def _only_slice(x: Array, axis: int) -> Array:
    _check_axis(x, axis)
    _require_one(f"pmap over axis {axis} of {x.type}", x.shape[axis])
    x = move_axis(x, axis, 0)
    return reshaped(x, x.shape[1:])


def _stacked(x: Array, axis: int = 0) -> Array:
    _check_axis(x := reshaped(x, (1, *x.shape)), axis)
    return move_axis(x, 0, axis)


def pmap(
    fun: Callable[..., Any],
    axis_name: Hashable = None,
    *,
    in_axes: Any = 0,
    out_axes: Any = 0,
    static_broadcasted_argnums: int | Iterable[int] = (),
    devices: Sequence[Device] | None = None,
    backend: str | None = None,
    axis_size: int | None = None,
    donate_argnums: int | Iterable[int] = (),
) -> Any:
    """As `jit` of `vmap`, but each slice has a device of its own: so there must be one slice."""
    for count in axis_size, None if devices is None else len(devices):
        _require_one("This pmap", 1 if count is None else count)
    given = static_broadcasted_argnums
    static = (given,) if isinstance(given, int) else tuple(given)
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    return jit(
        _on_one_device(fun, axis_name, in_axes, out_axes, static, axis_size),
        static_argnums=static,
        donate_argnums=donate_argnums,  # type: ignore[arg-type]
        device=None if devices is None else devices[0],
        backend=backend if devices is None else None,
    )


@transform
def _on_one_device(
    fun: Any, name: Hashable, in_axes: Any, out_axes: Any, static: Sequence[int], size: int | None
) -> Any:
    @transform_of(fun)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        require_one_process("pmap")
        if static and max(static) >= len(args):
            problem = f"static_broadcasted_argnums={static}, but pmap got {len(args)} positional"
            raise ValueError(located(f"{problem} arguments.", "Pass static ones by position."))
        fixed, sliced = {k % len(args) for k in static}, list[Array]()

        def only_slice(x: Array, axis: int) -> Array:
            sliced.append(x)
            return _only_slice(x, axis)

        dynamic = tuple(None if k in fixed else arg for k, arg in enumerate(args))
        dynamic, kwargs = _along("in_axes", (in_axes, 0), (dynamic, kwargs), only_slice)
        if not sliced and size is None:
            raise ValueError(located("pmap has no mapped argument.", "Map one, or pass axis_size."))
        with mapping_over(name, 1, of_devices=True):
            result = fun(*(args[k] if k in fixed else x for k, x in enumerate(dynamic)), **kwargs)
        return _along("out_axes", out_axes, result, _stacked)

    return mapped


def device_put_sharded(shards: Sequence[Any], devices: Sequence[Device]) -> Any:
    """The pytrees `shards`, one for each of `devices`, stacked as `pmap` takes its arguments."""
    if len(shards) != len(devices):
        raise ValueError(located(f"There are {len(shards)} shards for {len(devices)} devices."))
    _require_one("An array with a slice on each device", len(devices))
    sharding = SingleDeviceSharding(devices[0])
    return trees.map_leaves(lambda x: constrained(_stacked(as_array(x)), sharding), shards[0])


def device_put_replicated(x: Any, devices: Sequence[Device]) -> Any:
    """The pytree `x` with a new first axis, which has a copy for each of `devices`."""
    return device_put_sharded([x] * len(devices), devices)

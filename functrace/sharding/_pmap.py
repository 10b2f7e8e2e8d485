"""pmap: compile a function, and run it on each device with one slice of its arguments."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from functrace.core import trees
from functrace.core.array import Array
from functrace.core.axes import bindings, process_count
from functrace.core.conversion import as_array
from functrace.core.devices import Device, current_device, device_named
from functrace.core.errors import ShapeError, entry_point, located
from functrace.core.meshes import Mesh, refuse_devices
from functrace.core.partition_spec import PartitionSpec
from functrace.core.primitive import state
from functrace.core.sharded_array import ShardedArray
from functrace.core.shardings import NamedSharding
from functrace.primitives.movement import move_axis, reshaped
from functrace.sharding._arrays import from_local_parts, from_shards, to_local_part
from functrace.sharding._shard_map import map_over_shards
from functrace.transforms.batching.api import check_axes, vmap
from functrace.transforms.jit.api import Jitted, jit
from functrace.transforms.staging import name_of
from functrace.transforms.wrappers import transform, transform_of

_UNNAMED = "<pmap>"


def _axes_of(what: str, axes: Any, tree: Any) -> tuple[list[Any], list[int | None], Any]:
    """The leaves of `tree`, the entry of the prefix `axes` for each, and the structure."""
    leaves, structure = trees.flatten(tree)
    try:
        places = trees.expand_prefix(axes, structure)
    except ValueError:
        problem = f"pmap's {what}={axes!r} does not match the structure {structure}."
        raise ValueError(located(problem)) from None
    return [x if k is None else as_array(x) for x, k in zip(leaves, places)], places, structure


def _spec(x: Array, axis: int | None, name: Hashable) -> PartitionSpec:
    if axis is not None and not -x.ndim <= axis < x.ndim:
        raise ShapeError(located(f"pmap was asked to map axis {axis} of a {x.type} value."))
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * (axis % x.ndim), name)


def _only_slice(x: Array, axis: int) -> Array:
    x = move_axis(x, axis, 0)
    return reshaped(x, x.shape[1:])


def _with_axis(x: Array, axis: int = 0) -> Array:
    _spec(x := reshaped(x, (1, *x.shape)), axis, _UNNAMED)
    return move_axis(x, 0, axis)


def _length(leaves: Sequence[Any], places: Sequence[int | None], size: int | None) -> int:
    for x, axis in zip(leaves, places):
        _spec(x, axis, _UNNAMED)
    lengths = {x.shape[axis] for x, axis in zip(leaves, places) if axis is not None}
    if not lengths and size is None:
        raise ValueError(located("pmap has no mapped argument.", "Map one, or pass axis_size."))
    if len(lengths := lengths | {size} - {None}) > 1:
        raise ShapeError(located(f"pmap got inconsistent sizes to map: {sorted(lengths)}."))
    return lengths.pop()


def _mesh(count: int, name: Hashable, devices: Sequence[Device] | None, backend: Any) -> Mesh:
    """Unless `devices` are given, each process brings its first few."""
    if count < 1:
        raise ValueError(located("This pmap has no device to run on."))
    if devices is None:
        client = (device_named(backend) if backend else current_device()).client
        chosen = [x for x in client.devices() if x.index < count // process_count()]
        if len(chosen) < count:
            refuse_devices("This pmap", count, client.device_count())
        return Mesh(chosen, [name])
    if len(devices) != count:
        problem = f"pmap maps an axis of length {count}, but it was given {len(devices)} devices."
        raise ValueError(located(problem))
    return Mesh(devices, [name])


def _without_static(args: Sequence[Any], static: Sequence[int]) -> tuple[Any, ...]:
    if static and max(static) >= len(args):
        problem = f"static_broadcasted_argnums={static}, but pmap got {len(args)} positional"
        raise ValueError(located(f"{problem} arguments.", "Pass static ones by position."))
    return tuple(None if k in static or k - len(args) in static else x for k, x in enumerate(args))


def _mapped_leaves(in_axes: Any, args: Sequence[Any], kwargs: Any, static: Sequence[int]) -> Any:
    """As `_axes_of`. `in_axes` needs no entry for static arguments at the end."""
    dynamic = _without_static(args, static)
    if isinstance(in_axes, tuple):
        missing = range(len(in_axes), len(args))
        in_axes += tuple(None for k in missing if k in static or k - len(args) in static)
    return _axes_of("in_axes", (in_axes, 0), (dynamic, kwargs))


def _with_static(dynamic: Sequence[Any], args: Sequence[Any], static: Sequence[int]) -> list[Any]:
    return [args[k] if k in static or k - len(args) in static else x for k, x in enumerate(dynamic)]


@transform
def _on_devices(
    fun: Any,
    name: Hashable,
    in_axes: Any,
    out_axes: Any,
    static: Sequence[int],
    size: int | None,
    mesh_of: Callable[[int], Mesh],
) -> Any:
    @transform_of(fun)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, places, tree = _mapped_leaves(in_axes, args, kwargs, static)
        count, out_specs = _length(leaves, places, size), list[PartitionSpec]()
        structures = []

        def call(*slices: Any) -> Any:
            given, keywords = tree.unflatten(slices)
            return fun(*_with_static(given, args, static), **keywords)

        def on_device(*shards: Any) -> list[Array]:
            result = call(*(x if k is None else _only_slice(x, k) for x, k in zip(shards, places)))
            results, axes, structure = _axes_of("out_axes", out_axes, result)
            results = [x if k is None else _with_axis(x, k) for x, k in zip(results, axes)]
            out_specs.extend(_spec(x, k, name) for x, k in zip(results, axes))
            structures.append(structure)
            return results

        if any(axis.of_devices for axis in bindings.mapped):  # its devices are taken already
            return vmap(call, tuple(places), out_axes, axis_name=name, axis_size=count)(*leaves)
        specs = tuple(_spec(x, k, name) for x, k in zip(leaves, places))
        title = f"pmap of `{name_of(fun)}`"
        results = map_over_shards(
            on_device, leaves, mesh_of(count), [name], specs, lambda: out_specs, False, title
        )
        return structures[0].unflatten(results)

    return mapped


class _Pmapped(Jitted):
    """Among several processes, each passes and gets only its own slices."""

    _across: tuple[Hashable, Any, Sequence[int], int | None, Callable[[int], Mesh], Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if bindings.world is None or process_count() == 1 or bindings.mapped:
            return super().__call__(*args, **kwargs)
        return self._call_across_processes(args, kwargs)

    @entry_point
    def _call_across_processes(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, in_axes, static, size, mesh_of, devices = self._across
        if devices is not None and all(device.local is device for device in devices):
            return super().__call__(*args, **kwargs)
        if state.trace is not None:
            problem = "A pmap that spans processes cannot be called under a transform."
            raise NotImplementedError(located(problem, "Use shard_map, or put it outermost."))
        leaves, places, tree = _mapped_leaves(in_axes, args, kwargs, static)
        count = size or (
            len(devices) if devices else _length(leaves, places, None) * process_count()
        )
        mesh = mesh_of(count)
        shardings = [NamedSharding(mesh, _spec(x, k, name)) for x, k in zip(leaves, places)]
        given, keywords = tree.unflatten(list(map(from_local_parts, leaves, shardings)))
        result = super().__call__(*_with_static(given, args, static), **keywords)
        local = lambda x: to_local_part(x) if isinstance(x, ShardedArray) else x
        return trees.map_leaves(local, result)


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
    """As `jit` of `vmap`, but each slice runs on a device of its own, and its results stay there.

    It is a `shard_map` over the first devices, or over `devices`. In a job, its collectives span
    all processes, each of which passes the slices for its own devices.
    """
    check_axes("pmap", in_axes=in_axes, out_axes=out_axes)
    given = static_broadcasted_argnums
    static = (given,) if isinstance(given, int) else tuple(given)
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    name = _UNNAMED if axis_name is None else axis_name
    devices = None if devices is None else tuple(devices)
    mesh_of = functools.partial(_mesh, name=name, devices=devices, backend=backend)
    plain = jit(
        _on_devices(fun, name, in_axes, out_axes, static, axis_size, mesh_of),
        static_argnums=static,
        donate_argnums=donate_argnums,  # type: ignore[arg-type]
        device=devices[0] if devices and len(devices) == 1 else None,
        backend=backend if devices is None else None,
    )
    plain.__class__ = _Pmapped  # type: ignore[assignment]
    vars(plain)["_across"] = name, in_axes, static, axis_size, mesh_of, devices
    return plain


def device_put_sharded(shards: Sequence[Any], devices: Sequence[Device]) -> Any:
    """The pytrees `shards`, one for each of `devices`, stacked as `pmap` takes its arguments."""
    if len(shards) != len(devices) or not len(shards):
        raise ValueError(located(f"There are {len(shards)} shards for {len(devices)} devices."))
    sharding = NamedSharding(Mesh(devices, [_UNNAMED]), PartitionSpec(_UNNAMED))

    def stacked(*leaves: Any) -> Array:
        slices = [_with_axis(as_array(x)) for x in leaves]
        return from_shards((len(slices), *slices[0].shape[1:]), sharding, slices)

    return trees.map_leaves(stacked, *shards)


def device_put_replicated(x: Any, devices: Sequence[Device]) -> Any:
    """The pytree `x` with a new first axis, which has a copy for each of `devices`."""
    return device_put_sharded([x] * len(devices), devices)

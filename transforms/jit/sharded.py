"""Running a program on a mesh: partition it, and run its per-device form on all devices at once."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from functrace.core.array import Array, ConcreteArray, Constant, to_device
from functrace.core.axes import Route
from functrace.core.constraints import first_device, in_full, relocated
from functrace.core.devices import CPU, Device, current_device, load
from functrace.core.errors import located
from functrace.core.meshes import Mesh
from functrace.core.partition_spec import PartitionSpec
from functrace.core.program import Program, Var
from functrace.core.settings import config
from functrace.core.sharded_array import Placement, ShardedArray, placement_of
from functrace.core.shardings import NamedSharding, Sharding
from functrace.core.tracing import interpret, suspended
from functrace.core.types import ArrayType
from functrace.kernels.runtime.teams import in_team_order, team_of
from functrace.primitives.messages import exchange
from functrace.transforms.jit.compile import executable_for
from functrace.transforms.sharding.exchanges import PLACE, with_exchanges
from functrace.transforms.sharding.one_mesh import (
    Grid,
    IncompatibleDevicesError,
    common_mesh,
    meshes_in,
    on_mesh,
    translated,
)
from functrace.transforms.sharding.variance import (
    named_by,
    of_outputs,
    unreduced_in,
    unreduced_names,
    without_corrections,
)
from functrace.transforms.simplify.driver import simplify

if TYPE_CHECKING:
    from functrace.kernels.runtime.executable import Executable

_PARTITION = "functrace.transforms.sharding.partition:partition"  # most programs never need it
_BRIEF = 1 << 16  # elements that a device computes sooner than its thread wakes
Shardings = tuple[NamedSharding | None, ...]


def sharding_of(x: Any) -> NamedSharding | None:
    """That of an array or a `ShapeDtypeStruct`, if it lies on several devices."""
    if isinstance(x, Array):
        return x.assigned_sharding if type(x) is ShardedArray else None
    sharding: Sharding | None = getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and sharding.num_devices > 1 else None


def needs_mesh(program: Program, operands: Sequence[Any]) -> bool:
    return bool(meshes_in(program)) or ShardedArray in map(type, operands)


class MeshProgram:
    """A program partitioned for inputs with the `given` shardings. None leaves the choice open."""

    def __init__(self, program: Program, name: str, given: Shardings, wanted: Any = None) -> None:
        self.name, self._given, self._types = name, given, program.output_types
        self.mesh: Grid = common_mesh(program, [x.mesh for x in given if x], f"`{name}`")
        specs = [x and translated(x.spec, x.mesh, self.mesh) for x in given]
        with suspended(), config.override("debug_floats", False):
            whole = on_mesh(without_corrections(program), self.mesh)
            self.partitioned = load(_PARTITION)(whole, self.mesh, specs, wanted)
        terms = [unreduced_in(x.spec) if x else frozenset() for x in given]
        self._unreduced = (
            of_outputs(program, terms) if self.mesh.explicit_axes and wanted is None else []
        )

    @functools.cached_property
    def per_device(self) -> Program:
        """What each device runs. Its last input is the device's place in the mesh."""
        route, members = Route(self.mesh.size), list(range(self.mesh.size))
        if isinstance(self.mesh, Mesh):
            devices = self.mesh.flat_devices
            route, members = (
                team_of(devices).route,
                list(map(in_team_order(devices).index, devices)),
            )
        with suspended():
            local = with_exchanges(simplify(self.partitioned.program), self.mesh, members, route)
        return Program((*local.inputs[1:], local.inputs[0]), local.equations, local.outputs)

    @property
    def device(self) -> Device:
        """The one for which its code is compiled."""
        if isinstance(self.mesh, Mesh):
            return first_device(NamedSharding(self.mesh, PartitionSpec()))
        return current_device()

    def _spelled(self, spec: PartitionSpec, type: ArrayType) -> NamedSharding:
        """As in JAX: in full along explicit axes, else as an operand has it, else briefly."""
        if self.mesh.explicit_axes:
            return in_full(NamedSharding(self.mesh, spec), type.ndim)
        padded = lambda spec: (spec.names_by_axis() + [()] * type.ndim)[: max(type.ndim, len(spec))]
        for given in self._distinct:
            if given.mesh == self.mesh and padded(given.spec) == padded(spec):
                return given
        return NamedSharding(self.mesh, spec)

    @functools.cached_property
    def _distinct(self) -> list[NamedSharding]:
        return list(dict.fromkeys(filter(None, self._given)))

    @functools.cached_property
    def input_shardings(self) -> list[NamedSharding]:
        pairs = zip(self._given, self.partitioned.inputs)
        return [given or NamedSharding(self.mesh, spec) for given, spec in pairs]

    @functools.cached_property
    def output_shardings(self) -> list[NamedSharding]:
        specs = list(self.partitioned.outputs)
        for place, names in enumerate(map(unreduced_names, self._unreduced)):
            free = {*self.mesh.axis_names} - named_by(specs[place])
            specs[place] = specs[place].update(unreduced=free.intersection(names))
        return list(map(self._spelled, specs, self._types))

    def executable(self, device: Device, donated: frozenset[int]) -> "Executable":
        """CPU devices share their memory, and so their code."""
        return executable_for(
            self.per_device, self.name, CPU if device.is_host else device, donated
        )


class MeshExecutable:
    """Runs a `MeshProgram`: as compiled code, or one operation at a time if `is_eager`."""

    def __init__(self, program: MeshProgram, donated: frozenset[int], is_eager: bool) -> None:
        if not isinstance(mesh := program.mesh, Mesh):
            problem = f"`{program.name}` needs {mesh.size} devices, but has only {mesh}."
            raise ValueError(located(problem, "Call set_mesh, or pass arrays that lie on a mesh."))
        self._name, self._local = program.name, program.per_device
        self._team, self._devices = team_of(mesh.flat_devices), mesh.local_devices
        self._order = list(map(self._devices.index, self._team.devices))
        self._inputs = [placement_of(mesh, spec) for spec in program.partitioned.inputs]
        self._results = [
            (type, placement_of(mesh, sharding.spec), sharding)
            for type, sharding in zip(program._types, program.output_shardings)
        ]
        places = [np.array(mesh.flat_devices.index(x), PLACE.dtype) for x in self._devices]
        self._places = [to_device(Constant(k, PLACE), x) for k, x in zip(places, self._devices)]
        self._code = None if is_eager else [program.executable(x, donated) for x in self._devices]
        equations = self._local.equations
        is_plain = not any(e.has_effects or any(e.bodies()) for e in equations)
        work = sum(x.type.size for e in equations for x in (*e.operands, *e.results))
        self._takes_turns = is_plain and (work < _BRIEF or not self._devices[0].is_host)
        self._calls_processes = self._local.has(
            "over processes", lambda e: e.primitive is exchange and e.params["route"].of_processes
        )
        if self._calls_processes and len(self._devices) > 1:
            problem = "A program on several local devices cannot use the axis 'processes'."
            raise NotImplementedError(located(problem, "Make a mesh of all of devices()."))

    def placed(self, arguments: Sequence[ConcreteArray]) -> list[ShardedArray]:
        """The leading `arguments`, cut as the program takes them."""
        return [
            x if x.placement is placement else self._moved(x, placement)  # type: ignore[misc]
            for x, placement in zip(arguments, self._inputs)
        ]

    def _moved(self, x: ConcreteArray, placement: Placement) -> ShardedArray:
        # An array on the default device, or the first, may have been put there only by default.
        if type(x) is ConcreteArray and x.device.index and x.device is not current_device():
            problem = (
                f"`{self._name}` got incompatible devices: {x.type} on {x.device} and {placement}."
            )
            raise IncompatibleDevicesError(located(problem, "Move it to the mesh with device_put."))
        return relocated(x, placement)

    def rows(self, arguments: Sequence[ConcreteArray]) -> list[Sequence[ConcreteArray]]:
        """What each device's program takes."""
        return list(zip(*[x.shards for x in self.placed(arguments)], self._places))

    def _run_one(self, rows: Sequence[Any], position: int) -> list[ConcreteArray]:
        number = self._order[position]
        device = self._devices[number]
        if self._code is None:
            with config.swapped(
                {"device": device.name, "device_index": 0 if device.is_host else device.index}
            ):
                results = interpret(self._local, rows[number])
                return [to_device(x, device).__copy__() for x in results]  # type: ignore[misc]
        results = self._code[number](rows[number])
        for x in results:
            x.device = device
        return results

    def __call__(self, arguments: Sequence[ConcreteArray]) -> list[ShardedArray]:
        job = functools.partial(self._run_one, self.rows(arguments))
        found = map(job, range(len(self._order))) if self._takes_turns else self._team.run(job)
        rows: list[Any] = [None] * len(self._order)
        for number, results in zip(self._order, found):
            rows[number] = results
        return [
            ShardedArray(type, placement, shards, sharding)
            for (type, placement, sharding), shards in zip(self._results, zip(*rows))
        ]


def mesh_program(program: Program, name: str, given: Shardings) -> MeshProgram:
    # An abstract mesh takes its devices from the current one, which `thread_key` names.
    key = "mesh program", given, config.thread_key
    return program.derive(key, lambda: MeshProgram(program, name, given))


def mesh_executable(
    program: Program,
    name: str,
    operands: Sequence[Any],
    donated: frozenset[int] = frozenset(),
    is_eager: bool = False,
) -> MeshExecutable:
    given = tuple(map(sharding_of, operands))
    build = lambda: MeshExecutable(mesh_program(program, name, given), donated, is_eager)
    return program.derive((given, donated, is_eager, config.shared_key, config.thread_key), build)


@functools.lru_cache(maxsize=256)
def _resharding(type: ArrayType, given: NamedSharding, spec: PartitionSpec) -> MeshExecutable:
    value = Var(type)
    program = MeshProgram(Program((value,), (), (value,)), "device_put", (given,), [spec])
    return MeshExecutable(program, frozenset(), is_eager=True)


def resharded(x: ShardedArray, spec: PartitionSpec) -> ShardedArray:
    """`x` with another spec of its own mesh, by collectives."""
    with suspended():
        return _resharding(x.type, x.placement.sharding, spec)([x])[0]


class ReadyOnMesh:
    """As `dispatch.Ready`, for a jitted function that runs on a mesh."""

    has_more = True  # as for `Ready`: a call must go through `run`

    def __init__(self, executable: MeshExecutable, captures: Sequence[Any], tree: Any) -> None:
        self._execute, self._unflatten = executable, tree.builder()
        with config.override("transfer_guard", "allow"):  # these are a part of the program
            self._captures = executable.placed(captures)

    def run(self, arguments: Sequence[Any]) -> Any:
        return self._unflatten(self._execute([*self._captures, *arguments]))

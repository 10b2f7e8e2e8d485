"""The stages of `jit(f).lower(*args).compile()`, for a function that runs on a mesh."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from functrace.core import trees
from functrace.core.array import ConcreteArray
from functrace.core.devices import Device
from functrace.transforms.abstract import result_shapes
from functrace.transforms.jit.sharded import MeshExecutable, MeshProgram
from functrace.transforms.jit.stages import Compiled, Lowered


@dataclass(frozen=True, repr=False)
class LoweredOnMesh(Lowered):
    on_mesh: MeshProgram

    @property
    def partitioned(self) -> Any:
        return self.on_mesh.partitioned

    @property
    def out_info(self) -> Any:
        leaves, tree = trees.flatten(result_shapes(self.staged))
        pairs = zip(leaves, self.on_mesh.output_shardings)
        return tree.unflatten([x if x.sharding else x.update(sharding=own) for x, own in pairs])

    def compiled_for(self, device: Device) -> Compiled:
        return CompiledOnMesh(self, device)

    @classmethod
    def like(cls, lowered: Lowered, on_mesh: MeshProgram) -> "LoweredOnMesh":
        fields = {x.name: getattr(lowered, x.name) for x in dataclasses.fields(lowered)}
        return cls(**fields, on_mesh=on_mesh)


class CompiledOnMesh(Compiled):
    """Its text, costs and memory are those of one device."""

    lowered: LoweredOnMesh

    def __init__(self, lowered: LoweredOnMesh, device: Device) -> None:
        self.lowered, self._types = lowered, lowered.leaf_types
        self.executable = lowered.on_mesh.executable(device, lowered.donated)

    @property
    def input_shardings(self) -> Any:
        """Those of (args, kwargs)."""
        first = len(self.lowered.staged.captures)
        return self.lowered.in_tree.unflatten(self.lowered.on_mesh.input_shardings[first:])

    @functools.cached_property
    def _on_all_devices(self) -> MeshExecutable:
        return MeshExecutable(self.lowered.on_mesh, self.lowered.donated, is_eager=False)

    def inputs_for(self, leaves: Sequence[Any]) -> list[ConcreteArray]:
        return list(self._on_all_devices.rows(self._checked(leaves))[0])

    def _run(self, leaves: Sequence[Any]) -> Sequence[ConcreteArray]:
        return self._on_all_devices(self._checked(leaves))

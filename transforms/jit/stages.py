"""The stages of `jit(f).lower(*args).compile()`."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from functrace.core.array import ConcreteArray, to_device
from functrace.core.devices import Device, listed_device, load
from functrace.core.errors import entry_point, located
from functrace.core.float0 import flatten_values
from functrace.core.primitive import require_concrete
from functrace.core.shardings import SingleDeviceSharding
from functrace.core.trees import Tree, map_leaves
from functrace.core.types import ArrayType
from functrace.primitives.operators import cast
from functrace.transforms.abstract import result_shapes
from functrace.transforms.jit.compile import executable_for
from functrace.transforms.staging import Staged, argument_array


@dataclass(frozen=True)
class ArgInfo:
    """One array among the arguments of a lowered function."""

    shape: tuple[int, ...]
    dtype: Any
    donated: bool


def refuse_compiler_options(options: dict[str, Any] | None) -> None:
    if options:
        problem = f"compiler_options={options} are options of XLA, which is not used here."
        raise NotImplementedError(located(problem, "Leave them out."))


@dataclass(frozen=True, repr=False)
class Lowered:
    """A function traced for one signature. `leaf_names` names its arrays, in flat order.

    `in_tree` is the structure of (args, kwargs), less the static ones.
    """

    name: str
    staged: Staged
    in_tree: Tree
    leaf_names: Callable[[], list[str]]
    donated: frozenset[int]
    device: Device

    @property
    def leaf_types(self) -> list[ArrayType]:
        return self.staged.program.input_types[len(self.staged.captures) :]

    @property
    def in_avals(self) -> Any:
        """The types of (args, kwargs)."""
        return self.in_tree.unflatten([type.as_seen for type in self.leaf_types])

    @property
    def donate_argnums(self) -> tuple[int, ...]:
        """The places of the donated arrays, in flat order."""
        return tuple(sorted(place - len(self.staged.captures) for place in self.donated))

    @property
    def args_info(self) -> Any:
        """An `ArgInfo` for each array in (args, kwargs)."""
        types, donated = [type.as_seen for type in self.leaf_types], self.donate_argnums
        facts = [ArgInfo(x.shape, x.dtype, place in donated) for place, x in enumerate(types)]
        return self.in_tree.unflatten(facts)

    @property
    def out_info(self) -> Any:
        """The shapes and types of the result."""
        return result_shapes(self.staged)

    def as_text(self) -> str:
        """The IR."""
        return str(self.staged.program)

    def cost_analysis(self) -> dict[str, float]:
        """That of the compiled function, since what an operation costs depends on fusion."""
        return self.compile().cost_analysis()

    @entry_point
    def compile(self, device: str | None = None, compiler_options: Any = None) -> "Compiled":
        """Compile for the arguments' device, or for "cpu" or "cuda". Compiling needs no GPU."""
        if isinstance(device, dict):  # JAX takes the options first
            device, compiler_options = None, device
        refuse_compiler_options(compiler_options)
        return self.compiled_for(self.device if device is None else listed_device(device))

    def compiled_for(self, device: Device) -> "Compiled":
        return Compiled(self, device)

    @property
    def partitioned(self) -> Any:
        """On a mesh of several devices, the partitioner's result. Otherwise None."""
        return None


class Traced:
    """What `jit(f).trace(*args)` gives: the stage before `lower()`, in JAX's terms."""

    def __init__(self, lowered: Lowered) -> None:
        self._lowered, self.fun_name, self.out_info = lowered, lowered.name, lowered.out_info

    @functools.cached_property
    def jaxpr(self) -> Any:
        """The closed program, as `make_jaxpr` gives it."""
        return load("functrace._jax_compat.jaxpr.tracing:close_staged")(self._lowered.staged)

    def lower(self) -> Lowered:
        """The next stage."""
        return self._lowered


class MemoryAnalysis(NamedTuple):
    argument_size_in_bytes: int
    output_size_in_bytes: int
    temp_size_in_bytes: int
    alias_size_in_bytes: int  # of the results that take the place of donated arguments


class Compiled:
    """A function compiled for one signature."""

    def __init__(self, lowered: Lowered, device: Device) -> None:
        self.lowered, self._types = lowered, lowered.leaf_types
        program = lowered.staged.program
        self.executable = executable_for(
            program, lowered.name, device, lowered.donated, specialized=True
        )

    in_tree, in_avals, args_info, donate_argnums, out_info = (
        property(operator.attrgetter(f"lowered.{name}"))
        for name in ("in_tree", "in_avals", "args_info", "donate_argnums", "out_info")
    )

    @property
    def input_shardings(self) -> Any:
        """Those of (args, kwargs)."""
        own = SingleDeviceSharding(self.executable.device)
        return self.lowered.in_tree.unflatten([own] * len(self._types))

    @property
    def output_shardings(self) -> Any:
        """Those of the result."""
        own = SingleDeviceSharding(self.executable.device)
        return map_leaves(lambda x: x.sharding or own, self.out_info)

    def as_text(self) -> str:
        """The generated code."""
        return self.executable.code.source

    def cost_analysis(self) -> dict[str, float]:
        """The arithmetic and the memory traffic of one call, as `explain` counts them."""
        cost = load("functrace.kernels.schedule.totals:total_cost")(self.executable.plan.steps)
        return {"flops": float(cost.operations), "bytes accessed": float(cost.bytes)}

    def memory_analysis(self) -> MemoryAnalysis:
        """The bytes that one call holds."""
        plan = self.executable.plan
        sizes, reused = plan.memory, sum(plan.result_types[n].nbytes for n in plan.reuses)
        given = sizes["arguments"] + sizes["constants"]
        return MemoryAnalysis(given, sizes["results"] + reused, sizes["scratch"], reused)

    def inputs_for(self, leaves: Sequence[Any]) -> list[ConcreteArray]:
        """What the executable takes, given the leaves of the arguments that are not static."""
        return [to_device(x, self.executable.device) for x in self._checked(leaves)]

    def _run(self, leaves: Sequence[Any]) -> Sequence[ConcreteArray]:
        return self.executable(self.inputs_for(leaves))

    def _checked(self, leaves: Sequence[Any]) -> list[ConcreteArray]:
        arrays = [*self.lowered.staged.captures]
        for position, (leaf, type) in enumerate(zip(leaves, self._types, strict=True)):
            name = lambda position=position: self.lowered.leaf_names()[position]
            x = argument_array(leaf, name)
            if x.type is not type and not x.type.as_seen.matches(type.as_seen):
                problem = f"`{self.lowered.name}` was compiled for {name()} of type {type.as_seen}"
                raise TypeError(located(f"{problem}, not {x.type.as_seen}."))
            arrays.append(x if x.dtype == type.dtype else cast(x, type.dtype))
        return list(map(require_concrete, arrays))

    @entry_point
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run it. Static arguments are left out."""
        leaves, tree = flatten_values((args, kwargs))
        if tree != self.lowered.in_tree:
            problem = f"`{self.lowered.name}` was compiled for (args, kwargs) of the structure"
            remedy = "Pass the arguments as `lower` got them, but leave out the static ones."
            raise TypeError(located(f"{problem} {self.lowered.in_tree}, not {tree}.", remedy))
        return self.lowered.staged.tree.unflatten(self._run(leaves))

"""Kernels that you write in CUDA C or WGSL, as functions of arrays."""

import functools
import importlib
import inspect
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.errors import located
from functrace.core.primitive import BATCH_RULES
from functrace.core.types import ArrayType, ceil_div
from functrace.kernels.runtime.user_kernel import UserCall, user_kernel
from functrace.transforms.abstract import ShapeDtypeStruct, leaf_type
from functrace.transforms.batching.interpreter import Axis
from functrace.transforms.control_flow.masked import sequential_map
from functrace.transforms.flags import Flags
from functrace.transforms.staging import argument_array

__all__ = ["LaunchConfig", "custom_kernel"]

_BLOCK = 256
# CUDA's limits, which are the same on every GPU that it supports.
_LARGEST = {"grid": ((1 << 31) - 1, 65_535, 65_535), "block": (1024, 1024, 64)}
_MAX_THREADS = 1024
_NEEDS_WHOLE_BLOCKS = re.compile(
    r"gridDim|__shared__|__sync|_sync\b|cooperative_groups|cub::|__activemask"
)
_NEEDS_WHOLE_WORKGROUPS = re.compile(r"num_workgroups|var\s*<\s*workgroup|Barrier|subgroup")
_COMMENT = re.compile(r"//.*|/\*[\s\S]*?\*/")


@dataclass(frozen=True)
class LaunchConfig:
    """A `grid` of blocks, each a `block` of threads with `shared_bytes` of dynamic shared memory.

    Each of the two is an integer or up to three of them. With an empty grid, nothing runs.
    """

    grid: Any
    block: Any
    shared_bytes: int = 0

    def __post_init__(self) -> None:
        for name, largest in _LARGEST.items():
            given, least = getattr(self, name), int(name == "block")
            sizes = tuple(map(operator.index, given if isinstance(given, Sequence) else [given]))
            if not 1 <= len(sizes) <= 3 or not all(least <= n <= m for n, m in zip(sizes, largest)):
                problem = f"{name}={given} must be 1 to 3 sizes, from {least} up to {largest}."
                raise ValueError(located(problem))
            object.__setattr__(self, name, sizes)
        if math.prod(self.block) > _MAX_THREADS:
            raise ValueError(located(f"block={self.block} has more than {_MAX_THREADS} threads."))
        if operator.index(self.shared_bytes) < 0:
            raise ValueError(located(f"shared_bytes={self.shared_bytes} is negative."))


def _needs_whole_blocks(source: str, entry: str) -> bool:
    """Whether the entry's threads work together, or stride over the grid. Then none may be cut."""
    source = _COMMENT.sub("", source)
    pieces = re.split(r"(?=__global__|__device__)", source)
    is_mine = re.compile(rf"(?!__global__)|[^{{]*\b{entry}\b").match
    return any(_NEEDS_WHOLE_BLOCKS.search(piece) for piece in pieces if is_mine(piece))


def _workgroup_size(source: str, entry: str) -> tuple[int, ...] | None:
    """What the attribute of a WGSL entry point says, if it has one."""
    found = re.search(
        rf"@workgroup_size\s*\(([^()]*)\)[^{{}};]*?\bfn\s+{re.escape(entry)}\b", source
    )
    constants = dict(re.findall(r"\b(?:const|override)\s+(\w+)[^=;]*=\s*(\w+)\s*;", source))
    sizes = [
        constants.get(x, x).rstrip("iu") for x in re.findall(r"[^\s,]+", found[1] if found else "")
    ]
    if not all(map(str.isdigit, sizes)):
        problem = f"The @workgroup_size of `{entry}` must have numbers, or names for numbers."
        raise ValueError(located(problem, "Or leave it out, and give `launch` a LaunchConfig."))
    return tuple(map(int, sizes)) or None


def _require_supported(types: Sequence[ArrayType], what: str) -> None:
    for position, type in enumerate(types):
        if type.dtype in dtypes.KEYS or type.dtype in dtypes.COMPLEX:
            remedy = "Use real and imaginary parts, or random.key_data(key)."
            raise TypeError(located(f"A kernel's {what} {position} cannot be {type}.", remedy))


class _Kernel:
    """What `custom_kernel` returns."""

    def __init__(
        self, source: str, name: str, out_shapes: Any, cpu: Any, launch: Any, zeroed: bool
    ) -> None:
        self.__name__, self._source, self._out_shapes = name, source, out_shapes
        self._cpu, self._launch, self._zeroed = cpu, launch, zeroed
        entry, code = name.partition("<")[0].rpartition(":")[2], _COMMENT.sub("", source)
        is_wgsl = re.search(r"@(binding|compute)\b", code)
        self._language = "WGSL" if is_wgsl else "CUDA C"
        if entry not in re.findall(r"\w+", source) and "##" not in source:
            kernels = r"\bfn\s+(\w+)" if is_wgsl else r"__global__[^{;]*?(\w+)\s*\([^()]*\)\s*{"
            found = re.findall(kernels, source)
            raise ValueError(located(f"The source has no kernel {name!r}. It defines {found}."))
        self._own_block = _workgroup_size(code, entry) if is_wgsl else None
        self._is_guarded = not (
            _NEEDS_WHOLE_WORKGROUPS.search(code) if is_wgsl else _needs_whole_blocks(source, entry)
        )
        self._twin = cpu and self._run_twin
        self._call_for = functools.lru_cache(maxsize=256)(self._describe)

    def __repr__(self) -> str:
        return f"custom_kernel({self.__name__})"

    @functools.cached_property
    def _compiled_twin(self) -> Any:
        is_plain = inspect.isfunction(self._cpu)
        return importlib.import_module("numba").njit(self._cpu) if is_plain else self._cpu

    def _run_twin(self, *buffers: Any) -> None:
        if self._compiled_twin(*buffers) is not None:
            problem = f"The CPU twin of `{self.__name__}` returned a value."
            raise TypeError(located(problem, "It must write to its last parameters instead."))

    def _describe(self, takes: tuple[ArrayType, ...]) -> tuple[UserCall, trees.Tree]:
        shapes = [ShapeDtypeStruct(type.shape, type.dtype) for type in takes]
        resolved = lambda option: option(*shapes) if callable(option) else option
        leaves, tree = trees.flatten(resolved(self._out_shapes))
        if not leaves or not all(hasattr(x, "shape") and hasattr(x, "dtype") for x in leaves):
            problem = f"out_shapes gives {tree.unflatten(leaves)}, not shapes with types."
            raise TypeError(located(problem, "Use functrace.ShapeDtypeStruct(shape, dtype)."))
        gives = tuple(ArrayType(type.shape, type.dtype) for type in map(leaf_type, leaves))
        _require_supported(takes, "argument")
        _require_supported(gives, "result")
        self._check_twin(len(takes), len(gives))
        launch, threads = resolved(self._launch), None
        if not isinstance(launch, LaunchConfig):
            threads = gives[0].size if launch is None else operator.index(launch)
            if threads < 0:
                raise ValueError(located(f"launch={threads} is not a number of threads."))
            block = (self._own_block or [_BLOCK])[0]
            launch = LaunchConfig(ceil_div(threads, block), block)
        if self._own_block and (*self._own_block, 1, 1)[:3] != (*launch.block, 1, 1)[:3]:
            problem = f"`{self.__name__}` has the @workgroup_size {self._own_block}."
            raise ValueError(located(problem, "Give `launch` a LaunchConfig with that block."))
        geometry = launch.grid, launch.block, launch.shared_bytes
        guard = threads if self._is_guarded else None
        code = self._language, self._source, self.__name__, self._twin
        return UserCall(*code, takes, gives, *geometry, guard, self._zeroed), tree

    def _check_twin(self, arguments: int, results: int) -> None:
        try:
            self._cpu and inspect.signature(self._cpu).bind(*range(arguments + results))
        except TypeError:
            problem = (
                f"The CPU twin of `{self.__name__}` must have {arguments + results} parameters: "
                f"{arguments} for the arguments, then {results} for the results."
            )
            raise TypeError(located(problem)) from None

    def __call__(self, *arguments: Any) -> Any:
        arrays = [as_array(x, f"An argument of the kernel `{self.__name__}`") for x in arguments]
        call, tree = self._call_for(tuple(x.type for x in arrays))
        if any(type.dtype == dtypes.float64 for type in call.takes + call.gives):
            # Beside float64 arrays, a Python float keeps its precision.
            wide = (argument_array(x, str) if y.weak_type else y for x, y in zip(arguments, arrays))
            arrays = list(wide)
            call, tree = self._call_for(tuple(x.type for x in arrays))
        return tree.unflatten(user_kernel(*arrays, call=call))


def custom_kernel(
    source: str,
    *,
    name: str,
    out_shapes: Any,
    cpu: Callable[..., None] | None = None,
    launch: LaunchConfig | int | Callable[..., LaunchConfig | int] | None = None,
    zero_outputs: bool = False,
) -> Callable[..., Any]:
    """The `__global__` function `name` of the CUDA C `source`, as a function of arrays and scalars.

    The kernel's last pointer parameters get the results. Its other parameters get the arguments, in
    order: an array as a pointer to row-major elements, which it must not change, and a scalar by
    value. Results start with any contents, or as zeros with `zero_outputs`.

    `out_shapes` is a pytree of `ShapeDtypeStruct`s. `launch` is a `LaunchConfig` or a number of
    threads; by default one runs for each element of the first result. Either may be a function of
    the arguments' shapes and types. Given a number, the extra threads of the last block do nothing,
    unless the kernel uses `gridDim`, shared memory, barriers or warp functions: such a kernel runs
    in whole blocks, and checks its own bounds.

    `source` may instead be WGSL, for the device "wgpu". Its storage bindings in group 0 then get
    the arguments, scalars too, and then the results. Its `@workgroup_size` may be left out.

    `cpu(*arguments, *results)` is the same kernel for the CPU, and is compiled with Numba. For
    derivatives, wrap the call in `custom_vjp` or `custom_jvp`.
    """
    return _Kernel(source, name, out_shapes, cpu, launch, zero_outputs)


def _batch(axis: Axis, batched: Flags, *operands: Array, call: UserCall) -> tuple[Any, Flags]:
    one_element = lambda *inputs: user_kernel(*inputs, call=call)
    return sequential_map(one_element, axis, operands, batched), (True,) * len(call.gives)


BATCH_RULES[user_kernel] = _batch

"""Operations that JAX uses to address its compiler."""

import functools
from collections.abc import Callable
from typing import Any

from functrace.core import trees
from functrace.core.array import ConcreteArray, common_device
from functrace.core.devices import usable_devices
from functrace.core.errors import located
from functrace.core.primitive import state
from functrace.core.sharded_array import shards_of
from functrace.lax._bodies import require_functions
from functrace.lax._control_flow import cond
from functrace.primitives.platforms import no_branch_error, runs_on

__all__ = ["composite", "platform_dependent"]


def composite(decomposition: Callable[..., Any], name: str, version: int = 0) -> Callable[..., Any]:
    """A named operation that `decomposition` defines. Its keyword arguments are static.

    XLA may put its own code in place of a name that it knows. No back end here does, so the
    result is always that of `decomposition`, and it differentiates and maps as that does.
    """
    require_functions("composite", decomposition)

    @functools.wraps(decomposition)
    def operation(*args: Any, **attributes: Any) -> Any:
        return decomposition(*args, **attributes)

    return operation


def platform_dependent(
    *args: Any, default: Callable[..., Any] | None = None, **per_platform: Callable[..., Any]
) -> Any:
    """`cpu(*args)`, `cuda(*args)` or `wgpu(*args)`, by where the code runs; or `default(*args)`.

    The branches must return the same types. Those for devices that this machine lacks are never
    called, and the choice among the rest costs nothing in compiled code.
    """
    if "gpu" in per_platform:
        raise ValueError(located("platform_dependent takes `cuda`, as `gpu` is ambiguous."))
    require_functions("platform_dependent", *per_platform.values(), *filter(None, [default]))
    if state.trace is None:
        arrays = [shards_of(x)[0] for x in trees.leaves(args) if isinstance(x, ConcreteArray)]
        names = [common_device(arrays, "platform_dependent").name]
    else:
        names = [device.name for device in usable_devices()]
    branches = {name: branch for name in names if (branch := per_platform.get(name, default))}
    if not branches:
        raise no_branch_error(" or ".join(names))
    first, *rest = branches
    chosen = branches[first]
    tested = [name for name in rest if branches[name] is not chosen]
    among = tuple(branches) if len(branches) < len(names) else ()
    if among and not tested:
        tested = [first]  # it is the test that refuses a device without a branch
    for name in tested:
        chosen = functools.partial(cond, runs_on(name=name, among=among), branches[name], chosen)
    return chosen(*args)

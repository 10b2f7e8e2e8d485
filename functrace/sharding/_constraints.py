"""Saying how values are sharded, within a function or outside one."""

import functools
from collections.abc import Callable
from typing import Any

from functrace.core.constraints import constrain_tree
from functrace.core.errors import located
from functrace.core.meshes import AxisType, as_names
from functrace.sharding._meshes import get_abstract_mesh, use_abstract_mesh


def reshard(xs: Any, out_shardings: Any) -> Any:
    """The pytree `xs` with other shardings, which may be `PartitionSpec`s of the current mesh."""
    return constrain_tree(xs, out_shardings, "reshard")


def _with_axes(kind: AxisType, f: Any, axes: Any, keyword: str, default: Any) -> Any:
    if f is None:
        return lambda f: _with_axes(kind, f, axes, keyword, default)

    @functools.wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        shardings, mesh = kwargs.pop(keyword, default), get_abstract_mesh()
        if shardings is None:
            raise TypeError(located(f"{keyword} is needed, to decorate a function or to call it."))
        names = mesh.axis_names if axes is None else as_names(axes)
        with use_abstract_mesh(mesh.update_axis_types(dict.fromkeys(names, kind))):
            if kind is AxisType.Explicit:
                return f(*constrain_tree(args, shardings, keyword), **kwargs)
            result = f(*args, **kwargs)
        return constrain_tree(result, shardings, keyword)

    return call


def auto_axes(
    f: Callable[..., Any] | None = None, /, *, axes: Any = None, out_sharding: Any = None
) -> Any:
    """`f`, run with `axes` of the mesh (or all) `Auto`. A call may give the `out_sharding` too."""
    return _with_axes(AxisType.Auto, f, axes, "out_sharding", out_sharding)


def explicit_axes(
    f: Callable[..., Any] | None = None, /, *, axes: Any = None, in_sharding: Any = None
) -> Any:
    """`f`, run with `axes` of the mesh (or all) `Explicit`. A call may give the `in_sharding`."""
    return _with_axes(AxisType.Explicit, f, axes, "in_sharding", in_sharding)

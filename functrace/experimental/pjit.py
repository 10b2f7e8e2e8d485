"""The older spelling of `jit` with shardings."""

from collections.abc import Callable
from typing import Any

from functrace.transforms.jit.api import jit

__all__ = ["pjit"]


def pjit(
    fun: Callable[..., Any],
    in_shardings: Any = None,
    out_shardings: Any = None,
    static_argnums: Any = None,
    **options: Any,
) -> Any:
    """`jit`, but the shardings may be given by position."""
    shardings = {"in_shardings": in_shardings, "out_shardings": out_shardings}
    return jit(fun, static_argnums=static_argnums, **shardings, **options)

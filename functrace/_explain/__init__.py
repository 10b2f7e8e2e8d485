"""`explain`: what `jit` makes of a function."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import MethodType
from typing import Any

from functrace._explain import page, table
from functrace._explain.report import Report, report_on
from functrace.core import trees
from functrace.core.errors import entry_point
from functrace.transforms.jit.api import Jitted, jit
from functrace.transforms.jit.stages import Compiled


@dataclass(frozen=True, repr=False)
class Explanation(Report):
    """What `explain` found. It prints as a table, and a notebook shows it as a page."""

    def __repr__(self) -> str:
        return table.render(self)

    def _repr_html_(self) -> str:
        return page.fragment(self)

    def to_html(self) -> str:
        """One self-contained page, with the graph and the code of every kernel."""
        return page.document(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_html()` to a file."""
        Path(path).write_text(self.to_html(), encoding="utf-8")


@entry_point
def explain(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Compile `fun` for these arguments, time each of its kernels, and say where each came from.

    A jitted function keeps its static and donated arguments, but nothing is consumed, and effects
    such as `debug.print` do not happen. There are no times if an argument is a `ShapeDtypeStruct`,
    or if `fun` is the result of `.lower(...).compile(...)` and the arguments are left out.
    """
    if isinstance(fun, Compiled):
        leaves = trees.leaves((args, kwargs)) if args or kwargs else None
        return Explanation(**vars(report_on(fun, leaves)))
    if isinstance(fun, MethodType) and isinstance(fun.__func__, Jitted):
        args, fun = (fun.__self__, *args), fun.__func__
    jitted = fun if isinstance(fun, Jitted) else jit(fun)
    compiled = jitted.lower(*args, **kwargs).compile()
    return Explanation(**vars(report_on(compiled, jitted.dynamic_leaves(*args, **kwargs))))

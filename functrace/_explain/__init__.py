"""`explain`: what `jit` makes of a function."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import MethodType
from typing import Any

from functrace._explain import page, sections, table, totals
from functrace._explain.report import Report, report_on
from functrace._explain.sources import with_own_lines
from functrace.core import trees
from functrace.core.errors import entry_point
from functrace.core.settings import config
from functrace.core.tracing import Tracer
from functrace.transforms.jit.api import Jitted, jit
from functrace.transforms.jit.stages import Compiled, Lowered
from functrace.transforms.staging import name_of


@dataclass(frozen=True, repr=False)
class Explanation(Report):
    """What `explain` found. It prints as a summary, and a notebook shows it as a page."""

    @property
    def lines(self) -> list[totals.Line]:
        """Each of your lines, with its share of the time, costliest first."""
        return totals.by_line(self.kernels)

    @property
    def scopes(self) -> list[totals.Scope]:
        """Each `named_scope`, with its share of the time, before the scopes within it."""
        return totals.by_scope(self.kernels)

    def as_text(self, rows: int | None = 8) -> str:
        """The summary, with at most `rows` in each table. None leaves nothing out."""
        return table.render(self, [*sections.summaries(self, rows), *sections.steps(self, rows)])

    def listing(self) -> str:
        """Every step in the order in which they run, with its lines and why it was not fused."""
        return table.render(self, [sections.listing(self)])

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return page.fragment(self)

    def to_html(self) -> str:
        """One self-contained page, with the graph and the code of every kernel."""
        return page.document(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_html()` to a file."""
        Path(path).write_text(self.to_html(), encoding="utf-8")


def _returning_updates(fun: Callable[..., Any]) -> Callable[..., Any]:
    """What `fun` stores in its arguments, as a step of Flax NNX does, must not be dead code."""

    @functools.wraps(fun, updated=())
    def updating(*args: Any, **kwargs: Any) -> Any:
        given = {id(leaf): leaf for leaf in trees.leaves((args, kwargs))}
        result, leaves = fun(*args, **kwargs), trees.leaves((args, kwargs))
        stored = [x for x in leaves if isinstance(x, Tracer) and id(x) not in given]
        return (result, stored) if stored else result

    updating.__name__ = name_of(fun)
    return updating


@entry_point
def explain(fun: Callable[..., Any] | Lowered, /, *args: Any, **kwargs: Any) -> Explanation:
    """Compile `fun` for these arguments, time its kernels, and say where time and memory go.

    The result shows the time by line and by `named_scope`, what holds memory at the peak, and the
    costliest kernels with their fraction of the roofline.
    A jitted function keeps its static and donated arguments, but nothing is consumed, and effects
    such as `debug.print` do not happen. There are no times if an argument is a `ShapeDtypeStruct`,
    or if `fun` is the result of `.lower(...)` or `.compile(...)` and the arguments are left out.

    >>> report = ft.explain(lambda x: jnp.tanh(x @ x), jnp.ones((256, 256)))
    >>> [step.kind for step in report.steps][-2:]
    ['product', 'kernel']
    """
    if isinstance(fun, (Lowered, Compiled)):
        leaves = trees.leaves((args, kwargs)) if args or kwargs else None
        if isinstance(fun, Lowered):
            compiled = with_own_lines(fun).compile()
        else:
            compiled = Compiled(with_own_lines(fun.lowered), fun.executable.device)
        return Explanation(**vars(report_on(compiled, leaves)))
    if isinstance(fun, MethodType) and isinstance(fun.__func__, Jitted):
        args, fun = (fun.__self__, *args), fun.__func__
    jitted = fun if isinstance(fun, Jitted) else jit(_returning_updates(fun))
    with config.override("record_callers", True):
        lowered = jitted.lower(*args, **kwargs)
    compiled = with_own_lines(lowered).compile()
    return Explanation(**vars(report_on(compiled, jitted.dynamic_leaves(*args, **kwargs))))

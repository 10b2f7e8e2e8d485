"""The order of an array's elements in memory. A request for one is a hint, and changes no value."""

from typing import Any

from functrace.core import trees
from functrace.core.errors import located
from functrace.core.layouts import Format, Layout

__all__ = ["Format", "Layout", "with_layout_constraint"]


def with_layout_constraint(x: Any, layouts: Any) -> Any:
    """The pytree `x`. `layouts` is a prefix of it, but the compiler chooses layouts itself."""
    for layout in trees.expand_prefix(layouts, trees.flatten(x)[1]):
        if not isinstance(layout, Layout):
            raise ValueError(located(f"with_layout_constraint needs Layouts, not {layout!r}."))
    return x

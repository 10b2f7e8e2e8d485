"""Looking at one node of a pytree, as JAX's registry lets libraries do."""

from typing import Any

from functrace.core.errors import located
from functrace.core.tree_nodes import rule_for


def flatten_one_level(tree: Any) -> tuple[list[Any], Any]:
    """The children of a node, and its static data."""
    if (rule := rule_for(type(tree))) is None:
        raise ValueError(located(f"A {type(tree).__name__} is a leaf, and cannot be flattened."))
    children, data = rule.split(tree)
    return list(children), data

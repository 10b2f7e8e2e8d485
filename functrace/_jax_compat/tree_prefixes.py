"""Why one pytree is no prefix of another, in the form that JAX gives it."""

import functools
from collections.abc import Callable
from typing import Any

from functrace.core import trees
from functrace.core.errors import located


def prefix_errors(
    prefix_tree: Any, full_tree: Any, is_leaf: trees.IsLeaf = None
) -> list[Callable[[str], ValueError]]:
    """For each place at which they differ, a function from the prefix's name to an error."""

    def error(path: str, problem: str, name: str) -> ValueError:
        return ValueError(located(f"The pytrees differ in structure at {name}{path}: {problem}."))

    found = trees.flatten(prefix_tree, is_leaf)[1].mismatches(full_tree)
    return [functools.partial(error, *pair) for pair in found]

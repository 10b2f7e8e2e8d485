"""Opens the pickles in which a `PyTreeDef` holds a structure of optree, which they need."""

import contextlib
import importlib
from typing import Any

from functrace.core.tree_nodes import BUILT_IN, RULES
from functrace.core.trees import flatten


def __getattr__(name: str) -> Any:
    """A pickle looks this name up before optree looks for the classes of its nodes."""
    if name != "PyTreeDef":
        raise AttributeError(name)
    optree = importlib.import_module("optree")
    for kind in RULES.keys() - BUILT_IN:
        with contextlib.suppress(ValueError):  # an earlier pickle registered it
            optree.register_pytree_node(kind, *RULES[kind][:2], namespace="functrace")
    return lambda spec: flatten(spec.unflatten(range(spec.num_leaves)))[1]

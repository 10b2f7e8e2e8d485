"""Opens the pickles in which a `PyTreeDef` holds a structure of optree, which they need."""

import contextlib
import importlib
import warnings
from typing import Any

from functrace.core.tree_nodes import BUILT_IN, RULES
from functrace.core.trees import flatten


def __getattr__(name: str) -> Any:
    """A pickle looks this name up before optree looks for the classes of its nodes."""
    if name != "PyTreeDef":
        raise AttributeError(name)
    optree = importlib.import_module("optree")
    for kind in RULES.keys() - BUILT_IN:
        # An earlier pickle may have registered it, and optree remarks on a named tuple.
        with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
            optree.register_pytree_node(kind, *RULES[kind][:2], namespace="functrace")
    return lambda spec: flatten(spec.unflatten(range(spec.num_leaves)))[1]

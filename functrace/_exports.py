"""How a public module gathers its names from others."""

import importlib
import importlib.util
import os
from typing import Any

from functrace.core.errors import user_source

_ADAPTER = "functrace._jax_compat.modules"
_ADAPTER_FOLDER = os.path.join(os.path.dirname(__file__), "_jax_compat", "modules")


def list_public_names(namespace: dict[str, Any], *lazy: str) -> None:
    """Set `__all__` to the names without a leading underscore, and those that load on first use.

    The module does not assign it, because a type checker takes a computed `__all__` to be empty.
    """
    namespace["__all__"] = sorted([*lazy, *(name for name in namespace if name[0] != "_")])


def add_jax_names(namespace: dict[str, Any], **homes: str) -> None:
    """Let a module find, on first use, its submodules and what its namesake in the adapter has.

    `homes` gives the modules of other names that load on first use.
    """
    module = namespace["__name__"]
    path = module.removeprefix(_ADAPTER).removeprefix("functrace")
    folder = _ADAPTER_FOLDER + path.replace(".", os.sep)
    if os.path.isdir(folder) and folder not in namespace.setdefault("__path__", []):
        namespace["__path__"].append(folder)

    def find(name: str) -> Any:
        if name in homes:
            namespace[name] = getattr(importlib.import_module(homes[name]), name)
            return namespace[name]
        if not name.startswith("__"):
            if "__path__" in namespace and importlib.util.find_spec(f"{module}.{name}"):
                return importlib.import_module(f"{module}.{name}")
            if name in (extra := vars(importlib.import_module(_ADAPTER + path))):
                namespace[name] = extra[name]
                return extra[name]
        raise AttributeError(
            f"module {module!r} has no attribute {name!r}. "
            "If JAX has that name, it is a part of JAX that functrace does not provide."
            f"\n  at {user_source()}"
        )

    namespace["__getattr__"] = find

"""The `__all__` of a public module that gathers its names from others, which list them."""

from typing import Any


def list_public_names(namespace: dict[str, Any], *lazy: str) -> None:
    """Set `__all__` to the names without a leading underscore, and those that load on first use.

    The module does not assign it, because a type checker takes a computed `__all__` to be empty.
    """
    namespace["__all__"] = sorted([*lazy, *(name for name in namespace if name[0] != "_")])

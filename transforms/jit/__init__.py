"""`jit`: tracing once for each signature, compiling, and dispatch."""

from typing import Any

from functrace.core.devices import load


def __getattr__(name: str) -> Any:
    if name == "Jitted":  # where the pickles of version 0.1.0 look for it
        return load("functrace.transforms.jit.api:Jitted")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""The classes of `jit(f)`, of its `.trace(...)` and `.lower(...)`, and of `.compile()`."""

from functrace.transforms.jit.api import Jitted as Wrapped
from functrace.transforms.jit.stages import Compiled, Lowered, Traced

__all__ = ["Compiled", "Lowered", "Traced", "Wrapped"]

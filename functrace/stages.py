"""The classes of `jit(f)`, of its `.trace(...)` and `.lower(...)`, and of `.compile()`."""

from functrace.transforms.jit.api import Jitted as Wrapped
from functrace.transforms.jit.stages import ArgInfo, Compiled, Lowered, Traced

__all__ = ["ArgInfo", "Compiled", "Lowered", "Traced", "Wrapped"]

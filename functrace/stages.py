"""The classes of `jit(f)`, of its `.lower(...)`, and of that one's `.compile()`."""

from functrace.transforms.jit import Jitted as Wrapped
from functrace.transforms.stages import Compiled, Lowered

__all__ = ["Compiled", "Lowered", "Wrapped"]

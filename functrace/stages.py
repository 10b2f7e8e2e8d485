"""The classes of `jit(f)`, of its `.lower(...)`, and of that one's `.compile()`."""

from functrace.transforms.jit.api import Jitted as Wrapped
from functrace.transforms.jit.stages import Compiled, Lowered

__all__ = ["Compiled", "Lowered", "Wrapped"]

"""Layer 1: types, the IR, the tracer, arrays, pytrees, settings and errors.

Only the two names below are public; the submodules are internal.
"""

from functrace.core.tracing import Tracer
from functrace.core.types import ArrayType as ShapedArray

__all__ = ["ShapedArray", "Tracer"]

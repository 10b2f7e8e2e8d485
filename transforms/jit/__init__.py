"""`jit`: tracing once for each signature, compiling, and dispatch."""

import functools

from functrace.core.pickled_names import moved_from

__getattr__ = functools.partial(moved_from, __name__)

"""The CPU back ends: explicit vectors through LLVM, and plain Numba source."""

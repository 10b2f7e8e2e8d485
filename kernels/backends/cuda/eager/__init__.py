"""Eager operations on CuPy, where a primitive's own `impl` does not serve."""

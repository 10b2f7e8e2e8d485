"""Scheduling for SIMD: vectorization, loop peeling, tiling and caching of rows."""

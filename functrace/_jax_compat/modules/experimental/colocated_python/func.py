"""A part of `jax.experimental.colocated_python` that libraries import, and then search."""

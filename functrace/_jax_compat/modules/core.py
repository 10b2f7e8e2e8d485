"""JAX's internal names in `jax.core`."""

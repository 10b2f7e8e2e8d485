"""JAX's internal names in `jax.extend.core`."""

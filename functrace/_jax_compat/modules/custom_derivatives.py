"""JAX's internal names in `jax.custom_derivatives`."""

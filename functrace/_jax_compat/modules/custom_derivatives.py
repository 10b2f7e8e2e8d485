"""JAX's internal names in `jax.custom_derivatives`."""
# ruff: noqa: F401

from functrace._jax_compat.jaxpr.call_primitives import custom_jvp_call_p, custom_vjp_call_p

"""`jax.interpreters.xla`."""
# ruff: noqa: F401

from functrace._jax_compat.core_names import canonicalize_dtype_handlers

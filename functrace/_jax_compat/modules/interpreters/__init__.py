"""JAX's internal names in `jax.interpreters`."""

from functrace import _exports

_exports.add_jax_names(globals())

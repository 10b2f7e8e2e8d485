"""JAX's internal names in `jax._src`."""

from functrace import _exports

_exports.add_jax_names(globals())

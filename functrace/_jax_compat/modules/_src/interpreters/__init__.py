"""`jax._src.interpreters`."""

from functrace import _exports

_exports.add_jax_names(globals())

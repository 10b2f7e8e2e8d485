"""`jax._src.lib.mlir.dialects`."""

from functrace import _exports

_exports.add_jax_names(globals())

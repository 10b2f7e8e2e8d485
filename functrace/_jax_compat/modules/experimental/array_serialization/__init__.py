"""The submodules of `jax.experimental.array_serialization` that libraries import."""

from functrace import _exports

_exports.add_jax_names(globals())

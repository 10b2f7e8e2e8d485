"""The submodules of `jax._src.state` that libraries import."""

from functrace import _exports

_exports.add_jax_names(globals())

"""The submodules of `jax.experimental.pallas.ops.tpu.splash_attention` that libraries import."""

from functrace import _exports

_exports.add_jax_names(globals())

"""`jax._src.interpreters.mlir`."""

from functrace._jax_compat.modules.interpreters.mlir import *  # noqa: F403

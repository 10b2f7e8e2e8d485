"""`jax._src.lib.mlir.dialects.hlo`."""

from functrace._jax_compat.hlo import builder as __getattr__  # noqa: F401

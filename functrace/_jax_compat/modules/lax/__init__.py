"""JAX's internal names in `jax.lax`."""
# ruff: noqa: F403

from functrace._jax_compat.modules.extend.core.primitives import *

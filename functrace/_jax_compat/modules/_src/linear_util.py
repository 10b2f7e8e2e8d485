"""`jax._src.linear_util`."""
# ruff: noqa: F403

from functrace._jax_compat.modules.extend.linear_util import *

"""`jax._src.api_util`."""
# ruff: noqa: F403

from functrace._jax_compat.modules.api_util import *

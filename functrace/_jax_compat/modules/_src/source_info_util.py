"""`jax._src.source_info_util`."""
# ruff: noqa: F403

from functrace._jax_compat.modules.extend.source_info_util import *

"""`jax._src.tree_util`."""

from functrace._jax_compat.absent import absent
from functrace.core.tree_nodes import RULES
from functrace.tree_util import *  # noqa: F403

_registry = RULES  # libraries ask whether a class is in it
prefix_errors = absent("jax._src.tree_util.prefix_errors")

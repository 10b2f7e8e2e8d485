"""`jax._src.tree_util`."""

from functrace._jax_compat.tree_prefixes import prefix_errors as prefix_errors
from functrace.core.tree_nodes import RULES
from functrace.tree_util import *  # noqa: F403

_registry = RULES  # libraries ask whether a class is in it

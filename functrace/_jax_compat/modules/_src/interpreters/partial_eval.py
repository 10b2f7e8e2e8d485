"""`jax._src.interpreters.partial_eval`."""

from functrace._jax_compat.modules.interpreters.partial_eval import *  # noqa: F403

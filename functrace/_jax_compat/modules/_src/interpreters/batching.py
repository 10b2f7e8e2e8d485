"""`jax._src.interpreters.batching`."""

from functrace._jax_compat.modules.interpreters.batching import *  # noqa: F403

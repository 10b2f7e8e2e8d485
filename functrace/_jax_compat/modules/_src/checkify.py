"""`jax._src.checkify`."""

from functrace.experimental.checkify import *  # noqa: F403

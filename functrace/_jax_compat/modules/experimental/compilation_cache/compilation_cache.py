"""`jax.experimental.compilation_cache.compilation_cache`."""

import functools

from functrace.core.settings import config

set_cache_dir = functools.partial(config.update, "cache_dir")


def reset_cache() -> None:
    """There is nothing to reset: the setting is read at each use of the cache."""

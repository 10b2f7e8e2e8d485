"""`jax.lib`."""

from functrace._jax_compat.modules.version import __version__  # noqa: F401

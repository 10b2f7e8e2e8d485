"""The version of JAX that functrace matches."""

from functrace._jax_compat import JAX_VERSION, JAX_VERSION_INFO

__version__ = JAX_VERSION
__version_info__ = JAX_VERSION_INFO

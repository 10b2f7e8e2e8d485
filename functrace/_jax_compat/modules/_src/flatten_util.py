"""`jax._src.flatten_util`."""

from functrace.flatten_util import ravel_pytree as ravel_pytree

"""`jax.extend.core.primitives`."""

from functrace._jax_compat.jaxpr import array_primitives, call_primitives

globals().update(array_primitives.PRIMITIVES | call_primitives.PRIMITIVES)

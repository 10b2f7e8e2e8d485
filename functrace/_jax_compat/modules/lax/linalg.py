"""JAX's internal names in `jax.lax.linalg`."""

from functrace._jax_compat.jaxpr.array_primitives import PRIMITIVES
from functrace.lax import _linalg

globals().update({name: x for name, x in PRIMITIVES.items() if name[:-2] in _linalg.__all__})

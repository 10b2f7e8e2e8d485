"""JAX's internal names in `jax`."""

from functrace._jax_compat.modules.ref import Ref as Ref
from functrace._jax_compat.modules.ref import new_ref as new_ref

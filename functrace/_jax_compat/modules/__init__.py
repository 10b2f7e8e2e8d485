"""JAX's internal names in `jax`."""

from functrace._jax_compat.modules.ref import Ref as Ref
from functrace._jax_compat.modules.ref import new_ref as new_ref
from functrace.core.axes import process_count, process_index

host_count, host_id = process_count, process_index
process_indices = host_ids = lambda backend=None: list(range(process_count()))

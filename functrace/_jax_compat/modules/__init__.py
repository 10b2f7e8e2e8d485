"""JAX's internal names in `jax`."""

from functrace.core.axes import process_count, process_index

host_count, host_id = process_count, process_index
process_indices = host_ids = lambda backend=None: list(range(process_count()))

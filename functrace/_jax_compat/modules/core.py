"""JAX's internal names in `jax.core`."""
# ruff: noqa: F401

from functrace._jax_compat.batching_rules import mapped_aval, unmapped_aval
from functrace._jax_compat.tracer_kinds import find_top_trace

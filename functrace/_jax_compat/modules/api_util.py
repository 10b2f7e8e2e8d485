"""`jax.api_util`."""
# ruff: noqa: F401

from functrace._jax_compat.api_util import (
    argnums_partial,
    debug_info,
    donation_vector,
    flatten_axes,
    flatten_fun,
    flatten_fun_nokwargs,
    fun_signature,
    safe_map,
)
from functrace.transforms.abstract import leaf_type as shaped_abstractify
